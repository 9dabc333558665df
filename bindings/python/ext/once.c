// Runs a Python callable while it holds one of the core's once keys.
//
// The claim is taken and given back here, where no KeyboardInterrupt can come between the two, and
// no Python code runs under a frame of the library.

#include "native.h"

// Once the interpreter is ending, the thread that holds a key may never run again.
#define WAIT_AT_EXIT_MS 1000

typedef struct {
  const char* key;
  unhang_once_claim* claim;
} Request;

static unhang_status begin(void* argument, int64_t timeout_ms) {
  Request* request = argument;
  return unhang_once_begin(request->key, timeout_ms, &request->claim);
}

static PyObject* run_exclusively(PyObject* module, PyObject* arguments) {
  PyObject *name, *callable;
  if (!PyArg_ParseTuple(arguments, "UO", &name, &callable)) return NULL;
  PyObject* key = unhang_py_utf8(name);
  if (!key) return NULL;
  Request request = {PyBytes_AsString(key), NULL};
  unhang_status status = begin(&request, 0);
  if (status == UNHANG_TIMEOUT) {
    int64_t timeout_ms = unhang_py_refuses_callbacks() ? WAIT_AT_EXIT_MS : UNHANG_FOREVER;
    status = unhang_py_wait(begin, &request, timeout_ms);
  }
  PyObject* result = status == UNHANG_OK ? PyObject_CallNoArgs(callable) : unhang_py_raise(status);
  // The stored result is what marks the work as done, so the core need not remember the key.
  unhang_once_end(request.claim, 0);
  Py_DECREF(key);
  return result;
}

static PyMethodDef functions[] = {
    {"run_exclusively", run_exclusively, METH_VARARGS, NULL},
    {0},
};

int unhang_py_add_once(PyObject* module) { return PyModule_AddFunctions(module, functions); }
