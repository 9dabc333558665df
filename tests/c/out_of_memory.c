// Each kind of backlog grows until the address space runs out. The sanitizers cannot run under such
// a limit, so these cases are a program of their own.
#define _GNU_SOURCE
#include "harness.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

// Set it once the threads have started, as their stacks count too.
static void leave_little_memory(void) {
  unsigned long pages;
  FILE* statm = fopen("/proc/self/statm", "r");
  CHECK(statm != NULL && fscanf(statm, "%lu", &pages) == 1);
  fclose(statm);
  struct rlimit limit;
  CHECK(getrlimit(RLIMIT_AS, &limit) == 0);
  limit.rlim_cur = pages * (rlim_t)getpagesize() + (rlim_t)atoi(getenv("SPARE_KIB")) * 1024;
  CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
}

static void lift_the_limit(void) {
  struct rlimit limit;
  CHECK(getrlimit(RLIMIT_AS, &limit) == 0);
  limit.rlim_cur = limit.rlim_max;
  CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
}

static Counter started, go;
static uintptr_t made, released, ran;

static void add_one(uintptr_t* total) { __atomic_add_fetch(total, 1, __ATOMIC_SEQ_CST); }
static void release_item(void* item, void* context) { add_one(&released); }
static void release_context(void* context) { add_one(&released); }
static unhang_status run(void* context) { return add_one(&ran), UNHANG_OK; }

static unhang_status hold(void* context) {
  count(&started);
  await_count(&go, 1);
  return UNHANG_OK;
}

static unhang_status next_number(void** item, void* context) {
  if (made == 0) hold(NULL);
  *item = (void*)++made;
  return UNHANG_OK;
}

static unhang_status copy(void* input, void** output, void* context) {
  *output = input;
  return UNHANG_OK;
}

static const unhang_source numbers = {
    .size = sizeof numbers, .next = next_number, .release = release_item};

static void let_the_source_run(void) {
  await_count(&started, 1);
  leave_little_memory();
  count(&go);
}

static void fill_and_drain_a_queue(size_t capacity) {
  const unhang_queue_options options = {
      .size = sizeof options, .capacity = capacity, .release = release_item};
  unhang_producer* producer;
  unhang_consumer* consumer;
  CHECK_OK(unhang_queue_new(&options, &producer, &consumer));
  leave_little_memory();
  unhang_status status;
  while ((status = unhang_producer_put(producer, (void*)(made + 1), 0)) == UNHANG_OK) {
    // The program's own data lies between the queue's blocks, so draining frees only small pieces.
    if (++made % 16 == 0) CHECK(malloc(1) != NULL);
  }
  CHECK_ERROR(status, UNHANG_EXHAUSTED, "no memory");

  void* item;
  for (uintptr_t wanted = 1; wanted <= made; ++wanted) {
    CHECK(unhang_consumer_get(consumer, &item, 0) == UNHANG_OK && item == (void*)wanted);
  }
  CHECK_STATUS(unhang_consumer_get(consumer, &item, 0), UNHANG_TIMEOUT);
  CHECK_OK(unhang_producer_put(producer, item, 0));
  unhang_producer_free(producer);
  unhang_consumer_free(consumer);
  lift_the_limit();  // for the harness's own checks
  CHECK(made > 10000 && released == 1);
}

TEST(a_queue_with_no_bound_refuses_an_item_and_keeps_the_rest) { fill_and_drain_a_queue(SIZE_MAX); }

TEST(a_huge_queue_refuses_an_item_and_keeps_the_rest) { fill_and_drain_a_queue(1 << 30); }

static unhang_pool* new_pool(void) {
  const unhang_pool_options options = {.size = sizeof options, .workers = 1};
  unhang_pool* pool;
  CHECK_OK(unhang_pool_new(&options, &pool));
  return pool;
}

static unhang_pool* full_pool(void) {
  unhang_pool* pool = new_pool();
  CHECK_OK(unhang_pool_submit(pool, hold, NULL, NULL, NULL));
  await_count(&started, 1);
  leave_little_memory();
  unhang_status status;
  while ((status = unhang_pool_submit(pool, run, NULL, release_context, NULL)) == UNHANG_OK) ++made;
  CHECK_ERROR(status, UNHANG_EXHAUSTED, "no memory");
  CHECK(made > 1000 && released == 0);
  return pool;
}

static void finish(unhang_pool* pool) {
  count(&go);
  CHECK_OK(unhang_pool_close(pool));
  CHECK_OK(unhang_pool_wait(pool, UNHANG_FOREVER));
  unhang_pool_free(pool);
}

TEST(a_pool_refuses_a_job_and_runs_the_rest) {
  finish(full_pool());
  CHECK(ran == made && released == made);
}

TEST(a_pool_with_no_memory_left_can_be_cancelled) {
  unhang_pool* pool = full_pool();
  CHECK_OK(unhang_pool_cancel(pool));
  finish(pool);
  CHECK(ran == 0 && released == made);
}

TEST(a_prefetcher_delivers_what_it_has_and_then_fails) {
  const unhang_prefetch_options options = {.size = sizeof options, .depth = 1 << 30};
  unhang_prefetch* prefetch;
  CHECK_OK(unhang_prefetch_new(&numbers, &options, &prefetch));
  let_the_source_run();
  CHECK_OK(unhang_prefetch_wait(prefetch, UNHANG_FOREVER));

  void* item;
  for (uintptr_t wanted = 1; wanted < made; ++wanted) {
    CHECK(unhang_prefetch_next(prefetch, &item, 0) == UNHANG_OK && item == (void*)wanted);
  }
  CHECK_ERROR(unhang_prefetch_next(prefetch, &item, 0), UNHANG_EXHAUSTED, "no memory");
  unhang_prefetch_free(prefetch);
  CHECK(made > 10000 && released == 1);
}

TEST(a_map_reads_less_far_ahead_and_goes_on) {
  const unhang_map_options options = {
      .size = sizeof options, .apply = copy, .release = release_item, .in_flight = 1 << 30};
  unhang_pool* pool = new_pool();
  unhang_map* map;
  CHECK_OK(unhang_map_new(pool, &numbers, &options, &map));
  let_the_source_run();
  unhang_stats stats = {.size = sizeof stats};
  do {
    usleep(1000);
    CHECK_OK(unhang_map_stats(map, &stats));
  } while (stats.capacity == options.in_flight);

  const uintptr_t taken = 2 * stats.capacity;
  for (uintptr_t wanted = 1; wanted <= taken; ++wanted) {
    void* item;
    CHECK(unhang_map_next(map, &item, UNHANG_FOREVER) == UNHANG_OK && item == (void*)wanted);
  }
  unhang_map_free(map);
  finish(pool);
  CHECK(taken > 2000 && taken + released == made);
}
