// std::terminate under a guard takes the failure path, with the uncaught exception's text. The
// program's own handler still runs afterwards, and without a guard nothing changes.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include <unhang/error.hpp>

namespace unhang::detail {

inline std::atomic<std::terminate_handler> earlier_terminate_handler{nullptr};

[[noreturn]] inline void on_terminate() noexcept {
  static thread_local bool is_running = false;
  if (std::exchange(is_running, true)) std::abort();

  if (const std::exception_ptr exception = std::current_exception()) {
    fail_guard(nullptr, Description(exception).c_str());
  } else {
    fail_guard(nullptr, "std::terminate was called, as when a std::thread is not joined");
  }

  auto cause = sized<unhang_cause>();
  if (unhang_guard_cause(nullptr, &cause) == UNHANG_OK) {
    std::fflush(nullptr);
    // A rank that only followed must not dump core, or look to its launcher like the cause.
    if (cause.is_local == 0) std::_Exit(cause.exit_status);
  }
  if (const std::terminate_handler earlier = earlier_terminate_handler) earlier();
  std::abort();
}

inline void install_terminate_handler() noexcept {
  const std::terminate_handler earlier = std::set_terminate(on_terminate);
  if (earlier != on_terminate) earlier_terminate_handler = earlier;
}

}  // namespace unhang::detail
