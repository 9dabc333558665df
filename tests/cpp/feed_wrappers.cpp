// What the Python scenarios cannot reach: the C API's own checks, and the C++ wrappers.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <unhang/cuda.hpp>

#define CHECK(condition) \
  if (!(condition)) std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)

using namespace std::chrono_literals;

template <class Exception, class Body>
bool throws(Body body) {
  try {
    body();
  } catch (const Exception&) {
    return true;
  }
  return false;
}

bool refused(unhang_status status, const char* text) {
  return status == UNHANG_INVALID && std::strstr(unhang_last_error(), text) != nullptr;
}

void c_api() {
  unhang_feed* feed = nullptr;
  unhang_feed_slot* slot = nullptr;
  unhang_feed_batch* batch = nullptr;
  unhang_feed_options options{};
  void* data = nullptr;
  CHECK(refused(unhang_cuda_device_count(nullptr), "count is NULL"));
  CHECK(refused(unhang_feed_new(0, 8, nullptr, nullptr), "feed is NULL"));
  CHECK(refused(unhang_feed_new(0, 8, &options, &feed), "options->size is 0"));
  CHECK(refused(unhang_feed_new(0, 0, nullptr, &feed), "slot_bytes is 0"));
  CHECK(refused(unhang_feed_new(0, SIZE_MAX, nullptr, &feed), "slot_bytes is"));
  CHECK(refused(unhang_feed_acquire(nullptr, &slot, 0), "feed is NULL"));
  CHECK(refused(unhang_feed_batch_data(nullptr, nullptr, &data), "batch is NULL"));
  CHECK(unhang_feed_slot_data(nullptr) == nullptr && unhang_feed_batch_bytes(nullptr) == 0);

  CHECK(unhang_feed_new(0, 8, nullptr, &feed) == UNHANG_OK);
  CHECK(refused(unhang_feed_next(feed, &batch, -1), "timeout_ms is -1"));
  CHECK(unhang_feed_acquire(feed, &slot, 0) == UNHANG_OK);
  CHECK(refused(unhang_feed_slot_send(slot, 8, 0, nullptr), "batch is NULL"));
  CHECK(unhang_feed_slot_submit(slot, 8, 0) == UNHANG_OK);
  CHECK(refused(unhang_feed_slot_submit(slot, 8, 0), "already"));
  unhang_feed_slot_free(slot);
  CHECK(unhang_cancel_read_ahead() == UNHANG_OK);
  CHECK(unhang_feed_next(feed, &batch, 0) == UNHANG_CANCELLED && batch == nullptr);
  CHECK(unhang_feed_fail(feed, "too late") == UNHANG_CANCELLED);
  unhang_feed_free(feed);
}

void stream_of_batches() {
  unhang::cuda::Feed feed(1, 64, {2, "pairs"});
  CHECK(throws<unhang::TimedOut>([&] { feed.next(1ms); }));
  for (std::uint64_t tag : {1, 2}) {
    unhang::cuda::Slot slot = feed.acquire().value();
    CHECK(throws<unhang::Error>([&] { return slot.submit(65); }));
    CHECK(reinterpret_cast<std::uintptr_t>(slot.data()) % 4096 == 0);
    std::memset(slot.data(), 'x', 64);
    CHECK(slot.submit(tag * 8, tag));
    CHECK(throws<unhang::Error>([&] { slot.data(); }));
  }
  CHECK(throws<unhang::TimedOut>([&] { feed.acquire(1ms); }));
  feed.close();
  CHECK(!feed.acquire());
  std::optional<unhang::cuda::Batch> kept;
  std::uint64_t count = 0;
  for (auto& batch : feed) {
    CHECK(batch.tag() == ++count && batch.bytes() == count * 8 && batch.data(nullptr) != nullptr);
    kept = batch.clone();
  }
  CHECK(count == 2 && feed.held() == 1 && !feed.wait(1ms) && feed.stats().device_bytes > 0);
  kept.reset();
  CHECK(feed.wait(20s) && feed.stats().device_bytes == 0 && feed.stats().consumed == 2);
}

void failure_keeps_its_type() {
  const auto token = std::make_shared<int>();
  struct Corrupt {
    std::shared_ptr<int> token;
  };
  {
    unhang::cuda::Feed feed(0, 64);
    feed.fail(std::make_exception_ptr(Corrupt{token}));
    CHECK(throws<Corrupt>([&] { feed.next(); }));
  }
  CHECK(token.use_count() == 1);
}

void a_cancelled_producer_may_fail_the_feed() {
  unhang::cuda::Feed feed(0, 64);
  feed.cancel();
  try {
    feed.acquire();
    CHECK(false);
  } catch (const unhang::Cancelled&) {
    feed.fail(std::current_exception());
  }
}

// It is destroyed after the driver's exit handler has run.
std::optional<unhang::cuda::Batch> kept_until_exit;

int main() {
  CHECK(unhang::cuda::device_count() == 2);
  c_api();
  stream_of_batches();
  failure_keeps_its_type();
  a_cancelled_producer_may_fail_the_feed();
  unhang_census* census = nullptr;
  CHECK(unhang_wait_for_threads(20000) == UNHANG_OK && unhang_census_new(&census) == UNHANG_OK);
  CHECK(unhang_census_count(census) == 0);
  unhang_census_free(census);
  unhang::cuda::Feed feed(0, 64);
  kept_until_exit = feed.acquire()->send(64);
  kept_until_exit->data(nullptr);
  std::puts("passed");
}
