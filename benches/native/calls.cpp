// The cost of single calls: calls SUBJECT WORK THREADS TIMES, where WORK is cancel, stop or
// progress.
#include <atomic>
#include <optional>

#include <tbb/concurrent_queue.h>
#include <unhang.hpp>

#include "measure.hpp"

namespace {

/// Long enough for a waiter to give up spinning.
void let_them_sleep() { std::this_thread::sleep_for(std::chrono::milliseconds(3)); }

/// Adds the time from `cancel` until the last of the waiters is awake.
template <class Wait, class Cancel>
void wake(Times& total, Count waiters, Wait wait, Cancel cancel) {
  std::atomic<Count> started{0}, woken{0};
  Times end;
  std::vector<std::thread> threads;
  for (Count waiter = 0; waiter < waiters; ++waiter) {
    threads.emplace_back([&] {
      ++started;
      require(wait(), "a waiter was not cancelled");
      if (++woken == waiters) end = Times::now();
    });
  }
  while (started < waiters) let_them_sleep();
  let_them_sleep();
  const Times start = Times::now();
  // oneTBB's abort misses a thread that is not waiting yet.
  for (cancel(); woken < waiters; cancel()) let_them_sleep();
  join_all(threads);
  total.add_since(start, end);
}

void cancel_unhang(Times& total, Count waiters) {
  unhang_producer* producer = nullptr;
  unhang_consumer* consumer = nullptr;
  require(unhang_queue_new(nullptr, &producer, &consumer) == UNHANG_OK, "no queue");
  const auto wait = [&] {
    void* item = nullptr;
    return unhang_consumer_get(consumer, &item, UNHANG_FOREVER) == UNHANG_CANCELLED;
  };
  wake(total, waiters, wait, [&] { unhang_consumer_cancel(consumer); });
  unhang_producer_free(producer);
  unhang_consumer_free(consumer);
}

void cancel_tbb(Times& total, Count waiters) {
  tbb::concurrent_bounded_queue<int> queue;
  const auto wait = [&] {
    try {
      int item = 0;
      queue.pop(item);
      return false;
    } catch (const tbb::user_abort&) {
      return true;
    }
  };
  wake(total, waiters, wait, [&] { queue.abort(); });
}

/// Adds the time to free a full map and its pool, until their threads are gone.
void stop(Times& total, Count workers) {
  std::optional<unhang::Pool> pool(std::in_place, workers);
  std::optional map = pool->map([](int item) { return item + 1; }, [] { return std::optional(1); });
  require(map->next() == 2, "a wrong result");
  let_them_sleep();
  const Times start = Times::now();
  map.reset();
  pool.reset();
  total.add_since(start);
  require(unhang::census().empty(), "something is left");
}

template <class Add, class Read>
Times count_up(Count times, Add add, Read read) {
  const Times total = timed([&] {
    for (Count done = 0; done < times; ++done) add();
  });
  require(read() == times, "the count is wrong");
  return total;
}

Times progress(bool is_ours, Count times) {
  if (is_ours) {
    unhang::Progress bar("counting", times);
    return count_up(times, [&] { bar.add(); }, [&] { return bar.count(); });
  }
  std::atomic<Count> counter{0};
  return count_up(times, [&] { ++counter; }, [&] { return counter.load(); });
}

}  // namespace

int main(int argc, char** argv) {
  require(argc == 5, "usage: calls SUBJECT WORK THREADS TIMES");
  const bool is_ours = std::string(argv[1]) == "unhang";
  const std::string work = argv[2];
  const Count threads = std::stoull(argv[3]), times = std::stoull(argv[4]);
  Times total;
  if (work == "progress") {
    total = progress(is_ours, times);
  } else {
    const auto once = work == "stop" ? stop : is_ours ? cancel_unhang : cancel_tbb;
    for (Count done = 0; done < times; ++done) once(total, threads);
  }
  report(total, times);
}
