// How ranks swap the cards (addresses and a token) from which the lifeline is set up.
#pragma once

#include <cstring>
#include <functional>
#include <optional>
#include <string>

#include <unhang/error.hpp>

namespace unhang {

struct Rendezvous {
  /// Called once, on the thread that enters the guard, with this rank's card. It may be empty.
  std::function<void(const std::string& card)> publish;
  /// Called again and again on a library thread: that rank's card, or nothing if it is not there
  /// yet. It may outlive the guard, so it must own what it uses.
  std::function<std::optional<std::string>(int rank)> lookup;
};

namespace detail {

/// An optional rendezvous as an options field. Owns it until `hand_over`.
class RendezvousField {
 public:
  explicit RendezvousField(const std::optional<Rendezvous>& rendezvous) {
    if (!rendezvous) return;
    kept_ = std::make_unique<Rendezvous>(*rendezvous);
    if (kept_->publish) raw_.publish = publish;
    if (kept_->lookup) raw_.lookup = lookup;
    raw_.context = kept_.get();
    raw_.release_context = destroy<Rendezvous>;
  }

  const unhang_rendezvous* native() const noexcept { return kept_ ? &raw_ : nullptr; }
  void hand_over() noexcept { static_cast<void>(kept_.release()); }

 private:
  static unhang_status publish(const char* card, void* context) noexcept {
    return capture([&] {
      static_cast<Rendezvous*>(context)->publish(card);
      return UNHANG_OK;
    });
  }

  static unhang_status lookup(std::int32_t rank, char* out, std::size_t capacity,
                              void* context) noexcept {
    return capture([&]() -> unhang_status {
      const auto card = static_cast<Rendezvous*>(context)->lookup(rank);
      if (!card) return UNHANG_TIMEOUT;
      if (card->size() >= capacity) {
        return unhang_set_error("lookup returned more than a card; return just what was published");
      }
      std::memcpy(out, card->c_str(), card->size() + 1);
      return UNHANG_OK;
    });
  }

  std::unique_ptr<Rendezvous> kept_;
  unhang_rendezvous raw_ = sized<unhang_rendezvous>();
};

}  // namespace detail
}  // namespace unhang
