// The start-up and the end of a script under `unhang run`, call for call.

#include "guard.h"

// A rank below 0 is left to the core to detect.
static PyObject* startup_begin(PyObject* module, PyObject* args) {
  const char* host = NULL;
  int port;
  long long timeout_ms;
  unhang_rank_info rank = {.size = sizeof rank, .local_rank = UNHANG_UNKNOWN};
  if (!PyArg_ParseTuple(args, "O&iiiL", unhang_py_text, &host, &port, &rank.rank, &rank.world_size,
                        &timeout_ms)) {
    return NULL;
  }
  return unhang_py_none_or_raise(
      unhang_startup_begin(host, port, rank.rank < 0 ? NULL : &rank, timeout_ms));
}

static PyObject* startup_end(PyObject* module, PyObject* has_group) {
  return unhang_py_none_or_raise(unhang_startup_end(has_group == Py_True));
}

static PyObject* script_ended(PyObject* module, PyObject* may_make_group) {
  const uint64_t flags = may_make_group == Py_True ? UNHANG_SCRIPT_MAY_MAKE_GROUP : 0;
  PyThreadState* thread = PyEval_SaveThread();
  const unhang_status status = unhang_script_ended(flags);
  PyEval_RestoreThread(thread);
  return unhang_py_none_or_raise(status);
}

static unhang_status try_told(void* unused, int64_t timeout_ms) {
  return unhang_script_wait_until_told(timeout_ms);
}

static PyObject* wait_until_told(PyObject* module, PyObject* unused) {
  return unhang_py_none_or_raise(unhang_py_wait(try_told, NULL, UNHANG_FOREVER));
}

static PyMethodDef functions[] = {
    {"startup_begin", startup_begin, METH_VARARGS, NULL},
    {"startup_end", startup_end, METH_O, NULL},
    {"script_ended", script_ended, METH_O, NULL},
    {"wait_until_told", wait_until_told, METH_NOARGS, NULL},
    {0},
};

int unhang_py_add_script(PyObject* module) { return PyModule_AddFunctions(module, functions); }
