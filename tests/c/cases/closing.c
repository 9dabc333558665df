// Abandoned readers, lost errors and the order of closing: no deadlock, and no second release.
#include <pthread.h>

#include "items.h"

TEST(a_dropped_prefetcher_ends_its_thread_and_closes_its_source) {
  for (int epoch = 0; epoch < 20; ++epoch) {
    Ledger ledger = {0};
    const unhang_source source = source_of(&ledger);
    const unhang_prefetch_options options = {.size = sizeof options, .depth = 4};
    unhang_prefetch* prefetch;
    void* item;
    CHECK_OK(unhang_prefetch_new(&source, &options, &prefetch));
    CHECK_OK(unhang_prefetch_next(prefetch, &item, UNHANG_FOREVER));
    release_item(item, &ledger);
    await_count(&ledger.made, 1 + 4);
    unhang_prefetch_free(prefetch);
    check_nothing_is_alive();
    check_settled(&ledger);
    CHECK(counted(&ledger.closed) == 1 && counted(&ledger.made) <= 1 + 4 + 1);
  }
}

TEST(a_full_endless_loader_closes_at_every_size) {
  for (int depth = 1; depth <= 5; ++depth) {
    Ledger ledger = {0};
    const unhang_source source = source_of(&ledger);
    const unhang_prefetch_options options = {.size = sizeof options, .depth = (size_t)depth};
    unhang_prefetch* prefetch;
    CHECK_OK(unhang_prefetch_new(&source, &options, &prefetch));
    await_count(&ledger.made, depth);
    CHECK_OK(unhang_prefetch_cancel(prefetch));
    CHECK_OK(unhang_prefetch_wait(prefetch, UNHANG_FOREVER));
    CHECK(counted(&ledger.closed) == 1);
    unhang_prefetch_free(prefetch);
    check_settled(&ledger);
  }
}

TEST(an_error_behind_a_full_queue_arrives_last_and_stays) {
  Ledger ledger = {0};
  const unhang_queue_options options = queue_of(&ledger, 1);
  unhang_producer* producer;
  unhang_consumer* consumer;
  void* item = &ledger;
  CHECK_OK(unhang_queue_new(&options, &producer, &consumer));
  CHECK_OK(unhang_producer_put(producer, NULL, 0));
  CHECK_OK(unhang_producer_fail(producer, "shard 7 is corrupt"));
  unhang_producer_fail(producer, "a later error");
  unhang_producer_free(producer);
  CHECK_OK(unhang_consumer_get(consumer, &item, 0));
  CHECK(item == NULL);
  for (int again = 0; again < 3; ++again) {
    CHECK_ERROR(unhang_consumer_get(consumer, &item, 0), UNHANG_FAILED, "shard 7 is corrupt");
  }
  unhang_consumer_free(consumer);
  check_settled(&ledger);
}

static unhang_status give_odd_status(void** item, void* status) {
  return (void)item, *(unhang_status*)status;
}

TEST(an_odd_status_from_a_source_is_not_the_end_of_data) {
  static unhang_status statuses[] = {UNHANG_FAILED, UNHANG_TIMEOUT, UNHANG_CANCELLED, -1, 400};
  for (size_t i = 0; i < sizeof statuses / sizeof *statuses; ++i) {
    const unhang_source source = {
        .size = sizeof source, .next = give_odd_status, .context = &statuses[i]};
    unhang_prefetch* prefetch;
    void* item;
    CHECK_OK(unhang_prefetch_new(&source, NULL, &prefetch));
    CHECK_STATUS(unhang_prefetch_next(prefetch, &item, UNHANG_FOREVER), UNHANG_FAILED);
    unhang_prefetch_free(prefetch);
  }
}

static unhang_status end_at_three(void* input, void** output, void* context) {
  if (*(int*)input != 3) return *output = input, UNHANG_OK;
  release_item(input, context);
  return UNHANG_CLOSED;
}

TEST(closed_from_a_maps_function_is_not_the_end_of_data) {
  static Ledger ledger;
  const unhang_source source = source_of(&ledger);
  const unhang_map_options options = {
      .size = sizeof options, .apply = end_at_three, .release = release_item, .context = &ledger};
  unhang_pool* pool = new_pool(3);
  unhang_map* map;
  void* item;
  CHECK_OK(unhang_map_new(pool, &source, &options, &map));
  unhang_pool_free(pool);
  for (int expected = 0; expected < 3; ++expected) {
    CHECK_OK(unhang_map_next(map, &item, UNHANG_FOREVER));
    CHECK(*(int*)item == expected);
    release_item(item, &ledger);
  }
  CHECK_STATUS(unhang_map_next(map, &item, UNHANG_FOREVER), UNHANG_FAILED);
  unhang_map_free(map);
  check_nothing_is_alive();
  check_settled(&ledger);
}

typedef struct {
  Ledger ledger;
  unhang_producer* producer;
  unhang_consumer* consumer;
} Race;

static void* put_until_refused(void* context) {
  Race* race = context;
  void* item;
  do item = new_item(&race->ledger);
  while (unhang_producer_put(race->producer, item, UNHANG_FOREVER) == UNHANG_OK);
  release_item(item, &race->ledger);
  return NULL;
}

static void* close_twice(void* context) {
  Race* race = context;
  await_count(&race->ledger.made, 3);
  for (int again = 0; again < 2; ++again) {
    CHECK_OK(unhang_producer_close(race->producer));
    CHECK_OK(unhang_consumer_cancel(race->consumer));
  }
  return NULL;
}

TEST(closing_twice_from_two_threads_releases_each_item_once) {
  for (int round = 0; round < 50; ++round) {
    Race race = {0};
    const unhang_queue_options options = queue_of(&race.ledger, 2);
    CHECK_OK(unhang_queue_new(&options, &race.producer, &race.consumer));
    pthread_t threads[4];
    for (int i = 0; i < 4; ++i) {
      CHECK(pthread_create(&threads[i], NULL, i < 2 ? put_until_refused : close_twice, &race) == 0);
    }
    for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL);
    unhang_consumer_free(race.consumer);
    unhang_producer_free(race.producer);
    check_settled(&race.ledger);
  }
}

static Ledger own_worker;
static unhang_prefetch* own_prefetch;

static unhang_status free_own_pool(void* pool) {
  await_count(&own_worker.gate, 1);
  unhang_pool_free(pool);
  return UNHANG_OK;
}

TEST(a_pool_can_be_freed_by_its_own_worker) {
  const unhang_pool_options options = {
      .size = sizeof options, .workers = 2, .stop_timeout_ms = UNHANG_FOREVER};
  unhang_pool* pool;
  unhang_job* job;
  CHECK_OK(unhang_pool_new(&options, &pool));
  CHECK_OK(unhang_pool_submit(pool, free_own_pool, pool, NULL, &job));
  count(&own_worker.gate);
  CHECK_OK(unhang_job_wait(job, UNHANG_FOREVER));
  unhang_job_free(job);
}

static unhang_status free_own_prefetch(void** item, void* ledger) {
  wait_at_gate(ledger);
  unhang_prefetch_free(own_prefetch);
  return next_item(item, ledger);
}

TEST(a_prefetcher_can_be_freed_by_its_own_source) {
  unhang_source source = source_of(&own_worker);
  source.next = free_own_prefetch;
  const unhang_prefetch_options options = {.size = sizeof options,
                                           .stop_timeout_ms = UNHANG_FOREVER};
  CHECK_OK(unhang_prefetch_new(&source, &options, &own_prefetch));
  count(&own_worker.gate);
  check_settled(&own_worker);
  CHECK(counted(&own_worker.made) == 1 && counted(&own_worker.closed) == 1);
}

static void release_and_call_back(void* item, void* context) {
  Race* race = context;
  CHECK_STATUS(unhang_producer_put(race->producer, NULL, 0), UNHANG_CANCELLED);
  CHECK_OK(unhang_cancel_all());
  release_item(item, &race->ledger);
}

TEST(a_release_function_may_call_its_own_queue) {
  Race race = {0};
  unhang_queue_options options = queue_of(&race.ledger, 4);
  options.release = release_and_call_back;
  CHECK_OK(unhang_queue_new(&options, &race.producer, &race.consumer));
  CHECK_OK(unhang_producer_put(race.producer, new_item(&race.ledger), 0));
  unhang_consumer_free(race.consumer);
  CHECK(counted(&race.ledger.released) == 1);
  unhang_producer_free(race.producer);
  check_settled(&race.ledger);
}

static unhang_status read_when_let(void** item, void* ledger) {
  wait_at_gate(ledger);
  CHECK(unhang_cancelled());
  return next_item(item, ledger);
}

TEST(a_stuck_worker_is_named_and_keeps_its_context_until_it_returns) {
  static Ledger ledger;
  unhang_source source = source_of(&ledger);
  source.next = read_when_let;
  const unhang_prefetch_options options = {
      .size = sizeof options, .name = "slow-disk", .stop_timeout_ms = 20};
  unhang_prefetch* prefetch;
  CHECK_OK(unhang_prefetch_new(&source, &options, &prefetch));
  await_count(&ledger.entered, 1);
  unhang_prefetch_free(prefetch);
  CHECK_ERROR(unhang_wait_for_threads(0), UNHANG_TIMEOUT, "slow-disk");
  CHECK(counted(&ledger.contexts_released) == 0 && counted(&ledger.closed) == 0);
  count(&ledger.gate);
  check_settled(&ledger);
}
