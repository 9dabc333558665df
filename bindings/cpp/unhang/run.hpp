// A trainer's body under a guard, from its entry to the exit status for main to return.
#pragma once

#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include <unhang/detail/tripwire.hpp>
#include <unhang/guard.hpp>

namespace unhang {
namespace detail {

/// For an error that no guard has printed: there is none, or it is disabled.
inline int print_failure(const std::exception_ptr& exception) noexcept {
  unhang_progress_print(Description(exception).c_str());
  return UNHANG_EXIT_FAILED;
}

template <class Body>
int status_of(Body& body, Guard& guard) {
  if constexpr (std::is_void_v<std::invoke_result_t<Body&, Guard&>>) {
    body(guard);
    return 0;
  } else {
    static_assert(std::is_same_v<std::invoke_result_t<Body&, Guard&>, int>,
                  "the body must return nothing, or an exit status as an int");
    return body(guard);
  }
}

template <class Body>
int run_body(Guard& guard, Body& body) {
  try {
    const int status = behind_tripwire([&] { return status_of(body, guard); });
    if (status == 0) {
      guard.finish();
      return 0;
    }
    guard.fail("the trainer returned status " + std::to_string(status), status);
    const auto cause = guard.cause();
    return cause ? cause->exit_status : status;
  } catch (...) {
    if (!std::current_exception()) throw;  // Not C++'s: pthread_exit, which must not be stopped.
    guard.fail(std::current_exception());
    const auto cause = guard.cause();
    return cause ? cause->exit_status : print_failure(std::current_exception());
  }
}

template <class Body>
int run_on(const Engine& engine, const GuardOptions& options, Body& body) {
  std::optional<Guard> guard;
  try {
    guard.emplace(options, engine);
  } catch (...) {
    return print_failure(std::current_exception());
  }
  return run_body(*guard, body);
}

}  // namespace detail

/// Calls `body(guard)`, which returns nothing or an exit status. An exception or a status other
/// than 0 takes the failure path, and the deadline stays armed afterwards.
///
/// Returns 0 after success, UNHANG_EXIT_FAILED (or the body's status) on the rank that failed, and
/// UNHANG_EXIT_FOLLOWED on the others.
template <class Body>
[[nodiscard]] int run(const GuardOptions& options, Body body) {
  return detail::run_on({}, options, body);
}

template <class Body>
[[nodiscard]] int run(Body body) {
  return run(GuardOptions{}, std::move(body));
}

}  // namespace unhang
