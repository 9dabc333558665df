// std::terminate under a guard takes the failure path, with the uncaught exception's text. The
// program's own handler still runs afterwards, and without a guard nothing changes.
#pragma once

#include <exception>

#include <unhang/error.hpp>

namespace unhang::detail {

inline void report_terminate() noexcept {
  if (const std::exception_ptr exception = std::current_exception()) {
    fail_with_exception(nullptr, exception);
  } else {
    fail_guard(nullptr, "std::terminate was called, as when a std::thread is not joined");
  }
}

inline void catch_terminate() noexcept {
  unhang_catch_terminate(std::set_terminate, report_terminate);
}

}  // namespace unhang::detail
