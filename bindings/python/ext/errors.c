// Turns statuses into exceptions and exceptions into failures. An exception crosses the library as
// the same object.

#include "native.h"

// Held from the start, as nothing can be imported while the interpreter shuts down.
static PyObject* errors_module;

PyObject* unhang_py_take_exception(void) {
  PyObject *type, *exception, *traceback;
  if (!PyErr_Occurred()) PyErr_SetString(PyExc_SystemError, "a callback failed with no exception");
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback) PyException_SetTraceback(exception, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return exception;
}

PyObject* unhang_py_restore_exception(PyObject* exception) {
  PyObject* type = Py_NewRef((PyObject*)Py_TYPE(exception));
  PyErr_Restore(type, exception, PyException_GetTraceback(exception));
  return NULL;
}

static void raise_text(PyObject* type, const char* message) {
  PyObject* text = PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace");
  if (text) PyErr_SetObject(type, text);
  Py_XDECREF(text);
}

PyObject* unhang_py_raise_named(const char* name, const char* message) {
  PyObject* type = PyObject_GetAttrString(errors_module, name);
  if (type) raise_text(type, message);
  Py_XDECREF(type);
  return NULL;
}

static const char* class_name(unhang_status status) {
  switch (status) {
    case UNHANG_CLOSED:
      return "Closed";
    case UNHANG_CANCELLED:
      return "Cancelled";
    case UNHANG_UNAVAILABLE:
      return "Unavailable";
    case UNHANG_EXHAUSTED:
      return "Exhausted";
    case UNHANG_FORKED:
      return "Forked";
    case UNHANG_CYCLE:
      return "Cycle";
    default:
      return "Error";
  }
}

static PyObject* raise_cause(const unhang_cause* cause) {
  unhang_clear_error();
  PyObject* error =
      PyObject_CallMethod(errors_module, "peer_failed", "yiyLy", cause->summary, cause->rank,
                          cause->host, (long long)cause->step, cause->message);
  if (error) PyErr_SetObject((PyObject*)Py_TYPE(error), error);
  Py_XDECREF(error);
  return NULL;
}

PyObject* unhang_py_raise(unhang_status status) {
  if (status == UNHANG_PY_RAISED) return NULL;
  // Both are taken first: any allocation may run a finaliser that calls the library.
  PyObject* exception = Py_XNewRef((PyObject*)unhang_last_error_detail("python"));
  if (!exception && (status == UNHANG_FAILED || status == UNHANG_CANCELLED)) {
    unhang_cause cause = {.size = sizeof cause};
    if (unhang_last_error_cause(&cause)) return raise_cause(&cause);
  }
  char* message = exception ? NULL : strdup(unhang_last_error());
  unhang_clear_error();
  if (exception) return unhang_py_restore_exception(exception);
  if (!message) return PyErr_NoMemory();

  if (status == UNHANG_INVALID) {
    raise_text(PyExc_ValueError, message);
  } else if (status == UNHANG_TIMEOUT) {
    raise_text(PyExc_TimeoutError, message);
  } else {
    unhang_py_raise_named(class_name(status), message);
  }
  free(message);
  return NULL;
}

PyObject* unhang_py_none_or_raise(unhang_status status) {
  return status == UNHANG_OK ? Py_NewRef(Py_None) : unhang_py_raise(status);
}

static unhang_status fail_with(PyObject* exception, unhang_context_fn release) {
  PyObject* text = PyObject_CallMethod(errors_module, "describe", "(O)", exception);
  PyObject* bytes = text ? unhang_py_utf8(text) : NULL;
  PyErr_Clear();
  const char* message = bytes ? PyBytes_AsString(bytes) : "a Python exception";
  unhang_status status = unhang_set_error_detail(message, "python", exception, release);
  Py_XDECREF(bytes);
  Py_XDECREF(text);
  return status;
}

unhang_status unhang_py_fail(void) {
  return fail_with(unhang_py_take_exception(), unhang_py_release);
}

unhang_status unhang_py_fail_borrowed(PyObject* exception) { return fail_with(exception, NULL); }

int unhang_py_add_errors(PyObject* module) {
  errors_module = PyImport_ImportModule("unhang._errors");
  return errors_module ? 0 : -1;
}
