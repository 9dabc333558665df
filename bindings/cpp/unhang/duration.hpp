// Timeouts and limits. Any std::chrono duration converts, rounded up and without overflow.
#pragma once

#include <unhang.h>

#include <chrono>
#include <cstdint>
#include <optional>

namespace unhang {

class Duration {
 public:
  /// A duration too long to count is `forever`. The library refuses a negative one.
  template <class Rep, class Period>
  constexpr Duration(std::chrono::duration<Rep, Period> duration)
      : milliseconds_(
            duration == duration.max()
                ? UNHANG_FOREVER
                : round_up(std::chrono::duration<long double, std::milli>(duration).count())) {}

  constexpr std::int64_t milliseconds() const { return milliseconds_; }

 private:
  static constexpr std::int64_t round_up(long double exact) {
    if (exact >= 9e18L) return UNHANG_FOREVER;
    // Not a number, or so far below zero that it could be taken for UNHANG_ZERO.
    if (!(exact > -1e9L)) return -1'000'000'000;
    const auto whole = static_cast<std::int64_t>(exact);
    return static_cast<long double>(whole) < exact ? whole + 1 : whole;
  }

  std::int64_t milliseconds_;
};

inline constexpr Duration forever = std::chrono::milliseconds::max();
inline constexpr Duration no_wait = std::chrono::milliseconds::zero();

namespace detail {

/// A limit as an options field, in which 0 means the default.
constexpr std::int64_t limit_field(const std::optional<Duration>& limit) {
  if (!limit) return 0;
  return limit->milliseconds() == 0 ? UNHANG_ZERO : limit->milliseconds();
}

}  // namespace detail
}  // namespace unhang
