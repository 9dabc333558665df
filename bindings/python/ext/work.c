// The callbacks of a prefetcher or a map: they run a Python iterator and function on the library's
// threads. Whatever those raise, but the iterator's own end, reaches the consumer as a failure.

#include "flow.h"

_Thread_local Work* unhang_py_running_work;

Work* work_new(PyObject* source, PyObject* close, PyObject* interrupt, PyObject* function,
               PyObject* context) {
  if (!PyIter_Check(source)) {
    PyErr_Format(PyExc_TypeError, "the source must be an iterator, not %R", source);
    return NULL;
  }
  Work* work = PyMem_Malloc(sizeof *work);
  if (!work) return (Work*)PyErr_NoMemory();
  *work = (Work){.source = Py_NewRef(source),
                 .close = Py_NewRef(close),
                 .interrupt = Py_NewRef(interrupt),
                 .function = Py_NewRef(function),
                 .context = Py_NewRef(context),
                 .runners = PyList_New(0),
                 .errors = PyList_New(0),
                 .holders = 1};
  items_init(&work->items);
  if (work->runners && work->errors) return work;
  work_release(work);
  return NULL;
}

#define REFERENCES(X) \
  X(work->source);    \
  X(work->close);     \
  X(work->interrupt); \
  X(work->function);  \
  X(work->context);   \
  X(work->runners);   \
  X(work->errors)

void work_release(void* context) {
  Work* work = context;
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return;
  if (--work->holders == 0) {
    items_clear(&work->items);
    REFERENCES(Py_CLEAR);
    PyMem_Free(work);
  }
  unhang_py_leave(&visit);
}

int work_traverse(Work* work, visitproc visit, void* arg) {
  REFERENCES(Py_VISIT);
  return items_traverse(&work->items, visit, arg);
}

// A StopIteration that reached the consumer's loop would pass for the end of the data.
static PyObject* take_error(void) {
  PyObject* error = unhang_py_take_exception();
  if (!PyErr_GivenExceptionMatches(error, PyExc_StopIteration)) return error;
  PyErr_SetString(PyExc_RuntimeError, "the mapped function raised StopIteration");
  PyObject* wrapper = unhang_py_take_exception();
  PyException_SetCause(wrapper, error);
  return wrapper;
}

// Nobody needs to be told of such an error, which UNHANG_CANCELLED says to the library.
static bool follows_a_stop(PyObject* error) {
  PyObject* module = PyMapping_GetItemString(PyImport_GetModuleDict(), "unhang._exit");
  PyObject* answer = module ? PyObject_CallMethod(module, "follows_a_stop", "(O)", error) : NULL;
  const bool follows = answer == Py_True;
  Py_XDECREF(answer);
  Py_XDECREF(module);
  PyErr_Clear();
  return follows;
}

// Hands the library `object`, or else the pending exception.
static unhang_status deliver(Work* work, PyObject* object, void** item) {
  if (object && (*item = items_wrap(&work->items, object))) return UNHANG_OK;
  PyObject* error = take_error();
  if (PyList_Append(work->errors, error) < 0) {
    PyErr_Clear();
    unhang_py_restore_exception(error);
    return unhang_py_fail();
  }
  const bool is_a_stop = follows_a_stop(error);
  unhang_status status = unhang_py_fail_borrowed(error);
  Py_DECREF(error);
  return is_a_stop ? UNHANG_CANCELLED : status;
}

static unhang_status next_item(void** item, void* context) {
  Work* work = context;
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return unhang_py_too_late();
  // This reference, which the collector cannot account for, keeps it from a running source.
  PyObject* source = Py_NewRef(work->source);
  Work* outer = unhang_py_running_work;
  unhang_py_running_work = work;
  PyObject* object = PyIter_Next(source);
  unhang_py_running_work = outer;
  unhang_status status = object || PyErr_Occurred() ? deliver(work, object, item) : UNHANG_CLOSED;
  Py_DECREF(source);
  unhang_py_leave(&visit);
  return status;
}

// Nobody waits for the result, so an error is printed.
static void call_unless_none(PyObject* callable) {
  if (callable == Py_None) return;
  PyObject *type, *pending, *traceback;
  PyErr_Fetch(&type, &pending, &traceback);
  Py_INCREF(callable);
  PyObject* result = PyObject_CallNoArgs(callable);
  if (!result) PyErr_WriteUnraisable(callable);
  Py_XDECREF(result);
  Py_DECREF(callable);
  PyErr_Restore(type, pending, traceback);
}

static void close_source(void* context) {
  Work* work = context;
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return;
  call_unless_none(work->close);
  Py_CLEAR(work->close);
  Py_CLEAR(work->source);
  unhang_py_leave(&visit);
}

static void interrupt_source(void* context) {
  Work* work = context;
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return;
  call_unless_none(work->interrupt);
  unhang_py_leave(&visit);
}

unhang_source work_source(Work* work) {
  return (unhang_source){.size = sizeof(unhang_source),
                         .next = next_item,
                         .interrupt = work->interrupt == Py_None ? NULL : interrupt_source,
                         .close = close_source,
                         .release = item_release,
                         .context = work,
                         .release_context = work_release};
}

// Only one thread at a time can be in a context, so each call borrows a copy. A slot in `runners`
// is None while its copy is in use.
static PyObject* borrow_runner(Work* work, Py_ssize_t* slot) {
  UNHANG_PY_LOCK(work->runners);
  const Py_ssize_t count = PyList_Size(work->runners);
  for (*slot = 0; *slot < count; ++*slot) {
    PyObject* run = PyList_GetItem(work->runners, *slot);
    if (run == Py_None) continue;
    Py_INCREF(run);
    PyList_SetItem(work->runners, *slot, Py_NewRef(Py_None));
    return run;
  }
  if (PyList_Append(work->runners, Py_None) < 0) return NULL;
  PyObject* copy = PyObject_CallMethod(work->context, "copy", NULL);
  PyObject* run = copy ? PyObject_GetAttrString(copy, "run") : NULL;
  Py_XDECREF(copy);
  return run;
}

static PyObject* call_in_context(Work* work, PyObject* function, PyObject* input) {
  Py_ssize_t slot;
  PyObject* run = borrow_runner(work, &slot);
  if (!run) return NULL;
  PyObject* output = PyObject_CallFunctionObjArgs(run, function, input, NULL);
  PyList_SetItem(work->runners, slot, run);
  return output;
}

unhang_status work_apply(void* given, void** item, void* context) {
  Work* work = context;
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return unhang_py_too_late();
  PyObject* input = item_unwrap(given);
  PyObject* function = Py_NewRef(work->function);
  Work* outer = unhang_py_running_work;
  unhang_py_running_work = work;
  PyObject* output = call_in_context(work, function, input);
  unhang_py_running_work = outer;
  Py_DECREF(input);
  Py_DECREF(function);
  unhang_status status = deliver(work, output, item);
  unhang_py_leave(&visit);
  return status;
}
