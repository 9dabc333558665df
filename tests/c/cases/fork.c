// A forked child gets a clear error or a fresh start, and never a hang.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "items.h"

#define INHERITED(call) CHECK_ERROR(call, UNHANG_FORKED, "fork")

static struct {
  Ledger queued, read, job;
  unhang_producer* producer;
  unhang_consumer* consumer;
  unhang_prefetch* prefetch;
  unhang_pool* pool;
  unhang_progress* bar;
} parent;

static void use_a_new_pool(void* unused) {
  unhang_pool* pool = new_pool(2);
  unhang_job* job;
  CHECK_OK(unhang_pool_submit(pool, do_nothing, unused, NULL, &job));
  CHECK_OK(unhang_job_wait(job, UNHANG_FOREVER));
  unhang_job_free(job);
  unhang_pool_free(pool);
  check_nothing_is_alive();
}

static void use_inherited_handles(void* unused) {
  void* item;
  INHERITED(unhang_consumer_get(parent.consumer, &item, UNHANG_FOREVER));
  INHERITED(unhang_producer_put(parent.producer, NULL, UNHANG_FOREVER));
  INHERITED(unhang_prefetch_next(parent.prefetch, &item, UNHANG_FOREVER));
  INHERITED(unhang_pool_submit(parent.pool, do_nothing, NULL, NULL, NULL));
  INHERITED(unhang_pool_wait(parent.pool, UNHANG_FOREVER));
  INHERITED(unhang_progress_set_label(parent.bar, "the child's"));
  unhang_progress_add(parent.bar, 1);
  unhang_consumer_free(parent.consumer);
  unhang_producer_free(parent.producer);
  unhang_prefetch_free(parent.prefetch);
  unhang_pool_free(parent.pool);
  unhang_progress_free(parent.bar);
  const Ledger* ledgers[] = {&parent.queued, &parent.read, &parent.job};
  for (int i = 0; i < 3; ++i) {
    CHECK(ledgers[i]->released.value + ledgers[i]->contexts_released.value == 0);
  }
  use_a_new_pool(unused);
}

// The sanitizer's own allocator does not survive a fork while another thread is inside it, so the
// parent's threads are all parked in user code first.
static unhang_status read_one_then_park(void** item, void* context) {
  Ledger* ledger = context;
  if (counted(&ledger->made) == 1) wait_at_gate(ledger);
  return next_item(item, ledger);
}

TEST(inherited_handles_give_an_error_and_release_nothing) {
  const unhang_queue_options options = queue_of(&parent.queued, 1);
  const unhang_progress_options hidden = {.size = sizeof hidden, .show = UNHANG_SHOW_NEVER};
  unhang_source source = source_of(&parent.read);
  source.next = read_one_then_park;
  CHECK_OK(unhang_queue_new(&options, &parent.producer, &parent.consumer));
  CHECK_OK(unhang_producer_put(parent.producer, new_item(&parent.queued), 0));
  CHECK_OK(unhang_prefetch_new(&source, NULL, &parent.prefetch));
  CHECK_OK(unhang_progress_new(&hidden, &parent.bar));
  parent.pool = new_pool(1);
  CHECK_OK(unhang_pool_submit(parent.pool, wait_at_gate, &parent.job, release_ledger, NULL));
  await_count(&parent.job.entered, 1);
  await_count(&parent.read.entered, 1);

  in_child(use_inherited_handles, NULL);

  count(&parent.job.gate);
  count(&parent.read.gate);
  CHECK(unhang_consumer_length(parent.consumer) == 1);
  unhang_consumer_free(parent.consumer);
  unhang_producer_free(parent.producer);
  unhang_prefetch_free(parent.prefetch);
  unhang_pool_free(parent.pool);
  unhang_progress_free(parent.bar);
  check_settled(&parent.queued);
  check_settled(&parent.read);
  check_settled(&parent.job);
}

static void* initialise_slowly(void* ledger) {
  CHECK_OK(unhang_once("kernels", wait_at_gate, ledger, UNHANG_FOREVER));
  return NULL;
}

static void initialise_afresh(void* unused) {
  Ledger ledger = {.gate = {1}};
  (void)unused;
  CHECK_OK(unhang_once("kernels", wait_at_gate, &ledger, UNHANG_FOREVER));
  CHECK_OK(unhang_once("done before", wait_at_gate, &ledger, UNHANG_FOREVER));
  CHECK(counted(&ledger.entered) == 1);
}

TEST(a_child_starts_a_half_run_initialiser_afresh) {
  Ledger ledger = {0};
  pthread_t thread;
  CHECK_OK(unhang_once("done before", do_nothing, NULL, 0));
  CHECK(pthread_create(&thread, NULL, initialise_slowly, &ledger) == 0);
  await_count(&ledger.entered, 1);
  in_child(initialise_afresh, NULL);
  count(&ledger.gate);
  pthread_join(thread, NULL);
}

static unhang_status say_clean(void* unused) {
  printf("clean\n");
  return do_nothing(unused);
}

static void exit_with_the_parents_things(void* bar) {
  CHECK(!unhang_guard_active());
  unhang_progress_free(bar);
  exit(0);
}

SCENARIO(child_exits_under_a_guard_and_a_bar) {
  const unhang_guard_options guard_options = {.size = sizeof guard_options, .clean = say_clean};
  const unhang_progress_options bar_options = {.size = sizeof bar_options, .label = "epoch"};
  unhang_guard* guard;
  unhang_progress* bar;
  CHECK_OK(unhang_guard_new(&guard_options, &guard));
  CHECK_OK(unhang_progress_new(&bar_options, &bar));
  in_child(exit_with_the_parents_things, bar);
  unhang_progress_add(bar, 7);
  unhang_progress_free(bar);
  CHECK_OK(unhang_guard_finish(guard));
  unhang_guard_free(guard);
  return 0;
}
