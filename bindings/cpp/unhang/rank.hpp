// This process's place in its job.
#pragma once

#include <optional>

#include <unhang/error.hpp>

namespace unhang {

struct Rank {
  int rank = 0;
  std::optional<int> world_size = {};
  std::optional<int> local_rank = {};
};

/// Reads the launcher's variables. With none, this is rank 0 of 1. A bad one throws an Error that
/// names it.
inline Rank rank() {
  auto raw = detail::sized<unhang_rank_info>();
  detail::check(unhang_rank_detect(&raw));
  Rank found{raw.rank};
  if (raw.world_size != UNHANG_UNKNOWN) found.world_size = raw.world_size;
  if (raw.local_rank != UNHANG_UNKNOWN) found.local_rank = raw.local_rank;
  return found;
}

namespace detail {

/// An optional rank as an options field.
class RankField {
 public:
  explicit RankField(const std::optional<Rank>& rank) noexcept : is_given_(rank.has_value()) {
    if (!rank) return;
    raw_.rank = rank->rank;
    raw_.world_size = rank->world_size.value_or(UNHANG_UNKNOWN);
    raw_.local_rank = rank->local_rank.value_or(UNHANG_UNKNOWN);
  }

  const unhang_rank_info* native() const noexcept { return is_given_ ? &raw_ : nullptr; }

 private:
  bool is_given_;
  unhang_rank_info raw_ = sized<unhang_rank_info>();
};

}  // namespace detail
}  // namespace unhang
