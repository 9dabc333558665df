// Ends a stream with a producer's failure. It is called in a catch, often the last one on its
// thread, so a stream that has ended already is no reason to throw: the failure is printed instead.
#pragma once

#include <exception>
#include <string>

#include <unhang/error.hpp>

namespace unhang::detail {

/// Whether the exception only says that the producer was told to stop.
inline bool is_a_stop(const std::exception_ptr& exception) noexcept {
  try {
    std::rethrow_exception(exception);
  } catch (const Cancelled&) {
    return true;
  } catch (const PeerFailed&) {
    return true;
  } catch (...) {
    return false;
  }
}

inline void print_late_failure(const std::string& text) {
  unhang_progress_print(("unhang: a producer failed after its stream had ended: " + text).c_str());
}

template <class Raw>
bool fail_stream(unhang_status (*fail)(Raw*, const char*), Raw* raw, const std::string& message) {
  const bool is_in_time = expected(fail(raw, message.c_str())) == Status::ok;
  if (!is_in_time) print_late_failure(message);
  return is_in_time;
}

template <class Raw>
bool fail_stream(unhang_status (*fail_with_last_error)(Raw*), Raw* raw,
                 const std::exception_ptr& exception) {
  if (!exception) throw Error(UNHANG_INVALID, "fail: the exception is null; call it in a catch");
  set_error(exception);
  const bool is_in_time = expected(fail_with_last_error(raw)) == Status::ok;
  unhang_clear_error();
  if (!is_in_time && !is_a_stop(exception)) print_late_failure(Description(exception).c_str());
  return is_in_time;
}

}  // namespace unhang::detail
