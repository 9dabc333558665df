// The hooks that make one of the library's threads a Python thread, for its whole life.

#include "flow.h"

#include <pthread.h>
#include <signal.h>

typedef struct {
  PyObject* setup;
  sigset_t creator_mask;
  bool has_gil;
} Hooks;

static unhang_status start(size_t index, void* context) {
  Hooks* hooks = context;
  // A subprocess inherits its thread's mask, and one with SIGTERM blocked could not be terminated.
  // Ctrl-C is safe all the same: Python runs handlers on the main thread, and waits are sliced.
  pthread_sigmask(SIG_SETMASK, &hooks->creator_mask, NULL);
  unhang_py_visit visit;
  if (!unhang_py_attach(hooks->has_gil) || !unhang_py_enter(&visit)) {
    unhang_py_too_late();
    return UNHANG_CANCELLED;  // A thread that first runs during the exit is no failure.
  }
  PyObject* result = PyObject_CallMethod(hooks->setup, "start", "n", (Py_ssize_t)index);
  // The library gets the message alone: it would hide the exception from the collector.
  PyObject* message = result && result != Py_None ? unhang_py_utf8(result) : NULL;
  unhang_status status = PyErr_Occurred() ? unhang_py_fail() : UNHANG_OK;
  if (message) {
    unhang_set_error(PyBytes_AsString(message));
    status = UNHANG_CANCELLED;  // `setup` has noted the failure, so the library must not.
  }
  Py_XDECREF(message);
  Py_XDECREF(result);
  unhang_py_leave(&visit);
  if (status != UNHANG_OK) unhang_py_detach();
  return status;
}

static void stop(size_t index, void* context) {
  Hooks* hooks = context;
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return;
  PyObject* result = PyObject_CallMethod(hooks->setup, "stop", NULL);
  if (!result) PyErr_WriteUnraisable(hooks->setup);
  Py_XDECREF(result);
  unhang_py_leave(&visit);
  unhang_py_detach();
}

static void before_wait(void* context) { unhang_py_before_wait(); }

static void release(void* context) {
  Hooks* hooks = context;
  unhang_py_release(hooks->setup);
  free(hooks);
}

bool unhang_py_thread_hooks(PyObject* setup, unhang_thread_hooks* out) {
  if (unhang_py_refuses_callbacks()) {
    unhang_py_raise_named("Closed", "cannot start a worker thread: Python is shutting down");
    return false;
  }
  Hooks* hooks = malloc(sizeof *hooks);
  if (!hooks) {
    PyErr_NoMemory();
    return false;
  }
  hooks->setup = Py_NewRef(setup);
  pthread_sigmask(SIG_SETMASK, NULL, &hooks->creator_mask);
  hooks->has_gil = unhang_py_has_gil();
  // There is no after_wait: the next callback takes the GIL, if there is one. Workers that have a
  // before_wait take turns.
  *out = (unhang_thread_hooks){.size = sizeof *out,
                               .start = start,
                               .stop = stop,
                               .before_wait = hooks->has_gil ? before_wait : NULL,
                               .context = hooks,
                               .release_context = release};
  return true;
}
