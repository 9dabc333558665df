// A trainer for ThreadSanitizer. Plain memory passes between threads through each part of unhang.
// With an argument, two threads also race while they step.
#include <unhang.hpp>

#include <atomic>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

using Batch = std::vector<int>;

static int raced;
constexpr auto relaxed = std::memory_order_relaxed;

static int through_a_queue() {
  auto [producer, consumer] = unhang::make_queue<Batch>(2);
  std::thread reader([producer = std::move(producer)]() mutable {
    for (int i = 0; i < 200; ++i) producer.put(Batch(8, 1));
  });
  int total = 0;
  for (Batch& batch : consumer) total += batch[7];
  reader.join();
  return total;
}

static int through_workers() {
  auto read = [left = 200]() mutable { return left-- ? std::optional(Batch(8, 1)) : std::nullopt; };
  int shared = 0, total = 0;
  auto decode = [&shared](Batch batch) {
    unhang::once("shared", [&shared] { shared = 1; });
    return Batch(4, batch[7] * shared);
  };
  unhang::Pool pool(3, "decode");
  unhang::Progress bar("epoch", 200);
  for (Batch& batch : pool.map(decode, unhang::prefetch(read, 4))) total += batch[3], bar.add(1);
  try {
    pool.submit([] { throw std::runtime_error(std::string(100, 'x')); }).get();
  } catch (const std::runtime_error& error) {
    total += error.what()[99] == 'x';
  }
  return total;
}

int main(int argc, char**) {
  return unhang::run([argc](unhang::Guard& guard) {
    if (through_a_queue() + through_workers() != 401) return 5;
    if (argc > 1) {
      // A relaxed flag puts the two writes in order, and gives no right to them.
      std::atomic<bool> is_written{false};
      std::thread other([&] { raced = 1, unhang::step(), is_written.store(true, relaxed); });
      while (!is_written.load(relaxed)) std::this_thread::yield();
      unhang::step(), raced = 2;
      other.join();
    }
    guard.protect().close();
    if (std::getenv("TEST_FAILS")) std::exit(3);
    return 0;
  });
}
