// Fail first, describe second. Between an exception and the core's hearing of it no bytecode runs,
// so neither a signal handler nor the exception's own __str__ can come in between.
//
// A `guard` here is an unhang.Guard: it has _handle, _describe(error) and _failed(error, reported).

#include "guard.h"

// How often a signal handler may interrupt a step of the failure path before the step is left out.
enum { ATTEMPTS = 3 };

// What the process would exit with, were `error` to end it.
static int exit_status(PyObject* error) {
  // GeneratorExit only says that the caller has stopped iterating.
  if (PyErr_GivenExceptionMatches(error, PyExc_GeneratorExit)) return 0;
  if (PyErr_GivenExceptionMatches(error, PyExc_KeyboardInterrupt)) return 130;
  if (!PyErr_GivenExceptionMatches(error, PyExc_SystemExit)) return 1;
  PyObject* code = PyObject_GetAttrString(error, "code");
  int status = code != Py_None;
  if (code && PyLong_Check(code)) {
    status = (int)(PyLong_AsUnsignedLongMask(code) % 256);
    if (status == 0) status = PyObject_IsTrue(code) != 0;
  }
  Py_XDECREF(code);
  PyErr_Clear();
  return status;
}

static PyObject* type_name(PyObject* error) {
  PyObject* name = PyObject_GetAttrString((PyObject*)Py_TYPE(error), "__qualname__");
  PyObject* bytes = name ? unhang_py_utf8(name) : NULL;
  Py_XDECREF(name);
  PyErr_Clear();
  return bytes;
}

// Whatever is raised meanwhile is dropped, as nothing may take the first error's place.
static PyObject* insist(PyObject* guard, const char* method, PyObject* error, bool flag) {
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    PyObject* result = PyObject_CallMethod(guard, method, "OO", error, flag ? Py_True : Py_False);
    if (result) return result;
    PyErr_Clear();
  }
  return NULL;
}

static void fail_claimed(PyObject* guard, PyObject* handle, PyObject* error, bool printed) {
  PyObject* name = type_name(error);
  int status = exit_status(error);
  unhang_failure failure = {
      .size = sizeof failure,
      .message = name ? PyBytes_AsString(name) : "a Python exception",
      .exit_status = status ? status : 1,
      .flags = UNHANG_ERROR_UNDESCRIBED,
  };
  unhang_py_fail_handle(handle, &failure);

  failure.flags = 0;
  PyObject* description = insist(guard, "_describe", error, printed);
  bool described =
      description && PyArg_ParseTuple(description, "yO&I", &failure.message, unhang_py_text,
                                      &failure.traceback, &failure.flags);
  PyErr_Clear();
  bool reported = unhang_py_fail_handle(handle, &failure);
  unhang_py_close_handle(handle);
  Py_XDECREF(insist(guard, "_failed", error, reported && described && !printed));
  Py_XDECREF(description);
  Py_XDECREF(name);
}

// Leaves no exception pending. A guard that is already ending is left to whoever ends it.
static void fail(PyObject* guard, PyObject* error, bool printed) {
  PyObject* handle = PyObject_GetAttrString(guard, "_handle");
  PyErr_Clear();
  if (handle && unhang_py_claim_handle(handle)) fail_claimed(guard, handle, error, printed);
  Py_XDECREF(handle);
}

// `guards` is a list, outermost first, which each of them leaves as it fails.
static void fail_all(PyObject* guards, PyObject* error) {
  for (Py_ssize_t i = PyList_Size(guards); i > 0; i = Py_MIN(i - 1, PyList_Size(guards))) {
    PyObject* guard = PySequence_GetItem(guards, i - 1);
    if (guard) fail(guard, error, false);
    PyErr_Clear();  // Another thread may have ended that one just now.
    Py_XDECREF(guard);
  }
}

static PyObject* guard_exit(PyObject* guard, PyObject* args, PyObject* keywords) {
  static char* names[] = {"kind", "error", "traceback", NULL};
  PyObject *kind, *error, *traceback;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOO", names, &kind, &error, &traceback)) {
    return NULL;
  }
  if (error != Py_None && exit_status(error) != 0) {
    fail(guard, error, false);
    Py_RETURN_FALSE;
  }
  PyObject* finished = PyObject_CallMethod(guard, "finish", NULL);
  if (!finished) {
    // A signal handler may have raised before `finish` could end the guard.
    PyObject* interruption = unhang_py_take_exception();
    if (exit_status(interruption) != 0) fail(guard, interruption, false);
    return unhang_py_restore_exception(interruption);
  }
  Py_DECREF(finished);
  Py_RETURN_FALSE;
}

static PyMethodDef base_methods[] = {
    {"__exit__", UNHANG_PY_METHOD(guard_exit), METH_VARARGS | METH_KEYWORDS,
     "__exit__($self, kind, error, traceback)\n--\n\nFinishes the guard, or fails it."},
    {0},
};

static PyType_Slot base_slots[] = {{Py_tp_methods, base_methods}, {0}};

static PyType_Spec base_spec = {
    .name = "unhang._native.GuardBase",
    .basicsize = sizeof(PyObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = base_slots,
};

static PyObject* guard_fail(PyObject* module, PyObject* args) {
  PyObject *guard, *error;
  int printed;
  if (!PyArg_ParseTuple(args, "OOp", &guard, &error, &printed)) return NULL;
  fail(guard, error, printed);
  Py_RETURN_NONE;
}

// Splits (guards, function, *arguments), and gives the arguments.
static PyObject* split_call(PyObject* args, PyObject** guards, PyObject** function) {
  *guards = PyTuple_GetItem(args, 0);
  *function = *guards ? PyTuple_GetItem(args, 1) : NULL;
  if (!*function || PyList_Size(*guards) < 0) return NULL;
  return PyTuple_GetSlice(args, 2, PyTuple_Size(args));
}

static PyObject* guard_watch(PyObject* module, PyObject* args) {
  PyObject *guards, *function, *arguments = split_call(args, &guards, &function);
  if (!arguments) return NULL;
  PyObject* result = PyObject_CallObject(function, arguments);
  PyObject* error = result ? NULL : unhang_py_take_exception();
  if (error && exit_status(error) != 0) fail_all(guards, error);
  Py_DECREF(arguments);
  return error ? unhang_py_restore_exception(error) : result;
}

static PyObject* guard_excepthook(PyObject* module, PyObject* args) {
  PyObject *guards, *hook, *arguments = split_call(args, &guards, &hook);
  if (!arguments) return NULL;
  // Programs call the hook too, to log an error that they then survive.
  PyObject* error = PyTuple_Size(arguments) == 3 ? PyTuple_GetItem(arguments, 1) : NULL;
  if (error && error != Py_None && error == PySys_GetObject("last_value")) fail_all(guards, error);
  PyObject* result = PyObject_CallObject(hook, arguments);
  Py_DECREF(arguments);
  return result;
}

static PyObject* status_of(PyObject* module, PyObject* error) {
  return PyLong_FromLong(exit_status(error));
}

static PyMethodDef functions[] = {
    {"guard_fail", guard_fail, METH_VARARGS, NULL},
    {"guard_watch", guard_watch, METH_VARARGS, NULL},
    {"guard_excepthook", guard_excepthook, METH_VARARGS, NULL},
    {"exit_status", status_of, METH_O, NULL},
    {0},
};

int unhang_py_add_guard_failure(PyObject* module) {
  if (!unhang_py_add_type(module, &base_spec) ||
      PyModule_AddIntMacro(module, UNHANG_ERROR_FROM_ENGINE) < 0 ||
      PyModule_AddIntMacro(module, UNHANG_ERROR_PRINTED) < 0) {
    return -1;
  }
  return PyModule_AddFunctions(module, functions);
}
