// A typed queue with two ends. An abandoned consumer never strands a producer, and a stream that an
// exception cut off never looks like a whole one.
#pragma once

#include <exception>
#include <string>
#include <utility>

#include <unhang/detail/fail.hpp>
#include <unhang/detail/stream.hpp>

namespace unhang {

inline constexpr std::size_t unbounded = UNHANG_UNBOUNDED;

struct QueueOptions {
  std::size_t capacity = 0;  ///< 0 is the default, 16.
  std::string name = {};
  bool cancel_on_failure = false;  ///< Cancel it when the job fails, as read-ahead is.
};

namespace detail {

/// A job that did not finish is destroyed while this is being handled, so that the producers that
/// it captured can learn why.
struct JobAbandoned {
  std::exception_ptr reason;
};

inline std::exception_ptr why_the_job_was_abandoned() noexcept {
  try {
    if (const auto handled = std::current_exception()) std::rethrow_exception(handled);
  } catch (const JobAbandoned& abandoned) {
    return abandoned.reason;
  } catch (...) {
    // The program is handling an exception of its own.
  }
  return nullptr;
}

template <class T>
using ConsumerStream = Stream<T, unhang_consumer, unhang_consumer_get, unhang_consumer_cancel,
                              unhang_consumer_stats, unhang_consumer_free>;

}  // namespace detail

/// When the last producer is destroyed, consumers get what is queued and then the end. If it is an
/// exception that destroys a producer, they get an error in place of the end.
template <class T>
class Producer {
 public:
  /// Takes over a handle whose items are packed for T.
  explicit Producer(unhang_producer* handle) noexcept : handle_(handle) {}
  Producer(Producer&& other) noexcept : handle_(std::move(other.handle_)) {}
  Producer& operator=(Producer&& other) noexcept {
    handle_ = std::move(other.handle_);
    return *this;
  }

  ~Producer() {
    if (!handle_) return;
    if (const std::exception_ptr reason = detail::why_the_job_was_abandoned()) {
      detail::set_error(reason);
      unhang_producer_fail_with_last_error(native());
      unhang_clear_error();
    } else if (std::uncaught_exceptions() > exceptions_at_birth_) {
      unhang_producer_fail(native(),
                           "an exception destroyed the producer before the end of the stream");
    }
  }

  /// Waits for room. False if the queue is closed or cancelled, or has no consumer left: stop then.
  /// Unless this returns true, `item` is still the caller's. Throws TimedOut.
  [[nodiscard]] bool put(T&& item, Duration timeout = forever) {
    const Status status = try_put(std::move(item), timeout);
    if (status == Status::timeout) throw TimedOut("the queue was still full after the timeout");
    return status == Status::ok;
  }

  [[nodiscard]] bool put(const T& item, Duration timeout = forever) {
    return put(T(item), timeout);
  }

  /// As `put`, with the reason as a status.
  [[nodiscard]] Status try_put(T&& item, Duration timeout = no_wait) {
    void* packed = detail::Item<T>::pack(std::move(item));
    const unhang_status status = unhang_producer_put(native(), packed, timeout.milliseconds());
    if (status == UNHANG_OK) return Status::ok;
    item = detail::Item<T>::unpack(packed);
    return detail::expected(status);
  }

  Producer clone() const {
    return Producer(detail::create<Owner>(unhang_producer_clone, native()).release());
  }

  /// Ends the stream for all producers.
  void close() { detail::check(unhang_producer_close(native())); }

  /// Consumers get what is queued, then an Error with this message. False if the stream was closed
  /// or cancelled before: the failure is then printed.
  bool fail(const std::string& message) {
    return detail::fail_stream(unhang_producer_fail, native(), message);
  }

  /// The same with an exception. A late Cancelled or PeerFailed is not printed.
  bool fail(const std::exception_ptr& exception) {
    return detail::fail_stream(unhang_producer_fail_with_last_error, native(), exception);
  }

  void cancel() { detail::check(unhang_producer_cancel(native())); }

  unhang_stats stats() const { return detail::stats_of(unhang_producer_stats, native()); }

  unhang_producer* native() const noexcept { return handle_.get(); }

 private:
  using Owner = detail::Handle<unhang_producer, unhang_producer_free>;

  Owner handle_;
  int exceptions_at_birth_ = std::uncaught_exceptions();
};

/// When the last consumer is destroyed, the queue is cancelled and its items are destroyed.
template <class T>
class Consumer : public detail::ConsumerStream<T> {
  using Base = detail::ConsumerStream<T>;
  using Owner = typename Base::Owner;

 public:
  /// Takes over a handle whose items are packed for T.
  explicit Consumer(unhang_consumer* handle) noexcept : Base(Owner(handle)) {}

  /// `next`, under the name that it has in C and Python.
  std::optional<T> get(Duration timeout = forever) { return this->next(timeout); }

  Consumer clone() const {
    return Consumer(detail::create<Owner>(unhang_consumer_clone, this->native()).release());
  }

  /// How many items are queued now.
  std::size_t length() const noexcept { return unhang_consumer_length(this->native()); }
};

template <class T>
struct Queue {
  Producer<T> producer;
  Consumer<T> consumer;
};

/// `auto [producer, consumer] = unhang::make_queue<Batch>(16);`
template <class T>
Queue<T> make_queue(const QueueOptions& options = {}) {
  auto raw = detail::sized<unhang_queue_options>();
  raw.capacity = options.capacity;
  raw.release = detail::Item<T>::release;
  raw.name = detail::text_field(options.name);
  raw.flags = options.cancel_on_failure ? UNHANG_CANCEL_ON_FAILURE : 0;
  unhang_producer* producer = nullptr;
  unhang_consumer* consumer = nullptr;
  detail::check(unhang_queue_new(&raw, &producer, &consumer));
  return {Producer<T>(producer), Consumer<T>(consumer)};
}

template <class T, class Count, class = std::enable_if_t<std::is_integral_v<Count>>>
Queue<T> make_queue(Count capacity) {
  return make_queue<T>(QueueOptions{detail::count_field(capacity, "capacity")});
}

}  // namespace unhang
