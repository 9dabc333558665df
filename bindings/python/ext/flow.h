// What the queue, the streams and the pool share, beyond native.h.
#ifndef UNHANG_PY_FLOW_H
#define UNHANG_PY_FLOW_H

#include "native.h"

// ---- Workers (gate.c, worker.c) ----
// A worker has one Python thread state for life. It keeps the GIL from one callback to the next,
// and drops it only when the library is about to make it wait. None of these needs the GIL.

// Makes this thread a worker, which holds the GIL. False if the gate is closed.
bool unhang_py_attach(void);
// Drops the GIL if this is a worker between callbacks.
void unhang_py_rest(void);
void unhang_py_detach(void);

// Hooks that call `setup.start(index)` and `setup.stop()` on each worker. Needs the GIL. If the
// library does not take them, call their release_context.
bool unhang_py_thread_hooks(PyObject* setup, unhang_thread_hooks* hooks);

// How many forks lie between the first process and this one.
extern unsigned long unhang_py_forks;

// ---- Passing the GIL around (gil.c) ----

// As PyEval_SaveThread.
PyThreadState* unhang_py_drop_gil(void);
// Lets a thread that has asked for the GIL have it. `last` is the caller's own, and starts as 0.
void unhang_py_breathe(long* last);
// Called before each item is taken: gives the GIL to a worker that has been waiting for it.
void unhang_py_offer_gil(int64_t* last_call_ns);

// For destructors: waits a moment without the GIL, and raises nothing. In wait.c.
void unhang_py_wait_briefly(unhang_py_attempt attempt, void* argument);

// A tuple in the order of _census.Stats. In registry.c.
PyObject* unhang_py_stats(const unhang_stats* stats);

// The library's handle of a _native.Pool, or NULL with a TypeError. In pool.c.
unhang_pool* unhang_py_pool_handle(PyObject* pool);

// ---- Items (shelf.c) ----
// An object crosses the library in a parcel, which is on its owner's shelf meanwhile. That is how
// the garbage collector sees what is queued. Whoever gets a parcel from the library unwraps it.

typedef struct Parcel {
  struct Parcel *previous, *next;
  PyObject* object;
} Parcel;

typedef Parcel Shelf;  // the head of a ring

static inline void shelf_init(Shelf* shelf) { shelf->previous = shelf->next = shelf; }

// Steals `object`. NULL with a MemoryError.
static inline Parcel* shelf_wrap(Shelf* shelf, PyObject* object) {
  Parcel* parcel = PyMem_Malloc(sizeof *parcel);
  if (!parcel) {
    Py_DECREF(object);
    PyErr_NoMemory();
    return NULL;
  }
  *parcel = (Parcel){shelf->previous, shelf, object};
  parcel->previous->next = shelf->previous = parcel;
  return parcel;
}

// Frees the parcel, and returns its reference.
static inline PyObject* shelf_unwrap(Parcel* parcel) {
  PyObject* object = parcel->object;
  parcel->previous->next = parcel->next;
  parcel->next->previous = parcel->previous;
  PyMem_Free(parcel);
  return object;
}

int shelf_traverse(Shelf* shelf, visitproc visit, void* arg);
// Drops the objects. Their parcels, which the library still has, hold None from then on.
void shelf_clear(Shelf* shelf);
// An unhang_release_fn for parcels. Any thread, no GIL needed.
void shelf_release(void* parcel, void* context);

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
  Shelf shelf;
  long holders;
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
