// _native.Uncollected: an object's first failure, which the library prints unless it is collected.

#include "native.h"

typedef struct {
  PyObject ob_base;
  unhang_uncollected* handle;
} Uncollected;

static PyObject* uncollected_note(Uncollected* self, PyObject* report) {
  PyObject* bytes = unhang_py_utf8(report);
  if (!bytes) return NULL;
  unhang_status status = unhang_uncollected_note(self->handle, PyBytes_AsString(bytes));
  Py_DECREF(bytes);
  return unhang_py_none_or_raise(status);
}

static PyObject* uncollected_collect(Uncollected* self, PyObject* unused) {
  return unhang_py_none_or_raise(unhang_uncollected_collect(self->handle));
}

static PyObject* uncollected_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  PyObject* report = NULL;
  if (!PyArg_ParseTuple(args, "|U", &report)) return NULL;
  Uncollected* self = (Uncollected*)PyType_GenericAlloc(type, 0);
  if (!self) return NULL;
  PyObject* result = unhang_py_none_or_raise(unhang_uncollected_new(&self->handle));
  if (result && report) {
    Py_DECREF(result);
    result = uncollected_note(self, report);
  }
  if (!result) Py_CLEAR(self);
  Py_XDECREF(result);
  return (PyObject*)self;
}

static void uncollected_dealloc(Uncollected* self) {
  unhang_uncollected_free(self->handle);
  unhang_py_free_object((PyObject*)self);
}

static PyMethodDef methods[] = {
    {"note", UNHANG_PY_METHOD(uncollected_note), METH_O, NULL},
    {"collect", UNHANG_PY_METHOD(uncollected_collect), METH_NOARGS, NULL},
    {0},
};

static PyType_Spec spec = {
    .name = "unhang._native.Uncollected",
    .basicsize = sizeof(Uncollected),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, uncollected_new},
                             {Py_tp_methods, methods},
                             {Py_tp_dealloc, uncollected_dealloc},
                             {0}},
};

static PyObject* print_uncollected(PyObject* module, PyObject* unused) {
  unhang_print_uncollected();
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"print_uncollected", print_uncollected, METH_NOARGS, NULL}, {0}};

int unhang_py_add_uncollected(PyObject* module) {
  return unhang_py_add_type(module, &spec) ? PyModule_AddFunctions(module, functions) : -1;
}
