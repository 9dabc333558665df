// The guard's C API, call for call. _guard/guard.py checks the arguments and gives it its Python
// shape. Whatever may wait gives up the GIL, since the guard's threads may need it meanwhile.

#include "guard.h"

#include <signal.h>
#include <unistd.h>

typedef struct {
  PyObject_HEAD unhang_guard* guard;
  int calls;  // in progress without the GIL; the last one frees a closed guard
  pid_t pid;
  bool claimed;  // by the one call that ends it
  bool closed;
} GuardHandle;

static PyTypeObject* handle_type;
static const char SECTION[] = "unhang.section";

#define WITHOUT_GIL(statement)                  \
  do {                                          \
    PyThreadState* state = PyEval_SaveThread(); \
    statement;                                  \
    PyEval_RestoreThread(state);                \
  } while (0)

static PyObject* step_outcome(unhang_status status) {
  if (status == UNHANG_OK) Py_RETURN_TRUE;
  if (status == UNHANG_STOP) Py_RETURN_FALSE;
  return unhang_py_none_or_raise(status);
}

// ---- Arguments ----

// From None, or (rank, world size, local rank). The size stays 0 for None.
static int to_rank(PyObject* value, void* out) {
  unhang_rank_info* rank = out;
  if (value == Py_None) return 1;
  rank->size = sizeof *rank;
  return PyArg_Parse(value, "(iii)", &rank->rank, &rank->world_size, &rank->local_rank);
}

int unhang_py_text(PyObject* value, void* out) {
  return value == Py_None || PyArg_Parse(value, "y", out);
}

// ---- The handle ----

static bool begin_call(GuardHandle* self) {
  UNHANG_PY_LOCK(self);
  if (self->closed) {
    unhang_py_raise_named("Closed", "this guard has ended; make a new one");
    return false;
  }
  self->calls++;
  return true;
}

// Call it once the status has become a result, as freeing may overwrite the last error.
static PyObject* end_call(GuardHandle* self, PyObject* result) {
  UNHANG_PY_LOCK(self);
  if (--self->calls == 0 && self->closed) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    WITHOUT_GIL(unhang_guard_free(self->guard));
    PyErr_Restore(type, error, traceback);
  }
  return result;
}

bool unhang_py_claim_handle(PyObject* handle) {
  GuardHandle* self = (GuardHandle*)handle;
  if (Py_TYPE(handle) != handle_type || self->pid != getpid()) return false;
  UNHANG_PY_LOCK(self);
  if (self->claimed) return false;
  self->claimed = true;
  return begin_call(self);
}

void unhang_py_close_handle(PyObject* handle) {
  UNHANG_PY_LOCK(handle);
  ((GuardHandle*)handle)->closed = true;
  end_call((GuardHandle*)handle, NULL);
}

bool unhang_py_fail_handle(PyObject* handle, const unhang_failure* failure) {
  unhang_status status;
  WITHOUT_GIL(status = unhang_guard_fail_with(((GuardHandle*)handle)->guard, failure));
  // The core has printed whatever a hook raised, and nothing may hide the first error.
  unhang_clear_error();
  return status == UNHANG_OK || status == UNHANG_FAILED;
}

static PyObject* handle_leave(PyObject* self, PyObject* unused) {
  if (unhang_py_claim_handle(self)) unhang_py_close_handle(self);
  Py_RETURN_NONE;
}

static PyObject* handle_is_closed(GuardHandle* self, PyObject* unused) {
  UNHANG_PY_LOCK(self);
  return PyBool_FromLong(self->closed);
}

// Keeps the GIL: to give it up would cost a switch interval whenever another thread is busy.
static PyObject* handle_step(GuardHandle* self, PyObject* unused) {
  if (!begin_call(self)) return NULL;
  return end_call(self, step_outcome(unhang_guard_step(self->guard)));
}

static PyObject* handle_finish(GuardHandle* self, PyObject* unused) {
  if (!unhang_py_claim_handle((PyObject*)self)) Py_RETURN_NONE;
  unhang_status status;
  WITHOUT_GIL(status = unhang_guard_finish(self->guard));
  PyObject* result = unhang_py_none_or_raise(status);
  unhang_py_close_handle((PyObject*)self);
  return result;
}

static PyObject* handle_connect(GuardHandle* self, PyObject* args) {
  unhang_rank_info rank = {0};
  PyObject* source;
  if (!PyArg_ParseTuple(args, "O&O", to_rank, &rank, &source) || !begin_call(self)) return NULL;
  unhang_rendezvous rendezvous = unhang_py_rendezvous(source);
  unhang_status status;
  WITHOUT_GIL(status = unhang_guard_connect(self->guard, &rank, &rendezvous));
  if (status != UNHANG_OK) Py_DECREF(source);
  return end_call(self, unhang_py_none_or_raise(status));
}

static unhang_status try_lifeline(void* guard, int64_t timeout_ms) {
  return unhang_guard_lifeline(guard, timeout_ms);
}

static PyObject* handle_lifeline(GuardHandle* self, PyObject* seconds) {
  int64_t timeout_ms;
  if (!unhang_py_timeout(seconds, &timeout_ms) || !begin_call(self)) return NULL;
  unhang_status status = unhang_py_wait(try_lifeline, self->guard, timeout_ms);
  return end_call(self, unhang_py_none_or_raise(status));
}

static PyObject* handle_adopt(GuardHandle* self, PyObject* args) {
  long long pid;
  if (!PyArg_ParseTuple(args, "L", &pid) || !begin_call(self)) return NULL;
  return end_call(self, unhang_py_none_or_raise(unhang_guard_adopt(self->guard, pid)));
}

static PyMethodDef handle_methods[] = {
    {"leave", handle_leave, METH_NOARGS, NULL},
    {"is_closed", UNHANG_PY_METHOD(handle_is_closed), METH_NOARGS, NULL},
    {"step", UNHANG_PY_METHOD(handle_step), METH_NOARGS, NULL},
    {"finish", UNHANG_PY_METHOD(handle_finish), METH_NOARGS, NULL},
    {"connect", UNHANG_PY_METHOD(handle_connect), METH_VARARGS, NULL},
    {"lifeline", UNHANG_PY_METHOD(handle_lifeline), METH_O, NULL},
    {"adopt", UNHANG_PY_METHOD(handle_adopt), METH_VARARGS, NULL},
    {0},
};

// A handle that is dropped while open keeps its guard: only the core sees the exit status, and so
// only the core can still tell success from failure.
static PyType_Slot handle_slots[] = {
    {Py_tp_dealloc, unhang_py_free_object},
    {Py_tp_methods, handle_methods},
    {0},
};

static PyType_Spec handle_spec = {
    .name = "unhang._native.GuardHandle",
    .basicsize = sizeof(GuardHandle),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = handle_slots,
};

static PyObject* guard_new(PyObject* module, PyObject* args) {
  unhang_guard_options options = {.size = sizeof options};
  unhang_rank_info rank = {0};
  PyObject *hooks, *source;
  const unsigned char* signal_bytes;
  Py_ssize_t signal_count;
  int connect_later, save_when_stuck;
  if (!PyArg_ParseTuple(
          args, "O(LLLLLLLLL)O&Oy#O&O&O&O&ippp", &hooks, &options.grace_ms, &options.deadline_ms,
          &options.protect_ms, &options.stall_report_ms, &options.stall_timeout_ms,
          &options.finish_report_ms, &options.finish_timeout_ms, &options.join_ms,
          &options.unreachable_ms, to_rank, &rank, &source, &signal_bytes, &signal_count,
          unhang_py_text, &options.rendezvous_directory, unhang_py_text, &options.network_interface,
          unhang_py_text, &options.ports, unhang_py_text, &options.report_path,
          &options.on_deadline, &options.interactive, &connect_later, &save_when_stuck)) {
    return NULL;
  }
  int32_t signals[NSIG];
  for (; options.stop_signal_count < (size_t)Py_MIN(signal_count, NSIG);
       options.stop_signal_count++) {
    signals[options.stop_signal_count] = signal_bytes[options.stop_signal_count];
  }
  if (signal_count > 0) options.stop_signals = signals;
  if (rank.size) options.rank = &rank;
  if (connect_later) options.flags |= UNHANG_GUARD_CONNECT_LATER;
  if (save_when_stuck) options.flags |= UNHANG_GUARD_SAVE_WHEN_STUCK;

  GuardHandle* self = (GuardHandle*)PyType_GenericAlloc(handle_type, 0);
  if (!self) return NULL;
  self->pid = getpid();
  unhang_hook listed[UNHANG_PY_MOST_HOOKS];
  if (unhang_py_set_guard_hooks(&options, hooks, listed) < 0) {
    Py_DECREF(self);
    return NULL;
  }
  unhang_rendezvous rendezvous = unhang_py_rendezvous(source);
  if (source != Py_None) options.rendezvous = &rendezvous;
  unhang_status status;
  WITHOUT_GIL(status = unhang_guard_new(&options, &self->guard));
  if (status != UNHANG_OK || !options.rendezvous) Py_DECREF(source);
  if (status == UNHANG_OK) return (PyObject*)self;
  unhang_py_raise(status);
  Py_DECREF(hooks);
  Py_DECREF(self);
  return NULL;
}

// ---- The process's active guard, whichever language made it ----

static PyObject* step(PyObject* module, PyObject* unused) { return step_outcome(unhang_step()); }

static void free_section(PyObject* capsule) {
  unhang_section* section = PyCapsule_GetPointer(capsule, SECTION);
  WITHOUT_GIL(unhang_section_free(section));
}

// Takes what `protect` gave. To drop it is not enough where the GIL is off: if another thread made
// it, it lives until that one next runs Python.
static PyObject* end_section(PyObject* module, PyObject* capsule) {
  if (capsule == Py_None) Py_RETURN_NONE;
  UNHANG_PY_LOCK(capsule);
  if (PyCapsule_IsValid(capsule, SECTION) && PyCapsule_GetDestructor(capsule)) {
    PyCapsule_SetDestructor(capsule, NULL);
    free_section(capsule);
  }
  Py_RETURN_NONE;
}

// The section lasts until it is ended, or its result is freed.
static PyObject* protect(PyObject* module, PyObject* args) {
  long long limit_ms;
  unsigned long long flags;
  if (!PyArg_ParseTuple(args, "LK", &limit_ms, &flags)) return NULL;
  unhang_section* section = NULL;
  unhang_status status;
  WITHOUT_GIL(status = unhang_protect(limit_ms, flags, &section));
  if (status != UNHANG_OK || !section) return unhang_py_none_or_raise(status);
  PyObject* capsule = PyCapsule_New(section, SECTION, free_section);
  if (!capsule) unhang_section_free(section);
  return capsule;
}

static PyObject* set_label(PyObject* module, PyObject* args) {
  const char* label;
  if (!PyArg_ParseTuple(args, "y", &label)) return NULL;
  return unhang_py_none_or_raise(unhang_set_label(label));
}

static PyObject* disarm(PyObject* module, PyObject* unused) {
  unhang_status status;
  WITHOUT_GIL(status = unhang_guard_disarm(NULL));
  return unhang_py_none_or_raise(status);
}

static PyObject* failed_status(PyObject* module, PyObject* unused) {
  unhang_cause found = {.size = sizeof found};
  if (unhang_guard_cause(NULL, &found) != UNHANG_OK) Py_RETURN_NONE;
  return PyLong_FromLong(found.exit_status);
}

static PyObject* rank_finished(PyObject* module, PyObject* args) {
  int rank;
  if (!PyArg_ParseTuple(args, "i", &rank)) return NULL;
  return PyBool_FromLong(unhang_guard_rank_finished(NULL, rank));
}

static PyObject* disabled(PyObject* module, PyObject* unused) {
  return PyBool_FromLong(unhang_guard_disabled());
}

static PyObject* guard_process(PyObject* module, PyObject* unused) {
  PyThreadState* thread = PyEval_SaveThread();
  const unhang_status status = unhang_guard_process(0);
  PyEval_RestoreThread(thread);
  return status == UNHANG_OK ? Py_NewRef(Py_None) : unhang_py_raise(status);
}

static PyObject* leave_group(PyObject* module, PyObject* args) {
  const char* name;
  if (!PyArg_ParseTuple(args, "z", &name)) return NULL;
  unhang_status status;
  WITHOUT_GIL(status = unhang_leave_group(name));
  return unhang_py_none_or_raise(status);
}

static PyObject* thread_died(PyObject* module, PyObject* args) {
  const char *name, *error, *place;
  if (!PyArg_ParseTuple(args, "yyy", &name, &error, &place)) return NULL;
  return unhang_py_none_or_raise(unhang_thread_died(name, error, *place ? place : NULL));
}

static PyObject* watch_signals(PyObject* module, PyObject* unused) {
  WITHOUT_GIL(unhang_watch_signals());
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"guard_new", guard_new, METH_VARARGS, NULL},
    {"guard_step", step, METH_NOARGS, NULL},
    {"guard_protect", protect, METH_VARARGS, NULL},
    {"guard_end_section", end_section, METH_O, NULL},
    {"guard_set_label", set_label, METH_VARARGS, NULL},
    {"guard_disarm", disarm, METH_NOARGS, NULL},
    {"guard_leave_group", leave_group, METH_VARARGS, NULL},
    {"guard_thread_died", thread_died, METH_VARARGS, NULL},
    {"guard_watch_signals", watch_signals, METH_NOARGS, NULL},
    {"guard_failed_status", failed_status, METH_NOARGS, NULL},
    {"guard_rank_finished", rank_finished, METH_VARARGS, NULL},
    {"guard_disabled", disabled, METH_NOARGS, NULL},
    {"guard_process", guard_process, METH_NOARGS, NULL},
    {0},
};

int unhang_py_add_guard(PyObject* module) {
  handle_type = unhang_py_add_type(module, &handle_spec);
  if (!handle_type || PyModule_AddIntMacro(module, UNHANG_ZERO) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_ON_DEADLINE_EXIT) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_ON_DEADLINE_REPORT) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_HOOK_CLEAN) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_HOOK_ABORT) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_HOOK_ON_FAILURE) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_HOOK_DUMP) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_PROTECT_COLLECTIVE) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_PROTECT_BACKGROUND) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_PROTECT_SURVIVES_ERRORS) < 0 ||
      unhang_py_add_guard_failure(module) < 0 || unhang_py_add_guard_stacks(module) < 0) {
    return -1;
  }
  return PyModule_AddFunctions(module, functions);
}
