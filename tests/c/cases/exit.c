// Exit with workers alive: the status is kept, and jobs are finished.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "items.h"

enum { STUCK_WORKERS = 40 };

// Not static: the handles must stay reachable, as they would in a real program.
unhang_prefetch* live_prefetchers[STUCK_WORKERS];
unhang_pool* live_pool;
unhang_guard* live_guard;
static Ledger ledger;

static unhang_status read_for_ever(void** item, void* context) {
  (void)item;
  return wait_at_gate(context);
}

SCENARIO(exit_with_live_and_stuck_workers) {
  unhang_source source = source_of(&ledger);
  CHECK_OK(unhang_prefetch_new(&source, NULL, &live_prefetchers[0]));
  source.next = read_for_ever;
  for (int i = 1; i < STUCK_WORKERS; ++i) {
    CHECK_OK(unhang_prefetch_new(&source, NULL, &live_prefetchers[i]));
  }
  live_pool = new_pool(4);
  await_count(&ledger.entered, STUCK_WORKERS - 1);
  return 7;
}

static void open_the_gate(void) { count(&ledger.gate); }

static unhang_status save_slowly(void* context) {
  wait_at_gate(context);
  usleep(1500 * 1000);  // Longer than any wait for read-ahead.
  printf("saved\n");
  return UNHANG_OK;
}

SCENARIO(exit_with_a_save_in_flight) {
  const unhang_pool_options options = {.size = sizeof options, .workers = 1, .stop_timeout_ms = 1};
  CHECK_OK(unhang_pool_new(&options, &live_pool));
  CHECK_OK(unhang_pool_submit(live_pool, save_slowly, &ledger, NULL, NULL));
  unhang_pool_free(live_pool);
  atexit(open_the_gate);
  return 0;
}

static unhang_status say_abort(void* context) {
  printf("abort\n");
  return do_nothing(context);
}

static unhang_status hang_in_clean(void* context) {
  (void)context;
  printf("clean\n");
  block_for_ever();
}

static void enter_guard(void) {
  const unhang_guard_options options = {
      .size = sizeof options, .clean = hang_in_clean, .abort = say_abort, .deadline_ms = 1000};
  CHECK_OK(unhang_guard_new(&options, &live_guard));
}

SCENARIO(exit_with_an_error_under_a_guard) {
  enter_guard();
  exit(3);
}

static void* die_holding_stdio(void* unused) {
  flockfile(stdout);
  flockfile(stderr);
  return unused;
}

SCENARIO(fail_with_stdio_held_by_a_dead_thread) {
  pthread_t thread;
  enter_guard();
  CHECK(pthread_create(&thread, NULL, die_holding_stdio, NULL) == 0);
  pthread_join(thread, NULL);
  unhang_guard_fail(live_guard, "out of memory in layer 12");
  block_for_ever();
}

SCENARIO(leak_on_purpose) {
  // Many, as the address of the last may linger on the stack.
  for (int i = 0; i < 100; ++i) new_item(&ledger);
  return 0;
}
