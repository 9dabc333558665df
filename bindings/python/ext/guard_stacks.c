// Prints every thread's Python stack for the guard, whoever holds the GIL.
//
// The safe way needs the GIL, so a helper thread asks for it while the caller keeps the time. If it
// does not come and the process is about to exit, faulthandler reads the stacks without it. That
// can crash an interpreter that is running, so a report that does not end the process never tries.
// A free-threaded Python has neither way: one thread in native code holds up the first, and
// faulthandler refuses the second. There the core reads the stacks.

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "guard.h"

// On the way out the core allows 200 ms in all, by default.
enum { EXIT_PATIENCE_MS = 60, REPORT_PATIENCE_MS = 1000, PRINT_PATIENCE_MS = 5000 };
enum { STARTING, WAITING, PRINTING, PRINTED, GIVEN_UP };

typedef struct {
  atomic_int state;
  atomic_int owners;
  PyObject* hooks;  // borrowed: the helper may touch it only after it has moved on from WAITING
} stack_request;

// faulthandler offers its GIL-free dump only as a signal handler. This is that handler, called as a
// plain function: no signal is sent, and none stays handled.
static _Atomic(void (*)(int)) dump_without_gil;
static int dump_signal;

static void say(const char* text) {
  ssize_t ignored = write(STDERR_FILENO, text, strlen(text));
  (void)ignored;
}

static void let_go(stack_request* request) {
  if (atomic_fetch_sub(&request->owners, 1) == 1) free(request);
}

static bool claim(stack_request* request, int state) {
  int expected = WAITING;
  return atomic_compare_exchange_strong(&request->state, &expected, state);
}

static void* print_with_gil(void* argument) {
  stack_request* request = argument;
  unhang_py_visit visit;
  atomic_store(&request->state, WAITING);
  if (unhang_py_enter(&visit)) {
    if (claim(request, PRINTING)) {
      Py_XDECREF(PyObject_CallMethod(request->hooks, "stacks", NULL));
      PyErr_Clear();
      atomic_store(&request->state, PRINTED);
    }
    unhang_py_leave(&visit);
  }
  let_go(request);
  return NULL;
}

static void wait_while(stack_request* request, int state, int64_t patience_ms) {
  int64_t end = unhang_py_now_ns() + patience_ms * 1000000;
  while (atomic_load(&request->state) == state && unhang_py_now_ns() < end) usleep(1000);
}

static bool try_with_gil(PyObject* hooks, int64_t patience_ms) {
  stack_request* request = malloc(sizeof *request);
  if (!request) return false;
  *request = (stack_request){.state = STARTING, .owners = 2, .hooks = hooks};
  pthread_t helper;
  if (pthread_create(&helper, NULL, print_with_gil, request) != 0) {
    free(request);
    return false;
  }
  pthread_detach(helper);
  // A helper that waits for a core says nothing about the GIL.
  while (atomic_load(&request->state) == STARTING) usleep(1000);
  wait_while(request, WAITING, patience_ms);
  bool printed = !claim(request, GIVEN_UP);
  wait_while(request, PRINTING, PRINT_PATIENCE_MS);
  let_go(request);
  return printed;
}

#ifdef Py_GIL_DISABLED
enum { IS_FREE_THREADED = true };
#else
enum { IS_FREE_THREADED = false };
#endif

void unhang_py_print_stacks(int32_t exiting, void* hooks) {
  if (IS_FREE_THREADED) {
    char heading[80];
    snprintf(heading, sizeof heading,
             "Python stacks of process %d (most recent call last):", getpid());
    unhang_print_stacks(heading, 0);
    return;
  }
  bool shutting_down = unhang_py_refuses_callbacks();
  if (!shutting_down && try_with_gil(hooks, exiting ? EXIT_PATIENCE_MS : REPORT_PATIENCE_MS)) {
    return;
  }
  void (*dump)(int) = exiting ? atomic_load(&dump_without_gil) : NULL;
  say(shutting_down ? "unhang: Python is shutting down" : "unhang: native code holds the GIL");
  say(dump ? ". Python stacks:\n" : ", so there are no Python stacks to show\n");
  if (dump) dump(dump_signal);
}

static void forget_dump(PyObject* capsule) { atomic_store(&dump_without_gil, NULL); }

// borrow_stack_dump(signal, register): `register(token)` registers faulthandler for the signal,
// with a file that holds the token. faulthandler drops the file just before its handler stops being
// safe.
static PyObject* borrow_stack_dump(PyObject* module, PyObject* args) {
  int number;
  PyObject* register_handler;
  if (!PyArg_ParseTuple(args, "iO", &number, &register_handler)) return NULL;
  struct sigaction before, during;
  if (sigaction(number, NULL, &before) != 0) return PyErr_SetFromErrno(PyExc_OSError);
  if (before.sa_handler != SIG_DFL) Py_RETURN_FALSE;
  PyObject* token = PyCapsule_New(&dump_signal, NULL, forget_dump);
  PyObject* result = token ? PyObject_CallFunctionObjArgs(register_handler, token, NULL) : NULL;
  sigaction(number, &before, &during);
  bool borrowed = result && during.sa_handler != SIG_DFL;
  if (borrowed) {
    dump_signal = number;
    atomic_store(&dump_without_gil, during.sa_handler);
  }
  Py_XDECREF(token);
  if (!result) return NULL;
  Py_DECREF(result);
  return PyBool_FromLong(borrowed);
}

static PyObject* print_stack(PyObject* module, PyObject* args) {
  const char* heading;
  unsigned int thread;
  if (!PyArg_ParseTuple(args, "sI", &heading, &thread)) return NULL;
  PyThreadState* state = PyEval_SaveThread();
  const unhang_status status = unhang_print_stacks(heading, thread);
  PyEval_RestoreThread(state);
  return unhang_py_none_or_raise(status);
}

static PyMethodDef functions[] = {
    {"borrow_stack_dump", borrow_stack_dump, METH_VARARGS, NULL},
    {"print_stack", print_stack, METH_VARARGS, NULL},
    {0},
};

int unhang_py_add_guard_stacks(PyObject* module) {
  return PyModule_AddFunctions(module, functions);
}
