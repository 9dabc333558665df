// The guard's C API, call for call. _guard/guard.py checks the arguments and gives it its Python
// shape. Whatever may wait gives up the GIL, since the guard's threads may need it meanwhile.

#include "guard.h"

#include <signal.h>

typedef struct {
  PyObject_HEAD unhang_guard* guard;
  int calls;  // in progress without the GIL; the last one frees a closed guard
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

// Raises PeerFailed, with this thread's last error as its text.
static PyObject* raise_cause(void) {
  const char* report = unhang_last_error();
  PyObject* text = PyUnicode_DecodeUTF8(report, (Py_ssize_t)strlen(report), "replace");
  unhang_clear_error();
  PyObject* face = text ? PyImport_ImportModule("unhang._guard.errors") : NULL;
  PyObject* error = face ? PyObject_CallMethod(face, "peer_failed", "O", text) : NULL;
  if (error) PyErr_SetObject((PyObject*)Py_TYPE(error), error);
  Py_XDECREF(error);
  Py_XDECREF(face);
  Py_XDECREF(text);
  return NULL;
}

static PyObject* outcome(unhang_status status) {
  if (status == UNHANG_FAILED && !unhang_last_error_detail("python")) return raise_cause();
  return unhang_py_none_or_raise(status);
}

static PyObject* step_outcome(unhang_status status) {
  if (status == UNHANG_OK) Py_RETURN_TRUE;
  if (status == UNHANG_STOP) Py_RETURN_FALSE;
  return outcome(status);
}

int unhang_py_raise_if_peer_failed(void) {
  if (unhang_guard_check() != UNHANG_FAILED) return 0;
  raise_cause();
  return -1;
}

// ---- Arguments ----

// From None, or (rank, world size, local rank). The size stays 0 for None.
static int to_rank(PyObject* value, void* out) {
  unhang_rank_info* rank = out;
  if (value == Py_None) return 1;
  rank->size = sizeof *rank;
  return PyArg_Parse(value, "(iii)", &rank->rank, &rank->world_size, &rank->local_rank);
}

// From None, or bytes that the caller keeps alive.
static int to_text(PyObject* value, void* out) {
  return value == Py_None || PyArg_Parse(value, "y", out);
}

// ---- The handle ----

static bool begin_call(GuardHandle* self) {
  if (self->closed) {
    unhang_py_raise_named("Closed", "this guard has ended; make a new one");
    return false;
  }
  self->calls++;
  return true;
}

// Call it once the status has become a result, as freeing may overwrite the last error.
static PyObject* end_call(GuardHandle* self, PyObject* result) {
  if (--self->calls == 0 && self->closed) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    WITHOUT_GIL(unhang_guard_free(self->guard));
    PyErr_Restore(type, error, traceback);
  }
  return result;
}

static PyObject* handle_close(GuardHandle* self, PyObject* unused) {
  if (self->closed) Py_RETURN_NONE;
  self->calls++;
  self->closed = true;
  return end_call(self, Py_NewRef(Py_None));
}

// Keeps the GIL: to give it up would cost a switch interval whenever another thread is busy.
static PyObject* handle_step(GuardHandle* self, PyObject* unused) {
  if (!begin_call(self)) return NULL;
  return end_call(self, step_outcome(unhang_guard_step(self->guard)));
}

static PyObject* handle_finish(GuardHandle* self, PyObject* unused) {
  if (!begin_call(self)) return NULL;
  unhang_status status;
  WITHOUT_GIL(status = unhang_guard_finish(self->guard));
  return end_call(self, outcome(status));
}

static PyObject* handle_fail(GuardHandle* self, PyObject* args) {
  unhang_failure failure = {.size = sizeof failure};
  int from_engine, printed;
  if (!PyArg_ParseTuple(args, "yO&ipp", &failure.message, to_text, &failure.traceback,
                        &failure.exit_status, &from_engine, &printed) ||
      !begin_call(self)) {
    return NULL;
  }
  if (from_engine) failure.flags |= UNHANG_ERROR_FROM_ENGINE;
  if (printed) failure.flags |= UNHANG_ERROR_PRINTED;
  unhang_status status;
  WITHOUT_GIL(status = unhang_guard_fail_with(self->guard, &failure));
  // The core has printed whatever a hook raised, and nothing may hide the first error.
  unhang_clear_error();
  return end_call(self, PyBool_FromLong(status == UNHANG_OK || status == UNHANG_FAILED));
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
  return end_call(self, outcome(unhang_py_wait(try_lifeline, self->guard, timeout_ms)));
}

static PyObject* handle_adopt(GuardHandle* self, PyObject* args) {
  long long pid;
  if (!PyArg_ParseTuple(args, "L", &pid) || !begin_call(self)) return NULL;
  return end_call(self, unhang_py_none_or_raise(unhang_guard_adopt(self->guard, pid)));
}

static PyMethodDef handle_methods[] = {
    {"close", UNHANG_PY_METHOD(handle_close), METH_NOARGS, NULL},
    {"step", UNHANG_PY_METHOD(handle_step), METH_NOARGS, NULL},
    {"finish", UNHANG_PY_METHOD(handle_finish), METH_NOARGS, NULL},
    {"fail", UNHANG_PY_METHOD(handle_fail), METH_VARARGS, NULL},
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
  int connect_later;
  if (!PyArg_ParseTuple(args, "O(LLLLLLLLL)O&Oy#O&O&O&O&ipp", &hooks, &options.grace_ms,
                        &options.deadline_ms, &options.protect_ms, &options.stall_report_ms,
                        &options.stall_timeout_ms, &options.finish_report_ms,
                        &options.finish_timeout_ms, &options.join_ms, &options.unreachable_ms,
                        to_rank, &rank, &source, &signal_bytes, &signal_count, to_text,
                        &options.rendezvous_directory, to_text, &options.network_interface, to_text,
                        &options.ports, to_text, &options.report_path, &options.on_deadline,
                        &options.interactive, &connect_later)) {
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

  GuardHandle* self = (GuardHandle*)PyType_GenericAlloc(handle_type, 0);
  if (!self) return NULL;
  unhang_py_set_guard_hooks(&options, hooks);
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

// The section lasts as long as the result.
static PyObject* protect(PyObject* module, PyObject* args) {
  long long limit_ms;
  int collective;
  if (!PyArg_ParseTuple(args, "Lp", &limit_ms, &collective)) return NULL;
  uint64_t flags = collective ? UNHANG_PROTECT_COLLECTIVE : 0;
  unhang_section* section = NULL;
  unhang_status status;
  WITHOUT_GIL(status = unhang_protect(limit_ms, flags, &section));
  if (status != UNHANG_OK || !section) return outcome(status);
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

static PyObject* cause(PyObject* module, PyObject* unused) {
  unhang_cause found = {.size = sizeof found};
  if (unhang_guard_cause(NULL, &found) != UNHANG_OK) Py_RETURN_NONE;
  return Py_BuildValue("(iyLyi)", found.rank, found.host, (long long)found.step, found.message,
                       found.exit_status);
}

static PyObject* rank_finished(PyObject* module, PyObject* args) {
  int rank;
  if (!PyArg_ParseTuple(args, "i", &rank)) return NULL;
  return PyBool_FromLong(unhang_guard_rank_finished(NULL, rank));
}

static PyObject* disabled(PyObject* module, PyObject* unused) {
  return PyBool_FromLong(unhang_guard_disabled());
}

static PyMethodDef functions[] = {
    {"guard_new", guard_new, METH_VARARGS, NULL},
    {"guard_step", step, METH_NOARGS, NULL},
    {"guard_protect", protect, METH_VARARGS, NULL},
    {"guard_set_label", set_label, METH_VARARGS, NULL},
    {"guard_disarm", disarm, METH_NOARGS, NULL},
    {"guard_cause", cause, METH_NOARGS, NULL},
    {"guard_rank_finished", rank_finished, METH_VARARGS, NULL},
    {"guard_disabled", disabled, METH_NOARGS, NULL},
    {0},
};

int unhang_py_add_guard(PyObject* module) {
  handle_type = unhang_py_add_type(module, &handle_spec);
  if (!handle_type || PyModule_AddIntMacro(module, UNHANG_ZERO) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_ON_DEADLINE_EXIT) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_ON_DEADLINE_REPORT) < 0 ||
      unhang_py_add_guard_stacks(module) < 0) {
    return -1;
  }
  return PyModule_AddFunctions(module, functions);
}
