// The registry of everything alive: what leaked, which stage is slow, and stopping all of it.
#pragma once

#include <string>
#include <vector>

#include <unhang/duration.hpp>
#include <unhang/error.hpp>

namespace unhang {
namespace detail {

inline auto take_census() {
  return create<Handle<unhang_census, unhang_census_free>>(unhang_census_new);
}

}  // namespace detail

/// Empty when nothing is alive.
inline std::vector<unhang_stats> census() {
  const auto snapshot = detail::take_census();
  std::vector<unhang_stats> entries(unhang_census_count(snapshot.get()),
                                    detail::sized<unhang_stats>());
  for (std::size_t index = 0; index < entries.size(); ++index) {
    detail::check(unhang_census_get(snapshot.get(), index, &entries[index]));
  }
  return entries;
}

inline std::string census_json() {
  return detail::read_text(unhang_census_json, detail::take_census().get());
}

/// Signals only, and never blocks.
inline void cancel_all() { detail::check(unhang_cancel_all()); }

/// Whether every pool's submitted jobs were done in time.
inline bool wait_for_jobs(Duration timeout = forever) {
  return detail::ended_in_time(unhang_wait_for_jobs(timeout.milliseconds()));
}

/// Whether the threads that were told to stop had all gone in time.
inline bool wait_for_threads(Duration timeout = forever) {
  return detail::ended_in_time(unhang_wait_for_threads(timeout.milliseconds()));
}

/// Inside a job, a map's function or a source: has this work been cancelled?
inline bool cancelled() noexcept { return unhang_cancelled() != 0; }

}  // namespace unhang
