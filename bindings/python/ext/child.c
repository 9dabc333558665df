// The calls for a rank's children: they live through a stop signal, end with it, and show in its
// status.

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

static PyObject* child_answer(PyObject* module, PyObject* args) {
  const char* entry;
  if (!PyArg_ParseTuple(args, "s", &entry)) return NULL;
  return unhang_py_none_or_raise(unhang_child_answer(entry));
}

static PyObject* add_worker(PyObject* module, PyObject* args) {
  long long pid;
  const char* name;
  if (!PyArg_ParseTuple(args, "Ls", &pid, &name)) return NULL;
  return unhang_py_none_or_raise(unhang_add_worker(pid, name));
}

static PyObject* expect_worker_end(PyObject* module, PyObject* args) {
  long long pid;
  if (!PyArg_ParseTuple(args, "L", &pid)) return NULL;
  return unhang_py_none_or_raise(unhang_expect_worker_end(pid));
}

static PyObject* set_awaited_worker(PyObject* module, PyObject* args) {
  long long pid;
  if (!PyArg_ParseTuple(args, "L", &pid)) return NULL;
  return unhang_py_none_or_raise(unhang_set_awaited_worker(pid));
}

static PyMethodDef functions[] = {
    {"stop_signals", stop_signals, METH_NOARGS, NULL},
    {"child_ignore_signals", child_ignore_signals, METH_VARARGS, NULL},
    {"child_exit_with", child_exit_with, METH_VARARGS, NULL},
    {"child_answer", child_answer, METH_VARARGS, NULL},
    {"add_worker", add_worker, METH_VARARGS, NULL},
    {"expect_worker_end", expect_worker_end, METH_VARARGS, NULL},
    {"set_awaited_worker", set_awaited_worker, METH_VARARGS, NULL},
    {0},
};

int unhang_py_add_child(PyObject* module) { return PyModule_AddFunctions(module, functions); }
