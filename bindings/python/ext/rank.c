// Rank detection and checking, with -1 for what is unknown.

#include "native.h"

static PyObject* detect_rank(PyObject* module, PyObject* unused) {
  unhang_rank_info found = {.size = sizeof found};
  unhang_status status = unhang_rank_detect(&found);
  if (status != UNHANG_OK) return unhang_py_raise(status);
  return Py_BuildValue("iiis", found.rank, found.world_size, found.local_rank, found.source);
}

static PyObject* check_rank(PyObject* module, PyObject* arguments) {
  unhang_rank_info given = {.size = sizeof given};
  if (!PyArg_ParseTuple(arguments, "iii", &given.rank, &given.world_size, &given.local_rank)) {
    return NULL;
  }
  return unhang_py_none_or_raise(unhang_rank_check(&given));
}

static PyMethodDef functions[] = {
    {"detect_rank", detect_rank, METH_NOARGS, NULL},
    {"check_rank", check_rank, METH_VARARGS, NULL},
    {0},
};

int unhang_py_add_rank(PyObject* module) { return PyModule_AddFunctions(module, functions); }
