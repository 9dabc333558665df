// What the queue, the streams and the pool share, beyond native.h.
#ifndef UNHANG_PY_FLOW_H
#define UNHANG_PY_FLOW_H

#include "native.h"

#include <pthread.h>
#include <stdatomic.h>

// ---- Workers (callbacks.c, worker.c) ----
// A worker has one Python thread state for life. It keeps the GIL from one callback to the next,
// and drops it only when the library is about to make it wait. Where the GIL is off there is
// nothing to gain by that, so it detaches after each callback. None of these needs the GIL.

// Makes this thread a worker, which holds the GIL. False once callbacks are refused.
bool unhang_py_attach(bool keeps_gil);
// Drops the GIL if this is a worker between callbacks.
void unhang_py_before_wait(void);
void unhang_py_detach(void);

// Hooks that call `setup.start(index)` and `setup.stop()` on each worker. Needs the GIL. If the
// library does not take them, call their release_context.
bool unhang_py_thread_hooks(PyObject* setup, unhang_thread_hooks* hooks);

// How many forks lie between the first process and this one.
extern unsigned long unhang_py_forks;

// ---- Passing the GIL around (gil.c) ----

// As PyEval_SaveThread.
PyThreadState* unhang_py_drop_gil(void);
// Passes through the interpreter's loop, where a thread does what the others have asked of it.
// False if a signal's handler has raised there.
bool unhang_py_answer_requests(void);
// Lets a thread that has asked for the GIL have it. `last` is the caller's own, and starts as 0.
void unhang_py_yield_gil(long* last);
// Called before each item is taken: gives the GIL to a worker that has been waiting for it.
void unhang_py_offer_gil(int64_t* last_call_ns);

// For destructors: waits a moment without the GIL, and raises nothing. In wait.c.
void unhang_py_wait_briefly(unhang_py_attempt attempt, void* argument);

// A tuple in the order of _census.Stats. In registry.c.
PyObject* unhang_py_stats(const unhang_stats* stats);

// The library's handle of a _native.Pool, or NULL with a TypeError. In pool.c.
unhang_pool* unhang_py_pool_handle(PyObject* pool);

// ---- Items (items.c) ----
// An object crosses the library in an Item, which is on its owner's list meanwhile. That is how
// the garbage collector sees what is queued. Whoever gets one from the library unwraps it.

typedef struct Item {
  struct Item *previous, *next;
  PyObject* object;
#ifdef Py_GIL_DISABLED
  // The list's lock, which outlives the list. No thread waits or calls Python under it, so the
  // collector and a fork, which stop the others only there, never find it held.
  pthread_mutex_t* lock;
#endif
} Item;

typedef Item ItemList;  // the head of a ring

#ifdef Py_GIL_DISABLED
#define ITEMS_LOCK(item) pthread_mutex_lock((item)->lock)
#define ITEMS_UNLOCK(item) pthread_mutex_unlock((item)->lock)
#else
#define ITEMS_LOCK(item) (void)0
#define ITEMS_UNLOCK(item) (void)0
#endif

void items_init(ItemList* items);

// Steals `object`. NULL with a MemoryError.
static inline Item* items_wrap(ItemList* items, PyObject* object) {
  Item* item = PyMem_Malloc(sizeof *item);
  if (!item) {
    Py_DECREF(object);
    PyErr_NoMemory();
    return NULL;
  }
  ITEMS_LOCK(items);
  *item = *items;
  item->next = items;
  item->object = object;
  item->previous->next = item;
  items->previous = item;
  ITEMS_UNLOCK(items);
  return item;
}

// Frees the item, and returns its reference.
static inline PyObject* item_unwrap(Item* item) {
  ITEMS_LOCK(item);
  PyObject* object = item->object;
  item->previous->next = item->next;
  item->next->previous = item->previous;
  ITEMS_UNLOCK(item);
  PyMem_Free(item);
  return object;
}

int items_traverse(ItemList* items, visitproc visit, void* arg);
// Drops the objects. Their items, which the library still has, hold None from then on.
void items_clear(ItemList* items);
// An unhang_release_fn for items. Any thread, no GIL needed.
void item_release(void* item, void* context);

// ---- A stream's work (work.c) ----

// What a prefetcher's or a map's callbacks use. It outlives its Stream for as long as a worker is
// stuck. The collector does not track it: the Stream reports these references as its own.
typedef struct {
  PyObject* source;     // an iterator; NULL once closed
  PyObject* close;      // closes the source, or None
  PyObject* interrupt;  // or None
  PyObject* function;   // a map's; else None
  PyObject* context;    // the creator's context variables
  PyObject* runners;    // a list of the idle `run` methods of copies of `context`
  PyObject* errors;     // a list that keeps alive the exceptions which the library carries
  ItemList items;
  atomic_long holders;
} Work;

// The work whose source or function is running on this thread, or NULL.
extern _Thread_local Work* unhang_py_running_work;

// With one holder. Borrows its arguments. NULL with an exception.
Work* work_new(PyObject* source, PyObject* close, PyObject* interrupt, PyObject* function,
               PyObject* context);
// An unhang_context_fn: one holder fewer. Any thread, no GIL needed.
void work_release(void* work);
int work_traverse(Work* work, visitproc visit, void* arg);
// Once the library has taken it, it is one more holder.
unhang_source work_source(Work* work);
unhang_status work_apply(void* input, void** output, void* work);

#endif  // UNHANG_PY_FLOW_H
