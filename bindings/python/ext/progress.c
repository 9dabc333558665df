// The base of unhang.progress: `update` and iteration at the cost of a C call, and thin methods for
// the rest. It calls back three methods of its subclass: _deliver, _update_slowly and close.

#include "native.h"

#include <stdatomic.h>
#include <time.h>

typedef struct {
  PyObject ob_base;
  // Freed only with the object, so a call without the GIL may use it. One that is not shown can be
  // replaced, once, and is then `retired`.
  _Atomic(unhang_progress*) handle;
  unhang_progress* retired;
  _Atomic int64_t moved_at_ns;  // 0 in a bar that keeps no time
} Bar;

typedef struct {
  PyObject ob_base;
  Bar* bar;
  PyObject* source;
  // An item counts once the loop's body is done with it, which is when the next is asked for.
  bool has_item_out;
} Counting;

static PyTypeObject* counting_type;

static int call_method(Bar* bar, const char* name) {
  PyObject* result = PyObject_CallMethod((PyObject*)bar, name, NULL);
  Py_XDECREF(result);
  return result ? 0 : -1;
}

// Good to a few milliseconds, and several times cheaper than the exact clock.
static int64_t rough_now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static inline int add(Bar* bar, uint64_t count) {
  if (atomic_load_explicit(&bar->moved_at_ns, memory_order_relaxed)) {
    atomic_store_explicit(&bar->moved_at_ns, rough_now_ns(), memory_order_relaxed);
  }
  return unhang_progress_add(bar->handle, count) ? call_method(bar, "_deliver") : 0;
}

static int to_count(PyObject* number, void* count) {
  *(uint64_t*)count = PyLong_AsUnsignedLongLong(number);
  return !PyErr_Occurred();
}

// ---- Iteration ----

// Keeps any pending exception, as that is the one that matters.
static void close_quietly(Bar* bar) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (call_method(bar, "close") < 0) PyErr_WriteUnraisable((PyObject*)bar);
  PyErr_Restore(type, value, traceback);
}

static PyObject* counting_next(Counting* self) {
  UNHANG_PY_LOCK(self);
  if (self->has_item_out) {
    self->has_item_out = false;
    if (add(self->bar, 1) < 0) return NULL;
  }
  PyObject* item = PyIter_Next(self->source);
  if (item) {
    self->has_item_out = true;
  } else if (PyErr_Occurred()) {
    close_quietly(self->bar);
  } else {
    call_method(self->bar, "close");
  }
  return item;
}

static int counting_traverse(Counting* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE((PyObject*)self));
  Py_VISIT(self->bar);
  Py_VISIT(self->source);
  return 0;
}

static void counting_dealloc(Counting* self) {
  PyObject_GC_UnTrack(self);
  if (self->has_item_out) close_quietly(self->bar);
  Py_DECREF(self->source);
  Py_DECREF(self->bar);
  unhang_py_free_object((PyObject*)self);
}

static PyType_Spec counting_spec = {
    .name = "unhang._native.Counting",
    .basicsize = sizeof(Counting),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_iter, PyObject_SelfIter},
                             {Py_tp_iternext, counting_next},
                             {Py_tp_traverse, counting_traverse},
                             {Py_tp_dealloc, counting_dealloc},
                             {0}},
};

static PyObject* bar_iterate(Bar* self, PyObject* iterable) {
  PyObject* source = PyObject_GetIter(iterable);
  Counting* counting = source ? (Counting*)PyType_GenericAlloc(counting_type, 0) : NULL;
  if (counting) {
    counting->bar = (Bar*)Py_NewRef((PyObject*)self);
    counting->source = Py_NewRef(source);
  }
  Py_XDECREF(source);
  return (PyObject*)counting;
}

// ---- The bar ----

static PyObject* bar_update(Bar* self, PyObject* const* arguments, Py_ssize_t given,
                            PyObject* keywords) {
  long long count = 1;
  if (keywords && PyTuple_Size(keywords) > 0) {
    bool is_n = PyTuple_Size(keywords) == 1 &&
                PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, 0), "n") == 0;
    given += is_n ? 1 : 2;
  }
  if (given > 1) return PyErr_Format(PyExc_TypeError, "update() takes one argument, n");
  if (given == 1) {
    int overflow;
    PyObject* n = arguments[0];
    count = PyLong_CheckExact(n) ? PyLong_AsLongLongAndOverflow(n, &overflow) : -1;
    if (count < 0) return PyObject_CallMethod((PyObject*)self, "_update_slowly", "(O)", n);
  }
  if (add(self, (uint64_t)count) < 0) return NULL;
  Py_RETURN_NONE;
}

static PyObject* bar_open(Bar* self, PyObject* arguments, PyObject* keywords) {
  static char* names[] = {"label",        "unit",     "total",      "initial",    "rank",
                          "show",         "style",    "flags",      "descriptor", "width",
                          "capture",      "position", "multiplier", "delay",      "interval",
                          "log_interval", NULL};
  unhang_progress_options options = {.size = sizeof options};
  unhang_rank_info rank = {.size = sizeof rank};
  PyObject *label, *unit;
  if (!PyArg_ParseTupleAndKeywords(
          arguments, keywords, "UUO&O&(iii)iiO&iIO&Ld|O&O&O&", names, &label, &unit, to_count,
          &options.total, to_count, &options.initial, &rank.rank, &rank.world_size,
          &rank.local_rank, &options.show, &options.style, to_count, &options.flags,
          &options.descriptor, &options.width, to_count, &options.capture, &options.position,
          &options.multiplier, unhang_py_timeout, &options.delay_ms, unhang_py_timeout,
          &options.interval_ms, unhang_py_timeout, &options.log_interval_ms)) {
    return NULL;
  }
  if (rank.rank != UNHANG_UNKNOWN) options.rank = &rank;
  label = unhang_py_utf8(label);
  unit = label ? unhang_py_utf8(unit) : NULL;
  PyObject* result = NULL;
  UNHANG_PY_LOCK(self);
  if (unit && self->handle && (self->retired || unhang_progress_is_shown(self->handle))) {
    PyErr_SetString(PyExc_RuntimeError,
                    "this bar is already set up; use reset(), or make a new one");
  } else if (unit) {
    options.label = PyBytes_AsString(label);
    options.unit = PyBytes_AsString(unit);
    unhang_progress* opened;
    const unhang_status status = unhang_progress_new(&options, &opened);
    if (status == UNHANG_OK) {
      self->retired = self->handle;
      self->handle = opened;
      unhang_progress_close(self->retired);
    }
    result = unhang_py_none_or_raise(status);
  }
  Py_XDECREF(label);
  Py_XDECREF(unit);
  return result;
}

static PyObject* set_text(Bar* self, unhang_status (*set)(unhang_progress*, const char*),
                          PyObject* text) {
  PyObject* bytes = unhang_py_utf8(text);
  if (!bytes) return NULL;
  unhang_status status = set(self->handle, PyBytes_AsString(bytes));
  Py_DECREF(bytes);
  return unhang_py_none_or_raise(status);
}

static PyObject* set_number(Bar* self, unhang_status (*set)(unhang_progress*, uint64_t),
                            PyObject* number) {
  uint64_t count;
  return to_count(number, &count) ? unhang_py_none_or_raise(set(self->handle, count)) : NULL;
}

static PyObject* bar_set_label(Bar* self, PyObject* text) {
  return set_text(self, unhang_progress_set_label, text);
}

static PyObject* bar_set_note(Bar* self, PyObject* text) {
  return set_text(self, unhang_progress_set_note, text);
}

// An empty line waits until the bar is off the screen.
static PyObject* bar_set_line(Bar* self, PyObject* text) {
  const char* line = text == Py_None ? NULL : "";
  if (line && PyUnicode_GetLength(text) != 0) return set_text(self, unhang_progress_set_line, text);
  PyThreadState* thread = PyEval_SaveThread();
  unhang_status status = unhang_progress_set_line(self->handle, line);
  PyEval_RestoreThread(thread);
  return unhang_py_none_or_raise(status);
}

static PyObject* bar_set_count(Bar* self, PyObject* number) {
  return set_number(self, unhang_progress_set_count, number);
}

static PyObject* bar_set_total(Bar* self, PyObject* number) {
  return set_number(self, unhang_progress_set_total, number);
}

static PyObject* bar_count(Bar* self, PyObject* unused) {
  return PyLong_FromUnsignedLongLong(unhang_progress_count(self->handle));
}

static PyObject* bar_keep_time(Bar* self, PyObject* unused) {
  self->moved_at_ns = rough_now_ns();
  Py_RETURN_NONE;
}

// Since the last update, or the last call of _keep_time.
static PyObject* bar_idle_seconds(Bar* self, PyObject* unused) {
  const int64_t moved_at_ns = self->moved_at_ns;
  return PyFloat_FromDouble((double)(rough_now_ns() - moved_at_ns) / 1e9);
}

static PyObject* bar_is_shown(Bar* self, PyObject* unused) {
  return PyBool_FromLong(unhang_progress_is_shown(self->handle));
}

static PyObject* bar_reset(Bar* self, PyObject* unused) {
  return unhang_py_none_or_raise(unhang_progress_reset(self->handle));
}

static PyObject* bar_refresh(Bar* self, PyObject* unused) {
  return unhang_py_none_or_raise(unhang_progress_refresh(self->handle));
}

static PyObject* bar_hide(Bar* self, PyObject* unused) {
  PyThreadState* thread = PyEval_SaveThread();
  unhang_status status = unhang_progress_hide(self->handle);
  PyEval_RestoreThread(thread);
  return unhang_py_none_or_raise(status);
}

static PyObject* bar_close(Bar* self, PyObject* unused) {
  // Taking the GIL back can cost a whole switch interval, and a bar that only counts never waits.
  PyThreadState* thread = unhang_progress_is_shown(self->handle) ? PyEval_SaveThread() : NULL;
  unhang_progress_close(self->handle);
  if (thread) PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

static PyObject* bar_read(Bar* self, PyObject* unused) {
  for (size_t capacity = 512, length;; capacity = length + 1) {
    char* buffer = PyMem_Malloc(capacity);
    if (!buffer) return PyErr_NoMemory();
    unhang_status status = unhang_progress_read(self->handle, buffer, capacity, &length);
    bool is_over = status != UNHANG_OK || length < capacity;
    PyObject* text = NULL;
    if (is_over)
      text = status == UNHANG_OK ? PyUnicode_FromString(buffer) : unhang_py_raise(status);
    PyMem_Free(buffer);
    if (is_over) return text;
  }
}

static void bar_dealloc(Bar* self) {
  unhang_progress_free(self->handle);
  unhang_progress_free(self->retired);
  unhang_py_free_object((PyObject*)self);
}

static PyObject* bar_own_update(PyObject* type, PyObject* unused);

static PyMethodDef bar_methods[] = {
    {"update", UNHANG_PY_METHOD(bar_update), METH_FASTCALL | METH_KEYWORDS,
     "update($self, /, n=1)\n--\n\nCounts `n` more."},
    {"_own_update", bar_own_update, METH_NOARGS | METH_CLASS, NULL},
    {"_open", UNHANG_PY_METHOD(bar_open), METH_VARARGS | METH_KEYWORDS, NULL},
    {"_iterate", UNHANG_PY_METHOD(bar_iterate), METH_O, NULL},
    {"_set_label", UNHANG_PY_METHOD(bar_set_label), METH_O, NULL},
    {"_set_note", UNHANG_PY_METHOD(bar_set_note), METH_O, NULL},
    {"_set_line", UNHANG_PY_METHOD(bar_set_line), METH_O, NULL},
    {"_set_count", UNHANG_PY_METHOD(bar_set_count), METH_O, NULL},
    {"_set_total", UNHANG_PY_METHOD(bar_set_total), METH_O, NULL},
    {"_count", UNHANG_PY_METHOD(bar_count), METH_NOARGS, NULL},
    {"_keep_time", UNHANG_PY_METHOD(bar_keep_time), METH_NOARGS, NULL},
    {"_idle_seconds", UNHANG_PY_METHOD(bar_idle_seconds), METH_NOARGS, NULL},
    {"_is_shown", UNHANG_PY_METHOD(bar_is_shown), METH_NOARGS, NULL},
    {"_reset", UNHANG_PY_METHOD(bar_reset), METH_NOARGS, NULL},
    {"_refresh", UNHANG_PY_METHOD(bar_refresh), METH_NOARGS, NULL},
    {"_hide", UNHANG_PY_METHOD(bar_hide), METH_NOARGS, NULL},
    {"_close", UNHANG_PY_METHOD(bar_close), METH_NOARGS, NULL},
    {"_read", UNHANG_PY_METHOD(bar_read), METH_NOARGS, NULL},
    {0},
};

// The interpreter's fast call of a C method applies only to the exact type that owns the method, so
// a subclass can ask for a copy of `update` that is its own.
static PyObject* bar_own_update(PyObject* type, PyObject* unused) {
  PyObject* update = PyDescr_NewMethod((PyTypeObject*)type, &bar_methods[0]);
  int failed = !update || PyObject_SetAttrString(type, "update", update) < 0;
  Py_XDECREF(update);
  return failed ? NULL : Py_NewRef(Py_None);
}

static PyType_Spec bar_spec = {
    .name = "unhang._native.Bar",
    .basicsize = sizeof(Bar),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = (PyType_Slot[]){{Py_tp_new, PyType_GenericNew},
                             {Py_tp_methods, bar_methods},
                             {Py_tp_dealloc, bar_dealloc},
                             {0}},
};

static PyObject* pause_bars(PyObject* module, PyObject* unused) {
  PyThreadState* thread = PyEval_SaveThread();
  unhang_status status = unhang_progress_pause();
  PyEval_RestoreThread(thread);
  return unhang_py_none_or_raise(status);
}

static PyObject* resume_bars(PyObject* module, PyObject* unused) {
  return unhang_py_none_or_raise(unhang_progress_resume());
}

static PyMethodDef functions[] = {
    {"pause_bars", pause_bars, METH_NOARGS, NULL},
    {"resume_bars", resume_bars, METH_NOARGS, NULL},
    {0},
};

#define CONSTANT(name) {#name, UNHANG_##name}
static const struct {
  const char* name;
  long value;
} constants[] = {
    CONSTANT(SHOW_RANK_ZERO),  CONSTANT(SHOW_EACH_NODE),     CONSTANT(SHOW_ALL),
    CONSTANT(SHOW_NEVER),      CONSTANT(STYLE_TERMINAL),     CONSTANT(STYLE_NOTEBOOK),
    CONSTANT(PROGRESS_ASCII),  CONSTANT(PROGRESS_TRANSIENT), CONSTANT(PROGRESS_DECIMAL),
    CONSTANT(PROGRESS_BINARY), {"TOP_ROW", UNHANG_ZERO},
};

int unhang_py_add_progress(PyObject* module) {
  for (size_t i = 0; i < sizeof constants / sizeof *constants; i++) {
    if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0) return -1;
  }
  counting_type = unhang_py_add_type(module, &counting_spec);
  if (!counting_type || !unhang_py_add_type(module, &bar_spec)) return -1;
  return PyModule_AddFunctions(module, functions);
}
