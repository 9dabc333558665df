// Exceptions, and how they cross the C boundary: a callback's exception travels as a status, and is
// thrown again with its own type in whoever waits for the result.
#pragma once

#if __cplusplus < 201703L
#error "unhang's C++ headers need C++17: compile with -std=c++17 or later"
#endif

#ifndef __cpp_exceptions
#error \
    "unhang's C++ headers need exceptions: drop -fno-exceptions, or use unhang.h and unhang/mpi.h"
#endif

#include <unhang.h>

#include <cstdint>
#include <exception>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include <unhang/detail/describe.hpp>
#include <unhang/detail/handle.hpp>

namespace unhang {

/// What the `try_` calls return.
enum class Status : unhang_status {
  ok = UNHANG_OK,
  closed = UNHANG_CLOSED,
  cancelled = UNHANG_CANCELLED,
  timeout = UNHANG_TIMEOUT,
};

/// The first failure of a job. It is the same on every rank, but for the last two fields.
struct Cause {
  std::int32_t kind;  ///< One of UNHANG_CAUSE_.
  std::int32_t rank;
  std::optional<std::int64_t> step;
  std::string host;
  std::string message;
  bool is_local;    ///< This rank is the one that failed.
  int exit_status;  ///< What this rank should exit with.
};

/// The base of all that unhang throws by itself.
class Error : public std::runtime_error {
 public:
  Error(unhang_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  unhang_status status() const noexcept { return status_; }

 private:
  unhang_status status_;
};

class Cancelled : public Error {
 public:
  explicit Cancelled(const std::string& message) : Error(UNHANG_CANCELLED, message) {}
};

/// The wait may be repeated.
class TimedOut : public Error {
 public:
  explicit TimedOut(const std::string& message) : Error(UNHANG_TIMEOUT, message) {}
};

/// The job has failed, on another rank unless `cause().is_local`. Let this leave the guard.
class PeerFailed : public Error {
 public:
  PeerFailed(const std::string& report, Cause cause)
      : Error(UNHANG_FAILED, report), cause_(std::move(cause)) {}

  const Cause& cause() const noexcept { return cause_; }

 private:
  Cause cause_;
};

namespace detail {

inline constexpr char exception_kind[] = "c++";

inline Cause to_cause(const unhang_cause& raw) {
  Cause cause{raw.kind, raw.rank, {}, raw.host, raw.message, raw.is_local != 0, raw.exit_status};
  if (raw.step != UNHANG_UNKNOWN) cause.step = raw.step;
  return cause;
}

/// The cause that a guard knows of. A null guard is the active one.
inline std::optional<Cause> cause_of(unhang_guard* guard) {
  auto raw = sized<unhang_cause>();
  if (unhang_guard_cause(guard, &raw) != UNHANG_OK) return std::nullopt;
  return to_cause(raw);
}

/// The failure path. A null guard is the active one.
inline void fail_guard(unhang_guard* guard, const char* message, int exit_status = 0,
                       std::uint32_t flags = 0) noexcept {
  auto failure = sized<unhang_failure>();
  failure.message = message;
  failure.exit_status = exit_status;
  failure.flags = flags;
  unhang_guard_fail_with(guard, &failure);
}

/// Arms the deadline and tells the ranks before `what()` runs, as that is the program's code.
inline void fail_undescribed(unhang_guard* guard, const Description& type) noexcept {
  fail_guard(guard, type.c_str(), 0, UNHANG_ERROR_UNDESCRIBED);
}

/// The failure path, for an exception that has been caught.
inline void fail_with_exception(unhang_guard* guard, const std::exception_ptr& exception) noexcept {
  fail_undescribed(guard, Description::of_type(exception));
  fail_guard(guard, Description(exception).c_str());
}

/// Makes an exception this thread's last error.
inline unhang_status set_error(const std::exception_ptr& exception) noexcept {
  auto* kept = new (std::nothrow) std::exception_ptr(exception);
  const Description text(exception);
  if (kept == nullptr) return unhang_set_error(text.c_str());
  return unhang_set_error_detail(text.c_str(), exception_kind, kept, destroy<std::exception_ptr>);
}

/// The body of a callback: returns its status, or turns its exception into one.
template <class Body>
unhang_status capture(Body&& body) noexcept {
  try {
    return body();
  } catch (...) {
    return set_error(std::current_exception());
  }
}

/// Throws this thread's last error.
[[noreturn]] inline void raise(unhang_status status) {
  if (void* kept = unhang_last_error_detail(exception_kind)) {
    const std::exception_ptr exception = *static_cast<std::exception_ptr*>(kept);
    unhang_clear_error();
    try {
      std::rethrow_exception(exception);
    } catch (const PeerFailed&) {
      unhang_guard_check();  // It came from a worker, and only now has the trainer noticed.
      throw;
    }
  }
  auto cause = sized<unhang_cause>();
  if (unhang_last_error_cause(&cause) == 1) throw PeerFailed(cause.summary, to_cause(cause));
  if (status == UNHANG_CANCELLED) throw Cancelled(unhang_last_error());
  if (status == UNHANG_TIMEOUT) throw TimedOut(unhang_last_error());
  throw Error(status, unhang_last_error());
}

inline void check(unhang_status status) {
  if (status != UNHANG_OK) raise(status);
}

/// For waits whose timeout is an answer and not an error.
inline bool ended_in_time(unhang_status status) {
  if (status != UNHANG_TIMEOUT) check(status);
  return status == UNHANG_OK;
}

inline Status expected(unhang_status status) {
  if (status != UNHANG_CLOSED && status != UNHANG_CANCELLED) ended_in_time(status);
  return static_cast<Status>(status);
}

/// A count as an options field, so that -1 does not become "unbounded".
template <class Count>
std::size_t count_field(Count count, const char* name) {
  if constexpr (std::is_signed_v<Count>) {
    if (count < 0) {
      throw Error(UNHANG_INVALID, std::string(name) + " is " + std::to_string(count) +
                                      "; give a positive number, or 0 for the default");
    }
  }
  return static_cast<std::size_t>(count);
}

/// Calls a `_new` function, whose last parameter is the out pointer.
template <class Owner, class Create, class... Arguments>
Owner create(Create function, Arguments... arguments) {
  typename Owner::pointer raw = nullptr;
  check(function(arguments..., &raw));
  return Owner(raw);
}

template <class Raw>
unhang_stats stats_of(unhang_status (*fill)(Raw*, unhang_stats*), Raw* object) {
  auto stats = sized<unhang_stats>();
  check(fill(object, &stats));
  return stats;
}

/// Reads text from a function that fills a buffer as snprintf does.
template <class Fill, class Object>
std::string read_text(Fill fill, Object* object) {
  std::size_t length = 0;
  check(fill(object, nullptr, 0, &length));
  std::string text(length, '\0');
  check(fill(object, text.data(), length + 1, &length));
  return text;
}

}  // namespace detail
}  // namespace unhang
