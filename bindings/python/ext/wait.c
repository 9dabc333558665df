// Waits in the library without the GIL, in slices, so that Ctrl-C is never held back for long.

#include "flow.h"

#include <time.h>

enum { SLICE_MS = 50, BRIEF_MS = 50, NS_PER_MS = 1000000 };

// In a free-threaded Python, an object that another thread drops is freed by the thread that made
// it, in the interpreter's loop. That object may hold the very slot that its maker waits for.
#ifdef Py_GIL_DISABLED
enum { FREES_BETWEEN_SLICES = true, FIRST_SLICE_MS = 1 };
#else
enum { FREES_BETWEEN_SLICES = false, FIRST_SLICE_MS = SLICE_MS };
#endif

int64_t unhang_py_now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

unhang_status unhang_py_wait(unhang_py_attempt attempt, void* argument, int64_t timeout_ms) {
  const int64_t start = unhang_py_now_ns();
  for (int64_t left = timeout_ms, slice = FIRST_SLICE_MS;; slice = Py_MIN(2 * slice, SLICE_MS)) {
    PyThreadState* state = unhang_py_drop_gil();
    unhang_status status = attempt(argument, Py_MIN(left, slice));
    PyEval_RestoreThread(state);
    if (status != UNHANG_TIMEOUT) return status;
    left = timeout_ms - (unhang_py_now_ns() - start) / NS_PER_MS;
    if (left <= 0) return status;
    if (FREES_BETWEEN_SLICES && !unhang_py_answer_requests()) return UNHANG_PY_RAISED;
    if (PyErr_CheckSignals() < 0) return UNHANG_PY_RAISED;
    if (unhang_py_running_work && unhang_cancelled()) {
      unhang_py_raise_named("Cancelled", "the prefetcher or map that runs this code was stopped");
      return UNHANG_PY_RAISED;
    }
  }
}

void unhang_py_wait_briefly(unhang_py_attempt attempt, void* argument) {
  // Dropping many stuck workers must not cost a wait for each.
  static _Atomic int64_t patient_again_at;
  if (unhang_py_refuses_callbacks()) return;
  const bool is_patient = unhang_py_now_ns() >= patient_again_at;
  PyThreadState* state = unhang_py_drop_gil();
  unhang_status status = attempt(argument, is_patient ? BRIEF_MS : 1);
  PyEval_RestoreThread(state);
  if (is_patient && status == UNHANG_TIMEOUT) {
    patient_again_at = unhang_py_now_ns() + (int64_t)BRIEF_MS * NS_PER_MS;
  }
}

int unhang_py_timeout(PyObject* seconds, void* milliseconds) {
  double value = seconds == Py_None ? INFINITY : PyFloat_AsDouble(seconds) * 1000;
  if (PyErr_Occurred()) {
    if (PyErr_ExceptionMatches(PyExc_TypeError)) {
      PyErr_Clear();
      PyErr_Format(PyExc_TypeError, "a timeout is a number of seconds or None, not %R", seconds);
    }
    return 0;
  }
  if (!(value >= 0)) {
    PyErr_Format(PyExc_ValueError, "a timeout must be 0 or more seconds, or None, not %R", seconds);
    return 0;
  }
  int64_t whole = value < 1e18 ? (int64_t)value : UNHANG_FOREVER;
  *(int64_t*)milliseconds = whole + (value < 1e18 && (double)whole < value);
  return 1;
}
