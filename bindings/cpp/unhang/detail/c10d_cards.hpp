// The lifeline's rendezvous over a c10d store, with the keys that Python's ranks use:
//
//   unhang/job        in the default group's store: a name, chosen by the first rank to arrive
//   unhang/NAME/RANK  in the store under all its prefixes: that rank's card
//
// A program that was built with the first release knows only unhang/c10d/card/RANK, in the given
// store.
#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <cstdint>
#include <mutex>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace unhang::detail {

class StoreCards {
  using StorePtr = c10::intrusive_ptr<::c10d::Store>;
  using Bytes = std::vector<std::uint8_t>;

 public:
  explicit StoreCards(const StorePtr& store) : given_(store), bare_(store) {
    while (StorePtr under = under_prefix(bare_)) bare_ = under;
  }

  void publish(int rank, const std::string& card) {
    // An inner guard gives an empty card, and the outer one's must stay.
    if (card.empty()) return;
    std::vector<Place> places;
    for (const StorePtr& store : default_group_stores()) {
      std::random_device random;
      const std::string offer = std::to_string(random()) + "-" + std::to_string(random());
      const Bytes name =
          store->compareSet("unhang/job", Bytes(), Bytes(offer.begin(), offer.end()));
      places.push_back({bare_, "unhang/" + std::string(name.begin(), name.end()) + "/"});
    }
    places.push_back({given_, "unhang/c10d/card/"});
    for (const Place& place : places) {
      place.store->set(place.folder + std::to_string(rank), Bytes(card.begin(), card.end()));
    }
    const std::lock_guard<std::mutex> lock(mutex_);
    places_ = std::move(places);
  }

  /// For one thread at a time. It never waits for a key.
  std::optional<std::string> lookup(int rank) {
    // A client never connects again, and c10d would log a stack trace for each try.
    if (is_disconnected_) throw std::runtime_error("the store has gone");
    try {
      return find(rank);
    } catch (const c10::DistNetworkError&) {
      is_disconnected_ = true;
      return lookup(rank);
    }
  }

 private:
  std::optional<std::string> find(int rank) {
    std::unique_lock<std::mutex> lock(mutex_);
    const std::vector<Place> places = places_;
    lock.unlock();
    for (const Place& place : places) {
      const std::string key = place.folder + std::to_string(rank);
      if (!place.store->check({key})) continue;
      const Bytes card = place.store->get(key);
      return std::string(card.begin(), card.end());
    }
    return std::nullopt;
  }

  struct Place {
    StorePtr store;
    std::string folder;
  };

  /// PrefixStore has no public way to read its prefix.
  struct Prefixed : ::c10d::PrefixStore {
    static const std::string& prefix(const StorePtr& store) {
      return static_cast<const PrefixStore&>(*store).*(&Prefixed::prefix_);
    }
  };

  static StorePtr under_prefix(const StorePtr& store) {
    auto* const prefixed = dynamic_cast<::c10d::PrefixStore*>(store.get());
    return prefixed != nullptr ? prefixed->getUnderlyingStore() : StorePtr();
  }

  static StorePtr with_prefix(const char* prefix, const StorePtr& store) {
    return c10::make_intrusive<::c10d::PrefixStore>(prefix, store);
  }

  /// `init_process_group` puts "default_pg" on a store that it makes itself, "0/" on any store for
  /// the default group, and a device's name on that for a backend. Any of them may have been given.
  std::vector<StorePtr> default_group_stores() const {
    for (const StorePtr& store : {given_, under_prefix(given_)}) {
      if (under_prefix(store) && Prefixed::prefix(store) == "0/") return {store};
    }
    return {with_prefix("0/", given_), with_prefix("0/", with_prefix("default_pg", given_))};
  }

  StorePtr given_;
  StorePtr bare_;
  bool is_disconnected_ = false;
  std::mutex mutex_;
  std::vector<Place> places_;
};

}  // namespace unhang::detail
