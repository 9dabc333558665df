// A progress bar whose update is a counter increment. By default only rank 0 draws it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <unhang/duration.hpp>
#include <unhang/error.hpp>
#include <unhang/rank.hpp>

namespace unhang {

enum class Show : std::int32_t {
  rank_zero = UNHANG_SHOW_RANK_ZERO,
  each_node = UNHANG_SHOW_EACH_NODE,
  all = UNHANG_SHOW_ALL,
  never = UNHANG_SHOW_NEVER,
};

struct ProgressOptions {
  std::string label = {};
  std::uint64_t total = 0;    ///< 0 if it is unknown.
  std::uint64_t initial = 0;  ///< The count to resume from. It has no part in the rate.
  std::string unit = {};
  std::optional<Show> show = {};
  std::optional<Rank> rank = {};
  std::uint64_t flags = 0;  ///< UNHANG_PROGRESS_ flags.
  std::optional<Duration> delay = {};
  std::optional<Duration> interval = {};
  std::optional<Duration> log_interval = {};
};

class Progress {
 public:
  explicit Progress(const ProgressOptions& options = {}) {
    const detail::RankField rank(options.rank);
    auto raw = detail::sized<unhang_progress_options>();
    raw.label = detail::text_field(options.label);
    raw.total = options.total;
    raw.initial = options.initial;
    raw.unit = detail::text_field(options.unit);
    if (options.show) raw.show = static_cast<std::int32_t>(*options.show);
    raw.rank = rank.native();
    raw.flags = options.flags;
    raw.delay_ms = detail::limit_field(options.delay);
    raw.interval_ms = detail::limit_field(options.interval);
    raw.log_interval_ms = detail::limit_field(options.log_interval);
    handle_ = detail::create<Owner>(unhang_progress_new, &raw);
  }

  explicit Progress(std::string label) : Progress(std::move(label), 0) {}

  template <class Count, class = std::enable_if_t<std::is_integral_v<Count>>>
  Progress(std::string label, Count total)
      : Progress(ProgressOptions{std::move(label), detail::count_field(total, "total")}) {}

  void add(std::uint64_t count = 1) noexcept { unhang_progress_add(native(), count); }
  std::uint64_t count() const noexcept { return unhang_progress_count(native()); }

  /// Whether this rank draws the bar.
  bool is_shown() const noexcept { return unhang_progress_is_shown(native()) != 0; }

  void set_total(std::uint64_t total) { detail::check(unhang_progress_set_total(native(), total)); }

  void set_label(const std::string& label) {
    detail::check(unhang_progress_set_label(native(), label.c_str()));
  }

  /// The text after the rate, such as the loss.
  void set_note(const std::string& note) {
    detail::check(unhang_progress_set_note(native(), note.c_str()));
  }

  /// Starts again from 0, with a fresh clock.
  void reset() { detail::check(unhang_progress_reset(native())); }

  /// Writes the last line now, and not at destruction.
  void close() noexcept { unhang_progress_close(native()); }

  unhang_progress* native() const noexcept { return handle_.get(); }

 private:
  using Owner = detail::Handle<unhang_progress, unhang_progress_free>;

  Owner handle_;
};

/// Prints a line on stderr, above any bars, on whichever rank calls it.
inline void print(const std::string& line) { detail::check(unhang_progress_print(line.c_str())); }

}  // namespace unhang
