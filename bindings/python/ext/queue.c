// _native.Queue: both ends of the library's queue, with the calls of queue.Queue that must be fast.
// Each tries first without dropping the GIL. The rest is in _flow/queue.py.

#include "flow.h"

#include <structmember.h>

typedef struct {
  PyObject ob_base;
  unhang_producer* producer;
  unhang_consumer* consumer;
  ItemList items;
  Py_ssize_t unfinished_tasks;
  PyObject* joiners;  // a list of locks to release when no task is unfinished, or NULL
  PyObject* failure;  // keeps alive the exception that the library carries
  unsigned long forks;
} Queue;

typedef struct {
  Queue* queue;
  void* item;
} Transfer;

// queue.Full and queue.Empty, held from the first queue on: nothing can be imported at shutdown.
static _Atomic(PyObject*) full_error, empty_error;

static unhang_status try_put(void* argument, int64_t timeout_ms) {
  Transfer* transfer = argument;
  return unhang_producer_put(transfer->queue->producer, transfer->item, timeout_ms);
}

static unhang_status try_get(void* argument, int64_t timeout_ms) {
  Transfer* transfer = argument;
  return unhang_consumer_get(transfer->queue->consumer, &transfer->item, timeout_ms);
}

static inline void begin_task(Queue* self) {
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  self->unfinished_tasks++;
}

static void finish_task(Queue* self) {
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  if (--self->unfinished_tasks > 0 || !self->joiners) return;
  PyObject *joiners = self->joiners, *type, *pending, *traceback;
  self->joiners = NULL;
  PyErr_Fetch(&type, &pending, &traceback);
  for (Py_ssize_t i = 0; i < PyList_Size(joiners); i++) {
    Py_XDECREF(PyObject_CallMethod(PyList_GetItem(joiners, i), "release", NULL));
    PyErr_Clear();
  }
  Py_DECREF(joiners);
  PyErr_Restore(type, pending, traceback);
}

static PyObject* refuse(unhang_status status, PyObject* timeout_error) {
  if (status == UNHANG_CLOSED) return unhang_py_raise_named("Closed", "the queue is closed");
  if (status != UNHANG_TIMEOUT) return unhang_py_raise(status);
  PyErr_SetNone(timeout_error);
  return NULL;
}

static inline PyObject* put(Queue* self, PyObject* object, int64_t timeout_ms) {
  Transfer transfer = {self, items_wrap(&self->items, Py_NewRef(object))};
  if (!transfer.item) return NULL;
  // Counted first: a consumer may be done with the item before this thread has the GIL again.
  begin_task(self);
  unhang_status status = try_put(&transfer, 0);
  if (status == UNHANG_TIMEOUT && timeout_ms > 0) {
    status = unhang_py_wait(try_put, &transfer, timeout_ms);
  }
  if (status == UNHANG_OK) Py_RETURN_NONE;
  Py_DECREF(item_unwrap(transfer.item));
  refuse(status, full_error);
  finish_task(self);
  return NULL;
}

static inline unhang_status take(Transfer* transfer, int64_t timeout_ms) {
  unhang_status status = try_get(transfer, 0);
  return status == UNHANG_TIMEOUT && timeout_ms > 0 ? unhang_py_wait(try_get, transfer, timeout_ms)
                                                    : status;
}

static inline PyObject* get(Queue* self, int64_t timeout_ms) {
  Transfer transfer = {self, NULL};
  unhang_status status = take(&transfer, timeout_ms);
  return status == UNHANG_OK ? item_unwrap(transfer.item) : refuse(status, empty_error);
}

// Sorts the arguments of put(item, block, timeout), or of get(block, timeout) when `item` is NULL.
static bool parse(PyObject* const* args, Py_ssize_t count, PyObject* keywords, PyObject** item,
                  int64_t* timeout_ms) {
  static const char* const names[] = {"item", "block", "timeout"};
  const char* method = item ? "put" : "get";
  const Py_ssize_t first = item ? 0 : 1;
  PyObject* given[3] = {0};
  if (first + count > 3) {
    PyErr_Format(PyExc_TypeError, "%s() takes at most %zd arguments", method, 3 - first);
    return false;
  }
  for (Py_ssize_t i = 0; i < count; i++) given[first + i] = args[i];
  for (Py_ssize_t i = 0; keywords && i < PyTuple_Size(keywords); i++) {
    PyObject* keyword = PyTuple_GetItem(keywords, i);
    Py_ssize_t at = 2;
    while (at >= first && PyUnicode_CompareWithASCIIString(keyword, names[at]) != 0) at--;
    if (at < first || given[at]) {
      PyErr_Format(PyExc_TypeError, "%s() got an unknown or repeated argument %R", method, keyword);
      return false;
    }
    given[at] = args[count + i];
  }
  if (item && !(*item = given[0])) {
    PyErr_SetString(PyExc_TypeError, "put() needs an item");
    return false;
  }
  const int blocks = given[1] ? PyObject_IsTrue(given[1]) : 1;
  *timeout_ms = blocks ? UNHANG_FOREVER : 0;
  return blocks == 0 || (blocks > 0 && (!given[2] || unhang_py_timeout(given[2], timeout_ms)));
}

static PyObject* queue_put(Queue* self, PyObject* const* args, Py_ssize_t count,
                           PyObject* keywords) {
  if (count == 1 && !keywords) return put(self, args[0], UNHANG_FOREVER);
  PyObject* item;
  int64_t timeout_ms;
  return parse(args, count, keywords, &item, &timeout_ms) ? put(self, item, timeout_ms) : NULL;
}

static PyObject* queue_get(Queue* self, PyObject* const* args, Py_ssize_t count,
                           PyObject* keywords) {
  if (count == 0 && !keywords) return get(self, UNHANG_FOREVER);
  int64_t timeout_ms;
  return parse(args, count, keywords, NULL, &timeout_ms) ? get(self, timeout_ms) : NULL;
}

static PyObject* queue_put_nowait(Queue* self, PyObject* args, PyObject* keywords) {
  static char* names[] = {"item", NULL};
  if (!keywords && PyTuple_Size(args) == 1) return put(self, PyTuple_GetItem(args, 0), 0);
  PyObject* item;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "O:put_nowait", names, &item)) return NULL;
  return put(self, item, 0);
}

static PyObject* queue_get_nowait(Queue* self, PyObject* unused) { return get(self, 0); }

// The next item, or `end` when the queue is closed and empty.
static PyObject* queue_next_or(Queue* self, PyObject* end) {
  Transfer transfer = {self, NULL};
  unhang_status status = take(&transfer, UNHANG_FOREVER);
  if (status == UNHANG_OK) return item_unwrap(transfer.item);
  return status == UNHANG_CLOSED ? Py_NewRef(end) : unhang_py_raise(status);
}

static PyObject* queue_qsize(Queue* self, PyObject* unused) {
  if (self->forks != unhang_py_forks) return get(self, 0);  // which says what is wrong
  return PyLong_FromSize_t(unhang_consumer_length(self->consumer));
}

static PyObject* queue_task_done(Queue* self, PyObject* unused) {
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  if (self->unfinished_tasks <= 0) {
    PyErr_SetString(PyExc_ValueError, "task_done() called too many times: once for each get()");
    return NULL;
  }
  finish_task(self);
  Py_RETURN_NONE;
}

// Returns False if there is nothing to wait for.
static PyObject* queue_release_when_done(Queue* self, PyObject* lock) {
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  // Made first, as an allocation may run a finaliser that uses this queue.
  PyObject* fresh = PyList_New(0);
  if (!fresh) return NULL;
  const bool waits = self->unfinished_tasks > 0;
  if (waits && !self->joiners) self->joiners = Py_NewRef(fresh);
  Py_DECREF(fresh);
  return waits && PyList_Append(self->joiners, lock) < 0 ? NULL : PyBool_FromLong(waits);
}

static PyObject* queue_close(Queue* self, PyObject* unused) {
  if (self->forks != unhang_py_forks) Py_RETURN_NONE;
  return unhang_py_none_or_raise(unhang_producer_close(self->producer));
}

static PyObject* queue_cancel(Queue* self, PyObject* unused) {
  if (self->forks != unhang_py_forks) Py_RETURN_NONE;
  return unhang_py_none_or_raise(unhang_consumer_cancel(self->consumer));
}

static PyObject* queue_fail(Queue* self, PyObject* error) {
  if (!PyExceptionInstance_Check(error)) {
    return PyErr_Format(PyExc_TypeError, "fail() takes an exception object, not %R", error);
  }
  // This runs the error's __str__, and so other threads. Nothing after it does.
  unhang_py_fail_borrowed(error);
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  if (!self->failure) {
    unhang_status status = unhang_producer_fail_with_last_error(self->producer);
    if (status != UNHANG_OK) return unhang_py_raise(status);
    self->failure = Py_NewRef(error);
  }
  unhang_clear_error();
  Py_RETURN_NONE;
}

static PyObject* queue_stats(Queue* self, PyObject* unused) {
  unhang_stats stats = {.size = sizeof stats};
  unhang_status status = unhang_consumer_stats(self->consumer, &stats);
  return status == UNHANG_OK ? unhang_py_stats(&stats) : unhang_py_raise(status);
}

// 0 or less is no bound.
static size_t bound(Py_ssize_t capacity) { return capacity > 0 ? (size_t)capacity : SIZE_MAX; }

static PyObject* queue_resize(Queue* self, PyObject* args) {
  Py_ssize_t capacity;
  if (!PyArg_ParseTuple(args, "n", &capacity)) return NULL;
  return unhang_py_none_or_raise(unhang_producer_set_capacity(self->producer, bound(capacity)));
}

static PyObject* queue_open(Queue* self, PyObject* args) {
  Py_ssize_t capacity;
  const char* name;
  int cancel_on_failure;
  if (!PyArg_ParseTuple(args, "nyp", &capacity, &name, &cancel_on_failure)) return NULL;
  const bool has_gil = unhang_py_has_gil();
  UNHANG_PY_LOCK_UNLESS_FORKED(self);
  if (self->producer) return unhang_py_raise_named("Error", "this queue is initialised already");
  const uint64_t sharing = has_gil ? UNHANG_QUEUE_SHARES_A_LOCK : 0;
  const unhang_queue_options options = {
      .size = sizeof options,
      .capacity = bound(capacity),
      .release = item_release,
      .name = name,
      .flags =
          UNHANG_QUEUE_RESIZABLE | sharing | (cancel_on_failure ? UNHANG_CANCEL_ON_FAILURE : 0)};
  return unhang_py_none_or_raise(unhang_queue_new(&options, &self->producer, &self->consumer));
}

static bool hold_standard_errors(void) {
  if (empty_error) return true;
  PyObject* standard = PyImport_ImportModule("queue");
  PyObject* full = standard ? PyObject_GetAttrString(standard, "Full") : NULL;
  PyObject* empty = full ? PyObject_GetAttrString(standard, "Empty") : NULL;
  Py_XDECREF(standard);
  if (!empty) return false;
  full_error = full;
  empty_error = empty;
  return true;
}

static PyObject* queue_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  Queue* self = hold_standard_errors() ? (Queue*)PyType_GenericAlloc(type, 0) : NULL;
  if (!self) return NULL;
  items_init(&self->items);
  self->forks = unhang_py_forks;
  return (PyObject*)self;
}

static int queue_traverse(Queue* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE((PyObject*)self));
  Py_VISIT(self->failure);
  return self->forks == unhang_py_forks ? items_traverse(&self->items, visit, arg) : 0;
}

static int queue_clear(Queue* self) {
  unhang_producer* producer = self->producer;
  unhang_consumer* consumer = self->consumer;
  self->producer = NULL;
  self->consumer = NULL;
  // One visit round them all makes the release of each item cheap.
  unhang_py_visit visit;
  const bool visits = consumer && unhang_consumer_length(consumer) > 1 && unhang_py_enter(&visit);
  unhang_consumer_free(consumer);
  if (visits) unhang_py_leave(&visit);
  unhang_producer_free(producer);
  // A forked child must not finalise the parent's items.
  if (self->forks == unhang_py_forks) items_clear(&self->items);
  Py_CLEAR(self->failure);
  Py_CLEAR(self->joiners);
  return 0;
}

static void queue_dealloc(Queue* self) {
  PyObject_GC_UnTrack(self);
  queue_clear(self);
  unhang_py_free_object((PyObject*)self);
}

static PyMethodDef methods[] = {
    {"put", UNHANG_PY_METHOD(queue_put), METH_FASTCALL | METH_KEYWORDS,
     "put($self, /, item, block=True, timeout=None)\n--\n\n"
     "Adds an item. Raises queue.Full if there is no room in time, and Closed after close()."},
    {"get", UNHANG_PY_METHOD(queue_get), METH_FASTCALL | METH_KEYWORDS,
     "get($self, /, block=True, timeout=None)\n--\n\n"
     "Takes the oldest item. Raises queue.Empty if there is none in time, and Closed if there\n"
     "will be none."},
    {"put_nowait", UNHANG_PY_METHOD(queue_put_nowait), METH_VARARGS | METH_KEYWORDS,
     "put_nowait($self, /, item)\n--\n\nAs put(item, block=False)."},
    {"get_nowait", UNHANG_PY_METHOD(queue_get_nowait), METH_NOARGS,
     "get_nowait($self, /)\n--\n\nAs get(block=False)."},
    {"qsize", UNHANG_PY_METHOD(queue_qsize), METH_NOARGS,
     "qsize($self, /)\n--\n\nHow many items are queued."},
    {"task_done", UNHANG_PY_METHOD(queue_task_done), METH_NOARGS,
     "task_done($self, /)\n--\n\nSays that one item which was taken has been dealt with."},
    {"close", UNHANG_PY_METHOD(queue_close), METH_NOARGS,
     "close($self, /)\n--\n\nEnds the stream. Consumers still get what is queued."},
    {"cancel", UNHANG_PY_METHOD(queue_cancel), METH_NOARGS,
     "cancel($self, /)\n--\n\nEvery waiter, and every later put and get, raises Cancelled."},
    {"_fail", UNHANG_PY_METHOD(queue_fail), METH_O, NULL},
    {"_open", UNHANG_PY_METHOD(queue_open), METH_VARARGS, NULL},
    {"_resize", UNHANG_PY_METHOD(queue_resize), METH_VARARGS, NULL},
    {"_next_or", UNHANG_PY_METHOD(queue_next_or), METH_O, NULL},
    {"_release_when_done", UNHANG_PY_METHOD(queue_release_when_done), METH_O, NULL},
    {"_stats", UNHANG_PY_METHOD(queue_stats), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"unfinished_tasks", T_PYSSIZET, offsetof(Queue, unfinished_tasks), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, queue_new},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_tp_traverse, queue_traverse},
    {Py_tp_clear, queue_clear},
    {Py_tp_dealloc, queue_dealloc},
    {0},
};

static PyType_Spec spec = {
    .name = "unhang._native.Queue",
    .basicsize = sizeof(Queue),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .slots = slots,
};

int unhang_py_add_queue(PyObject* module) { return unhang_py_add_type(module, &spec) ? 0 : -1; }
