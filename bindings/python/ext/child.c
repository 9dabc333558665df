// The calls that keep a rank's children alive through a stop signal, and no longer than the rank.

#include "native.h"

static PyObject* stop_signals(PyObject* module, PyObject* unused) {
  return PyLong_FromUnsignedLongLong(unhang_stop_signals());
}

static PyObject* child_ignore_signals(PyObject* module, PyObject* args) {
  long long rank_pid;
  unsigned long long signals;
  if (!PyArg_ParseTuple(args, "LK", &rank_pid, &signals)) return NULL;
  return unhang_py_none_or_raise(unhang_child_ignore_signals(rank_pid, signals));
}

static PyObject* child_exit_with(PyObject* module, PyObject* args) {
  long long rank_pid;
  if (!PyArg_ParseTuple(args, "L", &rank_pid)) return NULL;
  return unhang_py_none_or_raise(unhang_child_exit_with(rank_pid));
}

static PyMethodDef functions[] = {
    {"stop_signals", stop_signals, METH_NOARGS, NULL},
    {"child_ignore_signals", child_ignore_signals, METH_VARARGS, NULL},
    {"child_exit_with", child_exit_with, METH_VARARGS, NULL},
    {0},
};

int unhang_py_add_child(PyObject* module) { return PyModule_AddFunctions(module, functions); }
