// Asking a job where its ranks are, and the parts of the command that are in the library.

#include "native.h"

static PyObject* written(const unhang_answer* answer, int32_t form) {
  size_t length = 0;
  unhang_status status = unhang_answer_write(answer, form, NULL, 0, &length);
  if (status != UNHANG_OK) return unhang_py_raise(status);
  char* buffer = PyMem_Malloc(length + 1);
  if (!buffer) return PyErr_NoMemory();
  status = unhang_answer_write(answer, form, buffer, length + 1, NULL);
  PyObject* text = status == UNHANG_OK ? PyUnicode_FromString(buffer) : unhang_py_raise(status);
  PyMem_Free(buffer);
  return text;
}

// Gives the answer in each of its forms, in the order of their numbers.
static PyObject* ask(PyObject* module, PyObject* arguments) {
  int pid, native, sample_ms;
  if (!PyArg_ParseTuple(arguments, "ipi", &pid, &native, &sample_ms)) return NULL;
  const unhang_ask_options options = {
      .size = sizeof options, .pid = pid, .native = native, .sample_ms = sample_ms};
  unhang_answer* answer;
  PyThreadState* thread = PyEval_SaveThread();
  const unhang_status status = unhang_ask(&options, &answer);
  PyEval_RestoreThread(thread);
  if (status != UNHANG_OK) return unhang_py_raise(status);
  PyObject* forms = PyTuple_New(UNHANG_FORM_SVG + 1);
  for (int32_t form = 0; forms && form <= UNHANG_FORM_SVG; form++) {
    PyObject* text = written(answer, form);
    if (!text || PyTuple_SetItem(forms, form, text) < 0) Py_CLEAR(forms);
  }
  unhang_answer_free(answer);
  return forms;
}

// Takes a tuple of bytes, and the doctor's further lines.
static PyObject* command(PyObject* module, PyObject* arguments) {
  PyObject* given;
  const char* findings;
  if (!PyArg_ParseTuple(arguments, "O!y", &PyTuple_Type, &given, &findings)) return NULL;
  const Py_ssize_t count = PyTuple_Size(given);
  const char** words = PyMem_Calloc(count + 1, sizeof *words);
  if (!words) return PyErr_NoMemory();
  Py_ssize_t read = 0;
  while (read < count && (words[read] = PyBytes_AsString(PyTuple_GetItem(given, read)))) read++;
  PyObject* result = NULL;
  if (read == count) {
    PyThreadState* thread = PyEval_SaveThread();
    const int32_t status = unhang_command(words, count, findings);
    PyEval_RestoreThread(thread);
    result = PyLong_FromLong(status);
  }
  PyMem_Free(words);
  return result;
}

static PyMethodDef functions[] = {
    {"ask", ask, METH_VARARGS, NULL},
    {"command", command, METH_VARARGS, NULL},
    {0},
};

int unhang_py_add_status(PyObject* module) { return PyModule_AddFunctions(module, functions); }
