// The module unhang._native, put together from its parts.

#include "native.h"

#include <dlfcn.h>

// Each returns 0, or -1 with an exception. They are weak, so a part is in the module exactly when
// its file is in this folder.
// clang-format off
#define PARTS(X) \
  X(errors) X(callbacks) X(status) X(uncollected) X(child) X(gil) X(registry) X(queue) \
  X(stream) X(pool) X(rank) X(progress) X(once) X(guard) X(guard_calls) X(script) X(feed) X(frames)
// clang-format on
#define DECLARE(part) __attribute__((weak)) int unhang_py_add_##part(PyObject* module);
#define LIST(part) unhang_py_add_##part,
PARTS(DECLARE)

PyTypeObject* unhang_py_add_type(PyObject* module, PyType_Spec* spec) {
  PyTypeObject* type = (PyTypeObject*)PyType_FromSpec(spec);
  if (type && PyModule_AddType(module, type) < 0) Py_CLEAR(type);
  return type;
}

PyObject* unhang_py_new_shared(PyTypeObject* type) {
  PyObject* self = PyType_GenericAlloc(type, 0);
#if defined(Py_GIL_DISABLED) && defined(_Py_REF_MERGED)
  // The state of an object whose maker has ended. No other thread has seen this one yet.
  if (self) {
    self->ob_tid = _Py_UNOWNED_TID;
    self->ob_ref_local = 0;
    self->ob_ref_shared = _Py_REF_SHARED(1, _Py_REF_MERGED);
  }
#endif
  return self;
}

void unhang_py_free_object(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

PyObject* unhang_py_utf8(PyObject* text) {
  PyObject* bytes = PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace");
  if (!bytes || (Py_ssize_t)strlen(PyBytes_AsString(bytes)) == PyBytes_Size(bytes)) return bytes;
  PyObject* escaped = PyObject_CallMethod(bytes, "replace", "y#y", "", (Py_ssize_t)1, "\\x00");
  Py_DECREF(bytes);
  return escaped;
}

static PyObject* version(PyObject* module, PyObject* unused) {
  return PyUnicode_FromString(unhang_version());
}

static PyObject* library_path(PyObject* module, PyObject* unused) {
  Dl_info found;
  if (!dladdr((void*)unhang_version, &found)) {
    return unhang_py_raise_named("Unavailable", "the loader does not know libunhang's path");
  }
  return PyUnicode_DecodeFSDefault(found.dli_fname);
}

static PyMethodDef functions[] = {
    {"version", version, METH_NOARGS, NULL},
    {"library_path", library_path, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "unhang._native",
    .m_doc = "The hot paths of unhang, over its C API. Private.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
  int (*const parts[])(PyObject*) = {PARTS(LIST)};
  PyObject* module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
  if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0) Py_CLEAR(module);
#endif
  for (size_t i = 0; module && i < sizeof parts / sizeof *parts; i++) {
    if (parts[i] && parts[i](module) < 0) Py_CLEAR(module);
  }
  return module;
}
