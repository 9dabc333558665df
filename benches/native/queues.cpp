// Items through a bounded queue: queues SUBJECT THREADS SLOTS ITEMS, with THREADS on each side.
#include <atomic>
#include <memory>

#include <concurrentqueue/blockingconcurrentqueue.h>
#include <tbb/concurrent_queue.h>
#include <unhang.h>

#include "measure.hpp"

namespace {

/// Each thread has its own handle, as the header advises.
class Unhang {
 public:
  explicit Unhang(Count slots) {
    unhang_queue_options options{};
    options.size = sizeof options;
    options.capacity = slots;
    check(unhang_queue_new(&options, &producer_, &consumer_));
  }
  ~Unhang() {
    unhang_producer_free(producer_);
    unhang_consumer_free(consumer_);
  }

  auto writer() {
    unhang_producer* own = nullptr;
    check(unhang_producer_clone(producer_, &own));
    return [own = std::shared_ptr<unhang_producer>(own, unhang_producer_free)](Count item) {
      check(unhang_producer_put(own.get(), reinterpret_cast<void*>(item), UNHANG_FOREVER));
    };
  }

  auto reader() {
    unhang_consumer* own = nullptr;
    check(unhang_consumer_clone(consumer_, &own));
    return [own = std::shared_ptr<unhang_consumer>(own, unhang_consumer_free)] {
      void* item = nullptr;
      check(unhang_consumer_get(own.get(), &item, UNHANG_FOREVER));
      return reinterpret_cast<Count>(item);
    };
  }

 private:
  static void check(unhang_status status) {
    if (status != UNHANG_OK) throw std::runtime_error(unhang_last_error());
  }

  unhang_producer* producer_ = nullptr;
  unhang_consumer* consumer_ = nullptr;
};

class OneTbb {
 public:
  explicit OneTbb(Count slots) { queue_.set_capacity(static_cast<std::ptrdiff_t>(slots)); }

  auto writer() {
    return [this](Count item) { queue_.push(item); };
  }

  auto reader() {
    return [this] {
      Count item = 0;
      queue_.pop(item);
      return item;
    };
  }

 private:
  tbb::concurrent_bounded_queue<Count> queue_;
};

/// It has no blocking bound, so its own semaphore gives one. Each thread has a token.
class Moodycamel {
 public:
  explicit Moodycamel(Count slots) : queue_(slots), room_(static_cast<ssize_t>(slots)) {}

  auto writer() {
    return [this, token = moodycamel::ProducerToken(queue_)](Count item) {
      room_.wait();
      queue_.enqueue(token, item);
    };
  }

  auto reader() {
    return [this, token = moodycamel::ConsumerToken(queue_)]() mutable {
      Count item = 0;
      queue_.wait_dequeue(token, item);
      room_.signal();
      return item;
    };
  }

 private:
  moodycamel::BlockingConcurrentQueue<Count> queue_;
  moodycamel::LightweightSemaphore room_;
};

template <class Queue>
void run(Count pairs, Count slots, Count items) {
  const Count each = items / pairs;
  Queue queue(slots);
  std::atomic<Count> sum{0};
  const Times times = timed([&] {
    std::vector<std::thread> threads;
    for (Count pair = 0; pair < pairs; ++pair) {
      threads.emplace_back([&] {
        auto put = queue.writer();
        for (Count item = 1; item <= each; ++item) put(item);
      });
      threads.emplace_back([&] {
        auto get = queue.reader();
        Count own = 0;
        for (Count item = 1; item <= each; ++item) own += get();
        sum += own;
      });
    }
    join_all(threads);
  });
  require(sum == pairs * (each * (each + 1) / 2), "the items do not add up");
  report(times, each * pairs);
}

}  // namespace

int main(int argc, char** argv) {
  require(argc == 5, "usage: queues SUBJECT THREADS SLOTS ITEMS");
  const std::string subject = argv[1];
  const auto measure = subject == "unhang"   ? run<Unhang>
                       : subject == "oneTBB" ? run<OneTbb>
                                             : run<Moodycamel>;
  measure(std::stoull(argv[2]), std::stoull(argv[3]), std::stoull(argv[4]));
}
