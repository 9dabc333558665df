// _native.Stream: the consumer's end of a prefetcher or a map.
//
// It gives its threads and its handle back as soon as it ends, however that comes about, and says
// the same at every later call. A weak reference's callback stops one that was dropped: in a cycle,
// that runs before any finaliser, so a generator is still closed on the thread that ran it.
//
// Each way in from Python takes the stream's lock, and the other functions rely on that.

#include "flow.h"

#include <structmember.h>

typedef struct {
  PyObject ob_base;
  PyObject* weak_references;
  PyObject* watcher;  // the weak reference; the collector must take it for another's
  unhang_prefetch* prefetch;
  unhang_map* map;
  Work* work;           // NULL, as both handles are, before the start and once freed
  long callers;         // threads that are using the handle, perhaps without the GIL
  bool is_stopped;      // the last caller is to free the handle
  bool is_dropped;      // what `work` holds is the workers' from now on
  PyObject* ending;     // NULL while it runs; None after the last item; else an exception
  unhang_stats stats;   // the last ones, once freed
  int64_t deadline_ns;  // for the whole of a map, or 0
  bool has_gil;
  int64_t last_call_ns;
  unsigned long forks;
} Stream;

typedef struct {
  Stream* stream;
  void* item;
} Next;

static unhang_status try_next(void* argument, int64_t timeout_ms) {
  Next* next = argument;
  Stream* self = next->stream;
  return self->map ? unhang_map_next(self->map, &next->item, timeout_ms)
                   : unhang_prefetch_next(self->prefetch, &next->item, timeout_ms);
}

static unhang_status try_wait(void* argument, int64_t timeout_ms) {
  Stream* self = argument;
  return self->map ? unhang_map_wait(self->map, timeout_ms)
                   : unhang_prefetch_wait(self->prefetch, timeout_ms);
}

static unhang_status cancel(Stream* self) {
  return self->map ? unhang_map_cancel(self->map) : unhang_prefetch_cancel(self->prefetch);
}

static unhang_status read_stats(Stream* self) {
  self->stats.size = sizeof self->stats;
  return self->map ? unhang_map_stats(self->map, &self->stats)
                   : unhang_prefetch_stats(self->prefetch, &self->stats);
}

// Ends a use of the handle that began with `callers++`.
static void leave(Stream* self) {
  if (--self->callers > 0 || !self->is_stopped) return;
  read_stats(self);
  const Stream old = {.prefetch = self->prefetch, .map = self->map, .work = self->work};
  self->prefetch = NULL;
  self->map = NULL;
  self->work = NULL;
  // One visit round them all makes the release of each item cheap.
  unhang_py_visit visit;
  const bool visits = unhang_py_enter(&visit);
  unhang_prefetch_free(old.prefetch);
  unhang_map_free(old.map);
  work_release(old.work);
  if (visits) unhang_py_leave(&visit);
}

static bool can_wait(Stream* self) {
  return self->forks == unhang_py_forks && unhang_py_running_work != self->work &&
         !unhang_py_refuses_callbacks();
}

static void stop_briefly(Stream* self, bool cancels) {
  if (!self->work) return;
  self->callers++;
  self->is_stopped = true;
  if (cancels) cancel(self);
  if (can_wait(self)) unhang_py_wait_briefly(try_wait, self);
  leave(self);
}

static PyObject* raise_ending(Stream* self) {
  if (self->ending == Py_None) return NULL;
  if (self->ending) return unhang_py_restore_exception(Py_NewRef(self->ending));
  return unhang_py_raise_named("Closed", "this prefetcher or map was closed; make a new one");
}

// Records why the library gave no item, unless the stream had been closed already.
static void end(Stream* self, unhang_status status) {
  PyObject* ending = Py_NewRef(Py_None);
  if (status != UNHANG_CLOSED) {
    Py_DECREF(ending);
    const bool is_users = unhang_last_error_detail("python") != NULL;
    unhang_py_raise(status);
    ending = unhang_py_take_exception();
    if (!is_users) {
      PyObject* plain = ending;
      ending = PyObject_CallMethod((PyObject*)self, "_explain", "(O)", plain);
      if (ending && !PyExceptionInstance_Check(ending)) Py_CLEAR(ending);
      if (!ending) ending = unhang_py_take_exception();
      Py_DECREF(plain);
    }
  }
  if (self->is_stopped) {
    Py_DECREF(ending);
    return;
  }
  self->ending = ending;
  stop_briefly(self, status != UNHANG_CLOSED);
}

// NULL with no exception at the end.
static PyObject* take(Stream* self, int64_t timeout_ms) {
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  if (!self->work || self->is_stopped) return raise_ending(self);
  if (unhang_py_running_work == self->work) {
    return unhang_py_raise_named("Cycle", "a prefetcher or map cannot be read by its own worker");
  }
  self->callers++;
  if (self->has_gil) unhang_py_offer_gil(&self->last_call_ns);
  Next next = {self, NULL};
  unhang_status status = try_next(&next, 0);
  bool is_overdue = false;
  if (status == UNHANG_TIMEOUT) {
    if (self->deadline_ns) {
      const int64_t left_ms = (self->deadline_ns - unhang_py_now_ns() + 999999) / 1000000;
      is_overdue = left_ms <= timeout_ms;
      if (is_overdue) timeout_ms = left_ms;
    }
    if (timeout_ms > 0) status = unhang_py_wait(try_next, &next, timeout_ms);
    self->last_call_ns = unhang_py_now_ns();
  }
  if (status == UNHANG_OK) {
    PyObject* object = item_unwrap(next.item);
    leave(self);
    return object;
  }
  const bool goes_on = status == UNHANG_PY_RAISED || status == UNHANG_FORKED ||
                       (status == UNHANG_TIMEOUT && !is_overdue);
  if (goes_on) {
    unhang_py_raise(status);
    PyObject* error = unhang_py_take_exception();
    leave(self);
    return unhang_py_restore_exception(error);
  }
  end(self, status);
  leave(self);
  return raise_ending(self);
}

static PyObject* stream_next(Stream* self) { return take(self, UNHANG_FOREVER); }

static PyObject* stream_get(Stream* self, PyObject* args, PyObject* keywords) {
  static char* names[] = {"timeout", NULL};
  int64_t timeout_ms = UNHANG_FOREVER;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O&:get", names, unhang_py_timeout,
                                   &timeout_ms)) {
    return NULL;
  }
  PyObject* object = take(self, timeout_ms);
  if (!object && !PyErr_Occurred()) PyErr_SetNone(PyExc_StopIteration);
  return object;
}

static PyObject* stream_cancel(Stream* self, PyObject* unused) {
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  if (!self->work || self->forks != unhang_py_forks) Py_RETURN_NONE;
  self->callers++;
  cancel(self);
  leave(self);
  Py_RETURN_NONE;
}

// Returns whether the threads were gone in time.
static PyObject* stream_stop(Stream* self, PyObject* timeout) {
  int64_t timeout_ms;
  if (!unhang_py_timeout(timeout, &timeout_ms)) return NULL;
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  if (!self->work) Py_RETURN_TRUE;
  self->callers++;
  self->is_stopped = true;
  cancel(self);
  // Clean-up is waited for even by a worker that is itself being stopped.
  const bool waits = can_wait(self);
  Work* outer = unhang_py_running_work;
  unhang_py_running_work = NULL;
  unhang_status status = waits ? unhang_py_wait(try_wait, self, timeout_ms) : UNHANG_OK;
  unhang_py_running_work = outer;
  PyObject* error = status == UNHANG_PY_RAISED ? unhang_py_take_exception() : NULL;
  leave(self);
  return error ? unhang_py_restore_exception(error) : PyBool_FromLong(status != UNHANG_TIMEOUT);
}

static PyObject* stream_stop_briefly(Stream* self, PyObject* unused) {
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  stop_briefly(self, true);
  Py_RETURN_NONE;
}

static PyObject* stream_stats(Stream* self, PyObject* unused) {
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  unhang_status status = self->work ? read_stats(self) : UNHANG_OK;
  return status == UNHANG_OK ? unhang_py_stats(&self->stats) : unhang_py_raise(status);
}

static void drop(Stream* self) {
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  self->is_dropped = true;
  stop_briefly(self, true);
}

// The capsule's context is cleared before the stream's memory goes.
static PyObject* on_unreachable(PyObject* capsule, PyObject* watcher) {
  Stream* self = PyCapsule_GetContext(capsule);
  if (!self) Py_RETURN_NONE;
  Py_INCREF((PyObject*)self);
  drop(self);
  Py_DECREF((PyObject*)self);
  Py_RETURN_NONE;
}

static bool watch(Stream* self) {
  static PyMethodDef definition = {"on_unreachable", on_unreachable, METH_O, NULL};
  PyObject* capsule = PyCapsule_New(&definition, NULL, NULL);
  PyObject* callback = capsule ? PyCFunction_New(&definition, capsule) : NULL;
  PyObject* reference = callback ? PyWeakref_NewRef((PyObject*)self, callback) : NULL;
  self->watcher = reference ? PyTuple_Pack(2, capsule, reference) : NULL;
  if (self->watcher) PyCapsule_SetContext(capsule, self);
  Py_XDECREF(reference);
  Py_XDECREF(callback);
  Py_XDECREF(capsule);
  return self->watcher != NULL;
}

typedef struct {
  const char* name;
  size_t limit;
  unhang_pool* pool;  // NULL for a prefetcher
  int is_ordered;
  const unhang_thread_hooks* hooks;  // NULL if the pool's workers take turns at the source
} Plan;

static unhang_status start(Stream* self, Work* work, const Plan* plan) {
  const unhang_source source = work_source(work);
  if (!plan->pool) {
    const unhang_prefetch_options options = {.size = sizeof options,
                                             .depth = plan->limit,
                                             .name = plan->name,
                                             .hooks = plan->hooks,
                                             .stop_timeout_ms = UNHANG_ZERO};
    return unhang_prefetch_new(&source, &options, &self->prefetch);
  }
  const unhang_map_options options = {.size = sizeof options,
                                      .apply = work_apply,
                                      .release = item_release,
                                      .context = work,
                                      .release_context = work_release,
                                      .in_flight = plan->limit,
                                      .name = plan->name,
                                      .flags = (plan->is_ordered ? 0 : UNHANG_MAP_UNORDERED) |
                                               (plan->hooks ? UNHANG_MAP_SOURCE_THREAD : 0),
                                      .source_hooks = plan->hooks,
                                      .stop_timeout_ms = UNHANG_ZERO};
  return unhang_map_new(plan->pool, &source, &options, &self->map);
}

// A negative limit is no bound.
static PyObject* stream_start(PyObject* type, PyObject* args, PyObject* keywords) {
  static char* names[] = {"source", "close",    "setup",   "name",    "limit",   "interrupt",
                          "pool",   "function", "context", "ordered", "timeout", NULL};
  PyObject *source, *close, *setup, *interrupt = Py_None;
  PyObject *pool = Py_None, *function = Py_None, *context = Py_None;
  Py_ssize_t limit;
  int64_t timeout_ms = UNHANG_FOREVER;
  Plan plan = {.is_ordered = true};
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOOyn|OOOOpO&", names, &source, &close, &setup,
                                   &plan.name, &limit, &interrupt, &pool, &function, &context,
                                   &plan.is_ordered, unhang_py_timeout, &timeout_ms)) {
    return NULL;
  }
  plan.limit = limit < 0 ? SIZE_MAX : (size_t)limit;
  if (pool != Py_None && !(plan.pool = unhang_py_pool_handle(pool))) return NULL;

  Stream* self = (Stream*)unhang_py_new_shared((PyTypeObject*)type);
  if (!self) return NULL;
  self->forks = unhang_py_forks;
  self->has_gil = unhang_py_has_gil();
  if (timeout_ms < INT64_MAX / 2000000) {
    self->deadline_ns = unhang_py_now_ns() + timeout_ms * 1000000;
  }
  Work* work = watch(self) ? work_new(source, close, interrupt, function, context) : NULL;
  unhang_status status = UNHANG_PY_RAISED;
  unhang_thread_hooks hooks;
  const bool has_thread = !plan.pool || setup != Py_None;
  if (work && (!has_thread || unhang_py_thread_hooks(setup, &hooks))) {
    plan.hooks = has_thread ? &hooks : NULL;
    work->holders += plan.pool ? 2 : 1;
    PyThreadState* state = unhang_py_drop_gil();
    status = start(self, work, &plan);
    PyEval_RestoreThread(state);
    if (status == UNHANG_OK) {
      self->work = work;
      return (PyObject*)self;
    }
    unhang_py_raise(status);
    work->holders = 1;
    if (has_thread) hooks.release_context(hooks.context);
  }
  if (work) work_release(work);
  Py_DECREF((PyObject*)self);
  return NULL;
}

static int stream_traverse(Stream* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE((PyObject*)self));
  Py_VISIT(self->ending);
  const bool owns_work = self->work && !self->is_dropped && self->forks == unhang_py_forks;
  return owns_work ? work_traverse(self->work, visit, arg) : 0;
}

static int stream_clear(Stream* self) {
  Py_CLEAR(self->ending);
  return 0;
}

static void stream_dealloc(Stream* self) {
  PyObject_GC_UnTrack(self);
  if (self->watcher) PyCapsule_SetContext(PyTuple_GetItem(self->watcher, 0), NULL);
  Py_CLEAR(self->watcher);
  PyObject_ClearWeakRefs((PyObject*)self);
  drop(self);
  stream_clear(self);
  unhang_py_free_object((PyObject*)self);
}

static PyMethodDef methods[] = {
    {"_start", UNHANG_PY_METHOD(stream_start), METH_CLASS | METH_VARARGS | METH_KEYWORDS, NULL},
    {"_stop", UNHANG_PY_METHOD(stream_stop), METH_O, NULL},
    {"_stop_briefly", UNHANG_PY_METHOD(stream_stop_briefly), METH_NOARGS, NULL},
    {"_stats", UNHANG_PY_METHOD(stream_stats), METH_NOARGS, NULL},
    {"get", UNHANG_PY_METHOD(stream_get), METH_VARARGS | METH_KEYWORDS,
     "get($self, /, timeout=None)\n--\n\n"
     "As next(), but raises TimeoutError after `timeout` seconds. The stream goes on."},
    {"cancel", UNHANG_PY_METHOD(stream_cancel), METH_NOARGS,
     "cancel($self, /)\n--\n\n"
     "Tells the workers to stop, and does not wait. The consumer gets Cancelled."},
    {0},
};

static PyMemberDef members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Stream, weak_references), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_iter, PyObject_SelfIter},   {Py_tp_iternext, stream_next},
    {Py_tp_methods, methods},          {Py_tp_members, members},
    {Py_tp_traverse, stream_traverse}, {Py_tp_clear, stream_clear},
    {Py_tp_dealloc, stream_dealloc},   {0},
};

static PyType_Spec spec = {
    .name = "unhang._native.Stream",
    .basicsize = sizeof(Stream),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .slots = slots,
};

int unhang_py_add_stream(PyObject* module) { return unhang_py_add_type(module, &spec) ? 0 : -1; }
