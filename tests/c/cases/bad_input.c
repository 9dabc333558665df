// The rules of the ABI: bad input gives a status and a message, and takes nothing from the caller.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>

#include "items.h"

#define REFUSED(call, part) CHECK_ERROR(call, UNHANG_INVALID, part)

TEST(null_handles_are_named) {
  void* item;
  unhang_stats stats = {.size = sizeof stats};
  REFUSED(unhang_producer_put(NULL, NULL, 0), "producer");
  REFUSED(unhang_producer_close(NULL), "producer");
  REFUSED(unhang_producer_fail(NULL, "why"), "producer");
  REFUSED(unhang_consumer_get(NULL, &item, 0), "consumer");
  REFUSED(unhang_consumer_cancel(NULL), "consumer");
  REFUSED(unhang_prefetch_next(NULL, &item, 0), "prefetch");
  REFUSED(unhang_pool_submit(NULL, do_nothing, NULL, NULL, NULL), "pool");
  REFUSED(unhang_pool_stats(NULL, &stats), "pool");
  REFUSED(unhang_job_wait(NULL, 0), "job");
  REFUSED(unhang_map_next(NULL, &item, 0), "map");
  REFUSED(unhang_progress_set_label(NULL, "label"), "progress");
  REFUSED(unhang_census_get(NULL, 0, &stats), "census");
  REFUSED(unhang_guard_step(NULL), "guard");
  REFUSED(unhang_once(NULL, do_nothing, NULL, 0), "key");
}

TEST(null_out_pointers_and_callbacks_take_nothing) {
  Ledger ledger = {0};
  const unhang_queue_options options = queue_of(&ledger, 1);
  unhang_source source = source_of(&ledger);
  unhang_producer* producer;
  unhang_prefetch* prefetch;
  unhang_map* map;
  unhang_pool* pool = new_pool(1);
  REFUSED(unhang_queue_new(&options, &producer, NULL), "NULL");
  REFUSED(unhang_prefetch_new(&source, NULL, NULL), "NULL");
  REFUSED(unhang_prefetch_new(NULL, NULL, &prefetch), "source");
  REFUSED(unhang_map_new(pool, &source, NULL, &map), "");
  REFUSED(unhang_pool_submit(pool, NULL, &ledger, release_ledger, NULL), "run");
  REFUSED(unhang_pool_new(NULL, NULL), "NULL");
  REFUSED(unhang_progress_new(NULL, NULL), "NULL");
  REFUSED(unhang_guard_new(NULL, NULL), "NULL");
  REFUSED(unhang_rank_detect(NULL), "NULL");
  source.next = NULL;
  REFUSED(unhang_prefetch_new(&source, NULL, &prefetch), "next");
  unhang_pool_free(pool);
  CHECK(counted(&ledger.contexts_released) == 0 && counted(&ledger.closed) == 0);
}

TEST(a_refused_get_loses_no_item) {
  Ledger ledger = {0};
  const unhang_queue_options options = queue_of(&ledger, 1);
  unhang_producer* producer;
  unhang_consumer* consumer;
  CHECK_OK(unhang_queue_new(&options, &producer, &consumer));
  void* item = new_item(&ledger);
  REFUSED(unhang_producer_put(producer, item, -5), "-5");
  CHECK_OK(unhang_producer_put(producer, item, 0));
  REFUSED(unhang_consumer_get(consumer, NULL, 0), "item");
  REFUSED(unhang_consumer_get(consumer, &item, -1), "timeout");
  CHECK(unhang_consumer_length(consumer) == 1 && counted(&ledger.released) == 0);
  unhang_producer_free(producer);
  unhang_consumer_free(consumer);
  check_settled(&ledger);
}

TEST(every_free_accepts_null) {
  unhang_producer_free(NULL);
  unhang_consumer_free(NULL);
  unhang_prefetch_free(NULL);
  unhang_pool_free(NULL);
  unhang_job_free(NULL);
  unhang_map_free(NULL);
  unhang_progress_free(NULL);
  unhang_census_free(NULL);
  unhang_section_free(NULL);
  unhang_guard_free(NULL);
  CHECK(unhang_last_error()[0] == '\0');
}

TEST(bad_enums_and_flags_are_named) {
  unhang_progress* bar;
  unhang_guard* guard;
  unhang_pool* pool;
  const unhang_progress_options bar_options = {.size = sizeof bar_options, .show = 77};
  const unhang_guard_options guard_options = {.size = sizeof guard_options, .on_deadline = -3};
  const unhang_pool_options pool_options = {.size = sizeof pool_options, .flags = 1ull << 40};
  REFUSED(unhang_progress_new(&bar_options, &bar), "show is 77");
  REFUSED(unhang_guard_new(&guard_options, &guard), "on_deadline");
  REFUSED(unhang_pool_new(&pool_options, &pool), "flags");
  CHECK_CONTAINS(unhang_status_name(-40), "unknown");
}

static size_t capacity_from(const void* options) {
  unhang_producer* producer;
  unhang_consumer* consumer;
  unhang_stats stats = {.size = sizeof stats};
  CHECK_OK(unhang_queue_new(options, &producer, &consumer));
  CHECK_OK(unhang_consumer_stats(consumer, &stats));
  unhang_producer_free(producer);
  unhang_consumer_free(consumer);
  return stats.capacity;
}

TEST(older_and_longer_options_work) {
  // Exactly as long as it says, so that the sanitizer sees a read past its end.
  const size_t older[2] = {sizeof older, 5};
  CHECK(capacity_from(older) == 5);

  struct {
    unhang_queue_options known;
    uint64_t tail[4];
  } longer = {.known = {.size = sizeof longer, .capacity = 7}};
  CHECK(capacity_from(&longer) == 7);
  CHECK(capacity_from(NULL) == 16);

  unhang_producer* producer;
  unhang_consumer* consumer;
  longer.tail[3] = 1;
  REFUSED(unhang_queue_new(&longer.known, &producer, &consumer), "options");
  longer.known.size = 0;
  REFUSED(unhang_queue_new(&longer.known, &producer, &consumer), "size");
  longer.known.size = SIZE_MAX;
  REFUSED(unhang_queue_new(&longer.known, &producer, &consumer), "size");
}

TEST(an_older_struct_is_filled_no_further_than_its_size) {
  unhang_pool* pool = new_pool(1);
  unhang_stats stats;
  memset(&stats, 0x55, sizeof stats);
  stats.size = offsetof(unhang_stats, age_ns);
  CHECK_OK(unhang_pool_stats(pool, &stats));
  CHECK(stats.kind == UNHANG_KIND_POOL && stats.age_ns == 0x5555555555555555);
  unhang_pool_free(pool);
}

TEST(more_than_4096_workers_are_refused_at_once) {
  allow_threads(0);
  unhang_pool* pool;
  unhang_pool_options options = {.size = sizeof options, .workers = 4097};
  REFUSED(unhang_pool_new(&options, &pool), "4097");
  options.workers = SIZE_MAX;
  REFUSED(unhang_pool_new(&options, &pool), "workers");
}

TEST(a_huge_capacity_costs_no_memory) {
  struct rusage before, after;
  getrusage(RUSAGE_SELF, &before);
  for (int bits = 22; bits < 64; ++bits) {
    const size_t options[2] = {sizeof options, (size_t)1 << bits};
    CHECK(capacity_from(options) == options[1]);
  }
  getrusage(RUSAGE_SELF, &after);
  CHECK(after.ru_maxrss - before.ru_maxrss < 16 * 1024);
}

static unhang_status note_start(size_t worker, void* ledger) {
  return (void)worker, count(&((Ledger*)ledger)->made), UNHANG_OK;
}

static void note_stop(size_t worker, void* ledger) {
  (void)worker, count(&((Ledger*)ledger)->released);
}

TEST(a_pool_that_gets_some_threads_ends_them) {
  static Ledger ledger;
  const unhang_thread_hooks hooks = {.size = sizeof hooks,
                                     .start = note_start,
                                     .stop = note_stop,
                                     .context = &ledger,
                                     .release_context = release_ledger};
  const unhang_pool_options options = {.size = sizeof options, .workers = 8, .hooks = &hooks};
  unhang_pool* pool;
  allow_threads(3);
  CHECK_ERROR(unhang_pool_new(&options, &pool), UNHANG_EXHAUSTED, "thread");
  check_nothing_is_alive();
  CHECK(counted(&ledger.made) == counted(&ledger.released));
  CHECK(counted(&ledger.contexts_released) == 0);
}

TEST(a_refused_thread_leaves_the_source_with_its_owner) {
  Ledger ledger = {0};
  const unhang_source source = source_of(&ledger);
  unhang_prefetch* prefetch;
  allow_threads(0);
  CHECK_ERROR(unhang_prefetch_new(&source, NULL, &prefetch), UNHANG_EXHAUSTED, "thread");
  CHECK(counted(&ledger.contexts_released) == 0 && counted(&ledger.closed) == 0);
}

static const char* as_a_consumer_sees_it(const char* message) {
  unhang_producer* producer;
  unhang_consumer* consumer;
  void* item;
  static char seen[1 << 17];
  CHECK_OK(unhang_queue_new(NULL, &producer, &consumer));
  CHECK_OK(unhang_producer_fail(producer, message));
  CHECK_STATUS(unhang_consumer_get(consumer, &item, 0), UNHANG_FAILED);
  strncpy(seen, unhang_last_error(), sizeof seen - 1);
  unhang_producer_free(producer);
  unhang_consumer_free(consumer);
  return seen;
}

TEST(a_long_message_is_cut_between_characters_and_marked) {
  static char message[90004];
  for (size_t shift = 0; shift < 3; ++shift) {
    memset(message, 'x', shift);
    for (size_t at = shift; at < 90000; at += 3) strcpy(message + at, "\xe2\x82\xac");
    const char* seen = as_a_consumer_sees_it(message);
    CHECK(strlen(seen) > 60000 && strlen(seen) <= 65536 + 100);
    const char* rest = strstr(seen, "\xe2\x82\xac");
    while (strncmp(rest, "\xe2\x82\xac", 3) == 0) rest += 3;
    CHECK((unsigned char)*rest < 0x80);
    CHECK_CONTAINS(rest, "cut");
  }
}

TEST(a_message_that_is_not_utf8_is_mended) {
  CHECK_CONTAINS(as_a_consumer_sees_it("caf\xe9 is shut"), "caf\xef\xbf\xbd is shut");
}

static unhang_status check_signals_are_blocked(void* context) {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, NULL, &blocked);
  CHECK(sigismember(&blocked, SIGINT) && sigismember(&blocked, SIGTERM));
  CHECK(!sigismember(&blocked, SIGSEGV));
  return do_nothing(context);
}

TEST(workers_block_asynchronous_signals) {
  unhang_pool* pool = new_pool(1);
  unhang_job* job;
  CHECK_OK(unhang_pool_submit(pool, check_signals_are_blocked, NULL, NULL, &job));
  CHECK_OK(unhang_job_wait(job, UNHANG_FOREVER));
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, NULL, &blocked);
  CHECK(!sigismember(&blocked, SIGINT));
  unhang_job_free(job);
  unhang_pool_free(pool);
}
