// The reading side that consumers, prefetchers and maps share. Only a clean end ends a loop: a
// failure or a cancellation throws.
#pragma once

#include <cstddef>
#include <iterator>
#include <optional>

#include <unhang/detail/item.hpp>
#include <unhang/duration.hpp>
#include <unhang/error.hpp>

namespace unhang::detail {

template <class T, class Raw, unhang_status (*Next)(Raw*, void**, std::int64_t),
          unhang_status (*Cancel)(Raw*), unhang_status (*Stats)(Raw*, unhang_stats*),
          void (*Free)(Raw*)>
class Stream {
 public:
  using value_type = T;

  /// An input iterator. Its item may be moved from.
  class iterator {
   public:
    using iterator_category = std::input_iterator_tag;
    using value_type = T;
    using difference_type = std::ptrdiff_t;
    using pointer = T*;
    using reference = T&;

    iterator() = default;
    explicit iterator(Stream& stream) : stream_(&stream), item_(stream.next()) {}

    T& operator*() const { return *item_; }
    T* operator->() const { return &*item_; }
    iterator& operator++() {
      item_.reset();
      if (auto item = stream_->next()) item_.emplace(std::move(*item));
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(const iterator& other) const { return !item_ == !other.item_; }
    bool operator!=(const iterator& other) const { return !(*this == other); }

   private:
    Stream* stream_ = nullptr;
    mutable std::optional<T> item_;
  };

  iterator begin() { return iterator(*this); }
  iterator end() { return iterator(); }

  /// The next item, or nothing at the clean end. Throws the worker's own exception after the items
  /// before it, or else Cancelled, PeerFailed or TimedOut.
  std::optional<T> next(Duration timeout = forever) {
    void* item = nullptr;
    const unhang_status status = Next(native(), &item, timeout.milliseconds());
    if (status == UNHANG_CLOSED) return std::nullopt;
    check(status);
    return std::optional<T>(std::in_place, Item<T>::unpack(item));
  }

  /// As `next`, but only a failure throws. `out` holds an item just when the status is ok.
  Status try_next(std::optional<T>& out, Duration timeout = no_wait) {
    out.reset();
    void* item = nullptr;
    const Status status = expected(Next(native(), &item, timeout.milliseconds()));
    if (status == Status::ok) out.emplace(Item<T>::unpack(item));
    return status;
  }

  /// Wakes everyone who waits on this stream. Never blocks.
  void cancel() { check(Cancel(native())); }

  unhang_stats stats() const { return stats_of(Stats, native()); }

  Raw* native() const noexcept { return handle_.get(); }

 protected:
  using Owner = Handle<Raw, Free>;

  explicit Stream(Owner handle) noexcept : handle_(std::move(handle)) {}

 private:
  Owner handle_;
};

}  // namespace unhang::detail
