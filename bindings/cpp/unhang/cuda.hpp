// The CUDA feed: workers fill pinned slots, and the trainer gets device memory that is ordered on
// its own stream. It needs no CUDA header and links no CUDA library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>

#include <unhang/detail/fail.hpp>
#include <unhang/detail/stream.hpp>

namespace unhang::cuda {

/// How many GPUs this process sees: 0 if there is no driver.
inline int device_count() {
  std::int32_t count = 0;
  const unhang_status status = unhang_cuda_device_count(&count);
  if (status != UNHANG_UNAVAILABLE) detail::check(status);
  return count;
}

/// A batch on the GPU, or on its way there. It stays valid even if its feed goes first.
class Batch {
 public:
  explicit Batch(unhang_feed_batch* handle) noexcept : handle_(handle) {}

  /// The device address, for work that is launched on `stream` before the batch is destroyed.
  /// `stream` is a cudaStream_t or a CUstream that outlives the batch, or null for the default one.
  template <class T = void>
  T* data(void* stream) const {
    void* address = nullptr;
    detail::check(unhang_feed_batch_data(native(), stream, &address));
    return static_cast<T*>(address);
  }

  std::size_t bytes() const noexcept { return unhang_feed_batch_bytes(native()); }
  std::uint64_t tag() const noexcept { return unhang_feed_batch_tag(native()); }
  Batch clone() const {
    return Batch(detail::create<Owner>(unhang_feed_batch_clone, native()).release());
  }
  unhang_feed_batch* native() const noexcept { return handle_.get(); }

 private:
  using Owner = detail::Handle<unhang_feed_batch, unhang_feed_batch_free>;

  Owner handle_;
};

/// Pinned memory for one batch. One that is destroyed unsent goes back to the feed.
class Slot {
 public:
  explicit Slot(unhang_feed_slot* handle) noexcept : handle_(handle) {}

  /// Valid until `submit` or `send`.
  template <class T = void>
  T* data() const {
    void* address = unhang_feed_slot_data(native());
    if (address == nullptr) detail::raise(handle_ ? UNHANG_FORKED : UNHANG_INVALID);
    return static_cast<T*>(address);
  }

  /// Starts copying the first `bytes`, and queues the batch for Feed::next. False if the feed is
  /// closed or cancelled: stop then.
  [[nodiscard]] bool submit(std::size_t bytes, std::uint64_t tag = 0) {
    const Status status = detail::expected(unhang_feed_slot_submit(native(), bytes, tag));
    handle_.reset();
    return status == Status::ok;
  }

  /// Starts copying the first `bytes`, and returns the batch: as the result of an ordered map, say.
  [[nodiscard]] Batch send(std::size_t bytes, std::uint64_t tag = 0) {
    unhang_feed_batch* batch = nullptr;
    detail::check(unhang_feed_slot_send(native(), bytes, tag, &batch));
    handle_.reset();
    return Batch(batch);
  }

  unhang_feed_slot* native() const noexcept { return handle_.get(); }

 private:
  detail::Handle<unhang_feed_slot, unhang_feed_slot_free> handle_;
};

struct FeedOptions {
  std::size_t slots = 0;  ///< 0 is the default, 4.
  std::string name = {};
};

}  // namespace unhang::cuda

namespace unhang::detail {

inline unhang_status next_batch(unhang_feed* feed, void** item, std::int64_t timeout_ms) {
  unhang_feed_batch* batch = nullptr;
  const unhang_status status = unhang_feed_next(feed, &batch, timeout_ms);
  if (status == UNHANG_OK) *item = Item<cuda::Batch>::pack(cuda::Batch(batch));
  return status;
}

using FeedStream = Stream<cuda::Batch, unhang_feed, next_batch, unhang_feed_cancel,
                          unhang_feed_stats, unhang_feed_free>;

}  // namespace unhang::detail

namespace unhang::cuda {

/// A fixed ring of slots, and a range of the batches that are submitted. Destroying it cancels it,
/// and does not wait for the GPU.
class Feed : public detail::FeedStream {
 public:
  /// Throws an Error whose status is UNHANG_UNAVAILABLE if there is no driver.
  Feed(int device, std::size_t slot_bytes, const FeedOptions& options = {})
      : detail::FeedStream(open(device, slot_bytes, options)) {}

  /// Waits for a slot. Nothing if the feed is closed. Throws Cancelled, TimedOut or the failure.
  std::optional<Slot> acquire(Duration timeout = forever) {
    unhang_feed_slot* slot = nullptr;
    const unhang_status status = unhang_feed_acquire(native(), &slot, timeout.milliseconds());
    if (status == UNHANG_CLOSED) return std::nullopt;
    detail::check(status);
    return Slot(slot);
  }

  /// How many batches the consumer holds. Each keeps a slot from the workers.
  std::size_t held() const noexcept { return unhang_feed_held(native()); }

  /// Ends the stream after the batches that are queued.
  void close() { detail::check(unhang_feed_close(native())); }

  /// The consumer gets what is queued, then an Error with this message. False if the stream was
  /// closed or cancelled before: the failure is then printed.
  bool fail(const std::string& message) {
    return detail::fail_stream(unhang_feed_fail, native(), message);
  }

  /// The same with an exception. A late Cancelled or PeerFailed is not printed.
  bool fail(const std::exception_ptr& exception) {
    return detail::fail_stream(unhang_feed_fail_with_last_error, native(), exception);
  }

  /// Whether the memory was freed in time. That needs the feed ended, and its slots and batches
  /// gone.
  bool wait(Duration timeout = forever) {
    return detail::ended_in_time(unhang_feed_wait(native(), timeout.milliseconds()));
  }

 private:
  static Owner open(int device, std::size_t slot_bytes, const FeedOptions& options) {
    auto raw = detail::sized<unhang_feed_options>();
    raw.slots = options.slots;
    raw.name = detail::text_field(options.name);
    return detail::create<Owner>(unhang_feed_new, device, slot_bytes, &raw);
  }
};

}  // namespace unhang::cuda
