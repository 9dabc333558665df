// Items and sources for the C tests. Items are on the heap, so that the sanitizers see a lost or a
// doubled release.
#pragma once

#include <stdlib.h>

#include "harness.h"

// The context of a queue, a source or a job: what has happened to it.
typedef struct {
  Counter made, released, closed, contexts_released, entered, gate;
} Ledger;

static inline void* new_item(Ledger* ledger) {
  int* item = malloc(sizeof *item);
  *item = counted(&ledger->made);
  count(&ledger->made);
  return item;
}

static inline void release_item(void* item, void* ledger) {
  free(item);
  count(&((Ledger*)ledger)->released);
}

static inline void release_ledger(void* ledger) { count(&((Ledger*)ledger)->contexts_released); }
static inline void close_source(void* ledger) { count(&((Ledger*)ledger)->closed); }

static inline unhang_status next_item(void** item, void* context) {
  *item = new_item(context);
  return UNHANG_OK;
}

static inline unhang_source source_of(Ledger* ledger) {
  return (unhang_source){.size = sizeof(unhang_source),
                         .next = next_item,
                         .close = close_source,
                         .release = release_item,
                         .context = ledger,
                         .release_context = release_ledger};
}

static inline unhang_queue_options queue_of(Ledger* ledger, size_t capacity) {
  return (unhang_queue_options){.size = sizeof(unhang_queue_options),
                                .capacity = capacity,
                                .release = release_item,
                                .context = ledger,
                                .release_context = release_ledger};
}

static inline unhang_pool* new_pool(size_t workers) {
  const unhang_pool_options options = {.size = sizeof options, .workers = workers, .name = "crew"};
  unhang_pool* pool;
  CHECK_OK(unhang_pool_new(&options, &pool));
  return pool;
}

static inline unhang_status do_nothing(void* context) { return (void)context, UNHANG_OK; }

// A job that stays in user code until the test opens its gate.
static inline unhang_status wait_at_gate(void* context) {
  Ledger* ledger = context;
  count(&ledger->entered);
  await_count(&ledger->gate, 1);
  return UNHANG_OK;
}

static inline void check_settled(Ledger* ledger) {
  await_count(&ledger->contexts_released, 1);
  CHECK(counted(&ledger->contexts_released) == 1);
  CHECK(counted(&ledger->released) == counted(&ledger->made));
}
