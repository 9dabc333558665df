// Waits that Ctrl-C can end. An operator runs without the GIL and links no Python, so it finds the
// interpreter's stable functions at run time, and does without them in a libtorch program.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>

#include <unhang/error.hpp>

extern "C" {
struct _object;
[[gnu::weak]] int Py_IsInitialized();
[[gnu::weak]] int PyGILState_Ensure();
[[gnu::weak]] void PyGILState_Release(int);
[[gnu::weak]] int PyErr_CheckSignals();
[[gnu::weak]] void PyErr_Fetch(_object**, _object**, _object**);
[[gnu::weak]] void PyErr_Restore(_object*, _object*, _object*);
[[gnu::weak]] int Py_AddPendingCall(int (*)(void*), void*);
}

namespace unhang::ops {

/// Runs Python's signal handlers. If one raises, the exception is set to surface as soon as the
/// operator returns: a C++ exception could only arrive as a RuntimeError.
inline bool python_is_interrupted() {
  if (Py_IsInitialized == nullptr || gettid() != getpid() || Py_IsInitialized() == 0) return false;
  static _object* raised[3];
  const int gil = PyGILState_Ensure();
  const bool is_interrupted = PyErr_CheckSignals() != 0;
  if (is_interrupted) {
    PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
    Py_AddPendingCall([](void*) { return PyErr_Restore(raised[0], raised[1], raised[2]), -1; },
                      nullptr);
  }
  PyGILState_Release(gil);
  return is_interrupted;
}

/// Repeats `attempt(slice)` until it gives another status than timeout. Nothing means interrupted.
template <class Attempt>
std::optional<Status> wait(std::optional<double> timeout, const char* what, Attempt attempt) {
  using Seconds = std::chrono::duration<double>;
  if (timeout && !(*timeout >= 0)) {
    throw Error(UNHANG_INVALID, "timeout is " + std::to_string(*timeout) +
                                    "; give 0 or more seconds, or None to wait for ever");
  }
  const auto began = std::chrono::steady_clock::now();
  const auto left = [&] {
    return timeout ? *timeout - Seconds(std::chrono::steady_clock::now() - began).count() : 1.0;
  };
  for (;;) {
    const Status status = attempt(Seconds(std::clamp(left(), 0.0, 0.05)));
    if (status != Status::timeout) return status;
    if (left() <= 0) throw TimedOut(std::string("timed out: ") + what);
    if (unhang_cancelled() != 0) {
      unhang_set_error("the work of this thread was cancelled while it waited");
      return Status::cancelled;
    }
    if (python_is_interrupted()) return std::nullopt;
  }
}

}  // namespace unhang::ops
