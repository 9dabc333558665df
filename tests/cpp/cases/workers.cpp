// Prefetchers, pools and maps.
#include "checks.hpp"

TEST(leaving_a_loop_early_destroys_the_source) {
  const auto file = std::make_shared<int>();
  for (const Parcel& parcel :
       unhang::prefetch([file] { return std::optional(Parcel(++*file)); }, 2)) {
    if (*parcel.number == 3) break;
  }
  check_nothing_is_alive();
  CHECK(file.use_count() == 1 && *file <= 3 + 2 + 1);
}

TEST(a_sources_exception_keeps_its_type_and_its_place) {
  auto numbers = unhang::prefetch(Numbers{5}, 1);
  int seen = 0;
  const auto error = thrown_by<ShardError>([&] {
    for (const int number : numbers) CHECK(number == seen++);
  });
  CHECK(error.shard == 5 && seen == 5);
  CHECK(THROWN(ShardError, numbers.next()).shard == 5);
}

TEST(each_loop_reads_one_epoch) {
  struct Epochs {
    std::optional<int> next() { return at < 3 ? std::optional(10 * epoch + at++) : std::nullopt; }
    bool restart() { return at = 0, ++epoch < 2; }
    int at = 0, epoch = 0;
  };
  auto items = unhang::prefetch(Epochs());
  CHECK(std::vector<int>(items.begin(), items.end()) == std::vector{0, 1, 2});
  CHECK(items.next() == 10);
  const unhang_position position = items.position();
  CHECK(position.epoch == 1 && position.consumed_in_epoch == 1 && position.consumed == 4);
  CHECK(std::vector<int>(items.begin(), items.end()) == std::vector{11, 12});
  CHECK(!items.next() && items.wait());
}

TEST(an_interrupt_may_throw) {
  struct Source {
    std::optional<int> next() { return 1; }
    void interrupt() { throw ShardError(7); }
  };
  CHECK(unhang::prefetch(Source()).next() == 1);
}

TEST(interrupt_frees_a_lent_source_from_its_read) {
  struct Socket {
    std::optional<int> next() { return count(&reading), await_count(&shut, 1), std::nullopt; }
    void interrupt() { count(&shut); }
    Counter reading{}, shut{};
  } socket;
  auto items = unhang::prefetch(std::ref(socket));
  await_count(&socket.reading, 1);
  items.cancel();
  CHECK(items.wait());
  THROWN(unhang::Cancelled, items.next());
}

TEST(dropping_a_pipeline_stops_every_stage) {
  auto queue = unhang::make_queue<int>();
  {
    unhang::Pool pool(2);
    auto doubled = pool.map([](int n) { return 2 * n; }, std::move(queue.consumer));
    unhang::PrefetchOptions options;
    options.stop_timeout = unhang::forever;
    auto ahead = unhang::prefetch(std::move(doubled), options);
    CHECK(queue.producer.put(21) && ahead.next() == 42);
  }
  CHECK(unhang::wait_for_threads() && !queue.producer.put(1));
}

TEST(a_map_keeps_order_and_its_pool) {
  std::vector<Parcel> parcels;
  for (int i = 0; i < 50; ++i) parcels.emplace_back(i);
  auto texts = unhang::Pool(4).map([](Parcel& parcel) { return std::to_string(*parcel.number); },
                                   std::move(parcels));
  int expected = 0;
  for (const std::string& text : texts) CHECK(text == std::to_string(expected++));
  CHECK(expected == 50);
}

TEST(an_unordered_map_passes_a_slow_item) {
  static Counter gate;
  unhang::MapOptions options;
  options.unordered = true;
  auto results = unhang::Pool(2).map([](int wait) { return await_count(&gate, wait), wait; },
                                     std::vector{1, 0}, options);
  CHECK(results.next() == 0);
  count(&gate);
  CHECK(results.next() == 1 && !results.next());
}

TEST(a_map_throws_anything_that_its_function_does) {
  auto results =
      unhang::Pool(3).map([](int n) { return n == 2 ? throw 2.5 : Parcel(n); }, Numbers());
  CHECK(*results.next()->number == 0 && *results.next()->number == 1);
  CHECK(THROWN(double, results.next()) == 2.5);
}

TEST(a_job_gives_its_result_or_its_exception) {
  unhang::Pool pool(2);
  auto job = pool.submit([parcel = Parcel(3)]() mutable { return std::move(parcel); });
  CHECK(*job.get().number == 3);
  CHECK_CONTAINS(THROWN(unhang::Error, job.get()).what(), "taken");
  CHECK(THROWN(ShardError, pool.submit([] { throw ShardError(9); }).get()).shard == 9);
  CHECK(pool.submit(unhang::worker_index).get().value() < 2 && !unhang::worker_index());
  pool.close();
  CHECK(THROWN(unhang::Error, pool.post([] {})).status() == UNHANG_CLOSED);
}

TEST(a_job_that_throws_or_never_runs_fails_the_queue_it_fed) {
  unhang::Pool pool(1);
  auto cut = unhang::make_queue<int>();
  auto thrower = pool.submit([producer = std::move(cut.producer)]() mutable {
    if (producer.put(1)) throw ShardError(4);
  });
  CHECK(cut.consumer.get() == 1 && THROWN(ShardError, cut.consumer.get()).shard == 4);
  THROWN(ShardError, thrower.get());

  Counter gate{};
  auto blocker = pool.submit([&] { await_count(&gate, 1); });
  auto unfed = unhang::make_queue<int>();
  auto dropped = pool.submit([producer = std::move(unfed.producer)] {});
  dropped.cancel();
  CHECK(!blocker.wait(1ms));
  count(&gate);
  THROWN(unhang::Cancelled, unfed.consumer.get());
  THROWN(unhang::Cancelled, dropped.get());
  blocker.get();

  auto whole = unhang::make_queue<int>();
  pool.post([producer = std::move(whole.producer)]() mutable { CHECK(producer.put(1)); });
  CHECK(whole.consumer.get() == 1 && !whole.consumer.get());
}

TEST(thread_hooks_pair_up_and_a_failed_start_reaches_the_caller) {
  static Counter started, stopped;
  unhang::PoolOptions options{3};
  options.on_start = [](std::size_t) { count(&started); };
  options.on_stop = [](std::size_t) { count(&stopped); };
  unhang::Pool(options).submit([] { await_count(&started, 3); }).get();
  check_nothing_is_alive();
  CHECK(counted(&started) == 3 && counted(&stopped) == 3);

  options.on_start = [](std::size_t) { throw ShardError(1); };
  unhang::Pool broken(options);
  THROWN(ShardError, broken.submit([] {}).get());
}

TEST(refused_threads_throw_and_leak_nothing) {
  allow_threads(1);
  CHECK(THROWN(unhang::Error, unhang::Pool(2)).status() == UNHANG_EXHAUSTED);
  CHECK(THROWN(unhang::Error, unhang::prefetch(Numbers())).status() == UNHANG_EXHAUSTED);
}

TEST(the_census_lists_what_is_alive) {
  auto queue = unhang::make_queue<int>({4, "the \"best\" batches"});
  CHECK(queue.producer.put(1) && queue.producer.stats().queued == 1);
  const auto census = unhang::census();
  CHECK(census.size() == 1 && census[0].kind == UNHANG_KIND_QUEUE && census[0].capacity == 4);
  CHECK_CONTAINS(unhang::census_json().c_str(), R"(the \"best\" batches)");
  unhang::cancel_all();
  CHECK(!queue.producer.put(2));
}
