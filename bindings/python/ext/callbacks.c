// Lets the library's threads into Python while that is safe, and never lets one abort the process
// at exit.

#include "flow.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "parking.h"

static atomic_bool closed;
// Threads between their look at `closed` and having the GIL. All orderings are sequentially
// consistent, so either a thread sees `closed` or the closer sees the thread.
static atomic_long entering;

unsigned long unhang_py_forks;

typedef struct {
  long depth;  // a worker is at 1 between its callbacks
  Parking* parking;
  PyThreadState* worker_state;  // NULL on other threads
  bool holds_gil;
  bool keeps_gil;  // from one callback to the next
  long yielded_at;
} Thread;

static _Thread_local Thread this_thread;

static bool is_between_callbacks(const Thread* thread) {
  return thread->worker_state && thread->depth == 1;
}

void unhang_py_before_wait(void) {
  Thread* thread = &this_thread;
  if (is_between_callbacks(thread) && thread->holds_gil) {
    thread->holds_gil = false;
    unhang_py_drop_gil();
  }
}

static bool resume(Thread* worker) {
  if (atomic_load(&closed)) {
    unhang_py_before_wait();
    return false;
  }
  if (!worker->holds_gil) PyEval_RestoreThread(worker->worker_state);
  worker->holds_gil = true;
  worker->depth++;
  unhang_py_yield_gil(&worker->yielded_at);
  return true;
}

bool unhang_py_attach(bool keeps_gil) {
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return false;
  this_thread.worker_state = PyThreadState_Get();
  this_thread.holds_gil = true;
  this_thread.keeps_gil = keeps_gil;
  return true;
}

// Before 3.12.4, the last PyGILState_Release frees the thread state twice if the finaliser of a
// thread-local object takes the GIL again, as a tensor's does. So those finalisers run first.
static void delete_thread_state(void) {
  if (atoi(Py_GetVersion() + strlen("3.")) < 13) PyThreadState_Clear(PyThreadState_Get());
  PyGILState_Release(PyGILState_UNLOCKED);
}

void unhang_py_detach(void) {
  if (!resume(&this_thread)) return;
  // Finalisers of thread-local objects run in here, as nested visits.
  delete_thread_state();
  unhang_py_disarm_parking(this_thread.parking);
  this_thread = (Thread){0};
}

bool unhang_py_enter(unhang_py_visit* visit) {
  Thread* thread = &this_thread;
  visit->keeps_gil = is_between_callbacks(thread);
  if (visit->keeps_gil) return resume(thread);

  atomic_fetch_add(&entering, 1);
  const bool is_closed = atomic_load(&closed);
  visit->owns_thread_state = !PyGILState_GetThisThreadState();
  const bool admitted = !is_closed || !visit->owns_thread_state;
  if (admitted) {
    if (thread->depth++ == 0) thread->parking = unhang_py_arm_parking();
    visit->state = PyGILState_Ensure();
  }
  atomic_fetch_sub(&entering, 1);
  return admitted;
}

void unhang_py_leave(unhang_py_visit* visit) {
  if (!visit->keeps_gil) {
    visit->owns_thread_state ? delete_thread_state() : PyGILState_Release(visit->state);
  }
  Thread* thread = &this_thread;
  if (--thread->depth == 0) unhang_py_disarm_parking(thread->parking);
  if (!thread->keeps_gil) unhang_py_before_wait();
}

unhang_status unhang_py_too_late(void) { return unhang_set_error("Python is shutting down"); }

bool unhang_py_refuses_callbacks(void) { return atomic_load(&closed); }

void unhang_py_release(void* object) {
  unhang_py_visit visit;
  if (!object || !unhang_py_enter(&visit)) return;
  Py_DECREF((PyObject*)object);
  unhang_py_leave(&visit);
}

// Returns False, and goes on admitting them, while a job is unfinished: the library's own exit
// handler would wait for ever for one that is parked. Submitting takes the same lock, so none slips
// in after the look.
static PyObject* refuse_callbacks(PyObject* module, PyObject* unused) {
  UNHANG_PY_LOCK_PROCESS();
  if (unhang_wait_for_jobs(0) == UNHANG_TIMEOUT) Py_RETURN_FALSE;
  atomic_store(&closed, true);
  PyThreadState* state = PyEval_SaveThread();
  for (int tries = 0; atomic_load(&entering) > 0 && tries < 10000; tries++) usleep(100);
  PyEval_RestoreThread(state);
  Py_RETURN_TRUE;
}

static PyObject* leak(PyObject* module, PyObject* object) {
  Py_INCREF(object);
  Py_RETURN_NONE;
}

static PyObject* refuses_callbacks(PyObject* module, PyObject* unused) {
  return PyBool_FromLong(unhang_py_refuses_callbacks());
}

static void forget_other_threads(void) {
  atomic_store(&entering, 0);
  unhang_py_forks++;
}

static PyMethodDef functions[] = {
    {"refuse_callbacks", refuse_callbacks, METH_NOARGS, NULL},
    {"leak", leak, METH_O, NULL},
    {"refuses_callbacks", refuses_callbacks, METH_NOARGS, NULL},
    {0},
};

int unhang_py_add_callbacks(PyObject* module) {
  if (pthread_atfork(NULL, NULL, forget_other_threads) != 0) {
    PyErr_NoMemory();
    return -1;
  }
  return PyModule_AddFunctions(module, functions);
}
