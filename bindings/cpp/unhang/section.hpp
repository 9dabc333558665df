// A protected section: while one is open, a failure holds back cancellation and exit on every rank.
#pragma once

#include <optional>

#include <unhang/duration.hpp>
#include <unhang/error.hpp>

namespace unhang {

struct ProtectOptions {
  std::optional<Duration> limit = {};  ///< Counted from a failure, never in a healthy job.
  bool collective = false;  ///< It needs every rank, so after a failure it holds nothing.
  /// It will be moved to another thread, as for an asynchronous save. Without this, a section ends
  /// when the thread that opened it leaves the guard.
  bool background = false;
};

/// Open until it is destroyed or closed.
class [[nodiscard]] Section {
 public:
  /// Opens one under `guard`, or under the active guard if that is null.
  Section(unhang_guard* guard, const ProtectOptions& options) {
    const std::int64_t limit = detail::limit_field(options.limit);
    std::uint64_t flags = 0;
    if (options.collective) flags |= UNHANG_PROTECT_COLLECTIVE;
    if (options.background) flags |= UNHANG_PROTECT_BACKGROUND;
    handle_ = guard != nullptr ? detail::create<Owner>(unhang_guard_protect, guard, limit, flags)
                               : detail::create<Owner>(unhang_protect, limit, flags);
  }

  void close() noexcept { handle_.reset(); }

 private:
  using Owner = detail::Handle<unhang_section, unhang_section_free>;

  Owner handle_;
};

/// `auto section = unhang::protect();` It does nothing without a guard.
inline Section protect(const ProtectOptions& options = {}) { return Section(nullptr, options); }

}  // namespace unhang
