// Reads another thread's frames where no GIL keeps them still. unhang/_frames.py is its one user.

#include "native.h"

#ifdef Py_GIL_DISABLED

// Exported, but declared only in the internal headers. Nothing public stops the other threads.
PyAPI_FUNC(void) _PyEval_StopTheWorld(PyInterpreterState* interpreter);
PyAPI_FUNC(void) _PyEval_StartTheWorld(PyInterpreterState* interpreter);

// Found beforehand, as a lookup may take a lock that a stopped thread has been handed.
static PyObject* copy_variables;

// Only a function's are copied. Any other frame's are a mapping, which may run Python code.
static PyObject* variables_of(PyFrameObject* frame) {
  PyObject* live = PyFrame_GetLocals(frame);
  if (!live || !PyFrameLocalsProxy_Check(live)) return live;
  PyObject* names = PyObject_CallOneArg(copy_variables, live);
  Py_DECREF(live);
  return names;
}

// Takes the reference to `frame`. Whatever it lets go of is still held, so no finaliser runs.
static bool add_chain(PyObject* rows, PyFrameObject* frame, Py_ssize_t with_variables) {
  while (frame) {
    PyObject* variables = with_variables-- > 0 ? variables_of(frame) : PyDict_New();
    PyObject* row = Py_BuildValue("NiiN", frame, PyFrame_GetLineNumber(frame),
                                  PyFrame_GetLasti(frame), variables);
    const bool added = row && PyList_Append(rows, row) == 0;
    Py_XDECREF(row);
    if (!added) return false;
    frame = PyFrame_GetBack(frame);
  }
  return !PyErr_Occurred();
}

// A thread takes its state off the list only while it is attached, so none does now.
static PyFrameObject* innermost_of(unsigned long thread) {
  PyThreadState* state = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  while (state && state->thread_id != thread) state = PyThreadState_Next(state);
  return state ? PyThreadState_GetFrame(state) : NULL;
}

// frame_chain(thread, count) gives (frame, line, instruction, variables) for each of its frames,
// from the innermost, all at one moment. The first `count` have their variables.
static PyObject* frame_chain(PyObject* module, PyObject* args) {
  unsigned long thread;
  Py_ssize_t count;
  if (!PyArg_ParseTuple(args, "kn", &thread, &count)) return NULL;
  PyObject* rows = PyList_New(0);
  if (!rows) return NULL;
  _PyEval_StopTheWorld(PyInterpreterState_Get());
  const bool is_whole = add_chain(rows, innermost_of(thread), count);
  _PyEval_StartTheWorld(PyInterpreterState_Get());
  if (!is_whole) Py_CLEAR(rows);
  return rows;
}

int unhang_py_add_frames(PyObject* module) {
  static PyMethodDef functions[] = {{"frame_chain", frame_chain, METH_VARARGS, NULL}, {0}};
  copy_variables = PyObject_GetAttrString((PyObject*)&PyFrameLocalsProxy_Type, "copy");
  return copy_variables ? PyModule_AddFunctions(module, functions) : -1;
}

#endif
