// The guard for a libtorch trainer. Ranks meet through the process group's store. The group is shut
// down only after success; after a failure its destructor, which can wait for ever, never runs.
#pragma once

#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include <unhang.hpp>
#include <unhang/detail/c10d_cards.hpp>

namespace unhang {
namespace detail {

// Backends have had abort() and shutdown() only since PyTorch 2.7.
template <class Group, class = void>
inline constexpr bool can_be_stopped = false;
template <class Group>
inline constexpr bool
    can_be_stopped<Group, std::void_t<decltype(std::declval<Group&>().abort()),
                                      decltype(std::declval<Group&>().shutdown())>> = true;

}  // namespace detail

namespace c10d {

/// Lets the ranks find each other through `store`. Each rank overwrites its own key, so a store
/// that outlives a restart is fine, and no call waits for a key that is not there. The keys are
/// those of `unhang.torch`, so some of the ranks may be Python's.
inline Rendezvous rendezvous(const c10::intrusive_ptr<::c10d::Store>& store, int rank) {
  if (!store)
    throw Error(UNHANG_INVALID, "the store is null; pass the one the group was made with");
  const auto cards = std::make_shared<detail::StoreCards>(store);
  return {[cards, rank](const std::string& card) { cards->publish(rank, card); },
          [cards](int other) { return cards->lookup(other); }};
}

/// `unhang::run` for a job on c10d. `group` is the c10d::Backend or c10d::ProcessGroup that spans
/// the job, and `store` is the one that it was made with.
///
/// After success it runs `options.clean` and shuts the group down. After a failure it runs
/// `options.on_failure` and `options.abort`, then aborts the group unless that is Gloo, which
/// cannot be aborted.
template <class Group, class Body>
[[nodiscard]] int run(const c10::intrusive_ptr<::c10d::Store>& store,
                      const c10::intrusive_ptr<Group>& group, GuardOptions options, Body body) {
  try {
    if (!group) throw Error(UNHANG_INVALID, "the process group is null; make it before the guard");
    const Rank place{group->getRank(), group->getSize()};
    if (!options.rank) options.rank = place;
    if (!options.rendezvous && options.rendezvous_directory.empty()) {
      options.rendezvous = rendezvous(store, options.rank->rank);
    }
  } catch (...) {
    return detail::print_failure(std::current_exception());
  }

  // The hooks can outlive this call, and must not be what destroys the group.
  const c10::weak_intrusive_ptr<Group> weak(group);
  detail::Engine engine;
  engine.identity = group.get();
  engine.clean = [weak] {
    if constexpr (detail::can_be_stopped<Group>) {
      if (const auto alive = weak.lock()) alive->shutdown();
    }
  };
  // First, as the program's own hook may let go of the group.
  engine.before_abort = [weak] {
    if (const auto alive = weak.lock()) unhang_keep_until_exit(new auto(alive));
  };
  engine.abort = [weak] {
    if constexpr (detail::can_be_stopped<Group>) {
      const auto alive = weak.lock();
      if (alive && alive->getBackendName() != "gloo") alive->abort();
    }
  };
  return detail::run_on(engine, options, body);
}

template <class Group, class Body>
[[nodiscard]] int run(const c10::intrusive_ptr<::c10d::Store>& store,
                      const c10::intrusive_ptr<Group>& group, Body body) {
  return run(store, group, GuardOptions{}, std::move(body));
}

}  // namespace c10d
}  // namespace unhang
