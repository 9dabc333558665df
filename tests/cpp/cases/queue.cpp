// The typed queue.
#include "checks.hpp"

static_assert(!std::is_copy_constructible_v<unhang::Producer<int>>);
static_assert(!std::is_copy_constructible_v<unhang::Consumer<int>>);
static_assert(std::is_nothrow_move_constructible_v<unhang::Producer<Parcel>>);
static_assert(std::is_nothrow_move_assignable_v<unhang::Consumer<Parcel>>);
static_assert(sizeof(unhang::Consumer<Parcel>) == sizeof(void*));

static_assert(unhang::Duration(1ns).milliseconds() == 1);
static_assert(unhang::Duration(1.5s).milliseconds() == 1500);
static_assert(unhang::Duration(2h).milliseconds() == 7'200'000);
static_assert(unhang::Duration(std::chrono::hours::max()).milliseconds() == UNHANG_FOREVER);
static_assert(unhang::Duration(std::chrono::nanoseconds::max()).milliseconds() == UNHANG_FOREVER);
static_assert(unhang::Duration(1e300s).milliseconds() == UNHANG_FOREVER);
static_assert(unhang::Duration(std::chrono::hours::min()).milliseconds() < 0);

TEST(move_only_items_arrive_in_order) {
  auto [producer, consumer] = unhang::make_queue<Parcel>(2);
  std::thread thread([producer = std::move(producer)]() mutable {
    for (int i = 0; i < 100; ++i) CHECK(producer.put(Parcel(i)));
  });
  int expected = 0;
  for (Parcel& parcel : consumer) CHECK(*Parcel(std::move(parcel)).number == expected++);
  CHECK(expected == 100);
  thread.join();
}

TEST(null_and_zero_are_ordinary_items) {
  auto pointers = unhang::make_queue<std::unique_ptr<int>>();
  CHECK(pointers.producer.put(nullptr) && pointers.producer.put(std::make_unique<int>(4)));
  CHECK(pointers.consumer.get().value() == nullptr && pointers.consumer.length() == 1);
  auto numbers = unhang::make_queue<int>();
  const int minus_one = -1;
  CHECK(numbers.producer.put(0) && numbers.producer.put(minus_one));
  numbers.producer.close();
  CHECK(numbers.consumer.get() == 0 && numbers.consumer.get() == -1 && !numbers.consumer.get());
}

TEST(a_refused_item_stays_with_the_caller) {
  auto queue = unhang::make_queue<Parcel>(1);
  Parcel parcel(2);
  CHECK(queue.producer.put(Parcel(1)));
  CHECK(queue.producer.try_put(std::move(parcel)) == unhang::Status::timeout);
  THROWN(unhang::TimedOut, queue.producer.put(std::move(parcel), 1ms));
  CHECK(THROWN(unhang::Error, queue.producer.put(std::move(parcel), -1s)).status() ==
        UNHANG_INVALID);
  queue.consumer.cancel();
  CHECK(!queue.producer.put(std::move(parcel)));
  CHECK(*parcel.number == 2);
}

TEST(a_timeout_or_a_cancellation_is_not_the_end) {
  auto queue = unhang::make_queue<int>();
  std::optional<int> item = 1;
  CHECK(queue.consumer.try_next(item) == unhang::Status::timeout && !item);
  THROWN(unhang::TimedOut, queue.consumer.get(1ms));
  std::thread thread([other = queue.consumer.clone()]() mutable { other.cancel(); });
  THROWN(unhang::Cancelled, queue.consumer.begin());
  thread.join();
}

TEST(an_abandoned_consumer_frees_its_producer) {
  auto queue = unhang::make_queue<Parcel>(1);
  std::thread thread([&] {
    while (queue.producer.put(Parcel(0))) continue;
  });
  CHECK(unhang::Consumer<Parcel>(std::move(queue.consumer)).get());
  thread.join();
}

TEST(a_producer_destroyed_by_an_exception_fails_the_queue) {
  auto queue = unhang::make_queue<int>();
  thrown_by<ShardError>([&] {
    auto producer = std::move(queue.producer);
    CHECK(producer.put(1));
    throw ShardError(0);
  });
  CHECK(queue.consumer.get() == 1);
  CHECK_CONTAINS(THROWN(unhang::Error, queue.consumer.get()).what(), "exception");
}

TEST(a_producer_that_lives_wholly_within_unwinding_ends_cleanly) {
  struct Flusher {
    ~Flusher() {
      auto queue = unhang::make_queue<int>();
      CHECK(unhang::Producer<int>(std::move(queue.producer)).put(1));
      CHECK(queue.consumer.get() == 1 && !queue.consumer.get());
    }
  };
  thrown_by<ShardError>([] {
    const Flusher flusher;
    throw ShardError(0);
  });
}

TEST(every_consumer_gets_the_producers_own_exception) {
  auto queue = unhang::make_queue<int>();
  queue.producer.clone().fail(std::make_exception_ptr(ShardError(7)));
  CHECK(THROWN(ShardError, queue.consumer.get()).shard == 7);
  CHECK(THROWN(ShardError, queue.consumer.clone().get()).shard == 7);
}

TEST(a_failure_that_comes_too_late_is_printed_and_not_thrown) {
  auto queue = unhang::make_queue<int>();
  queue.consumer.cancel();
  CHECK(!queue.producer.fail(std::make_exception_ptr(unhang::Cancelled("an earlier stage"))));
  CHECK(!queue.producer.fail(std::make_exception_ptr(ShardError(7))));
  CHECK(!queue.producer.fail("no such file"));
  CHECK(unhang::make_queue<int>().producer.fail("in time"));
}

TEST(negative_sizes_and_empty_handles_throw) {
  CHECK_CONTAINS(THROWN(unhang::Error, unhang::make_queue<int>(-1)).what(), "capacity is -1");
  CHECK_CONTAINS(THROWN(unhang::Error, unhang::Pool(-2)).what(), "workers is -2");
  CHECK_CONTAINS(THROWN(unhang::Error, unhang::Pool(5000)).what(), "5000");
  auto queue = unhang::make_queue<int>();
  const auto moved = std::move(queue.consumer);
  CHECK(THROWN(unhang::Error, queue.consumer.get()).status() == UNHANG_INVALID);
  CHECK(THROWN(unhang::Error, queue.producer.fail(std::exception_ptr())).status() ==
        UNHANG_INVALID);
}
