// Passes the GIL between a consumer and its workers. Left to CPython, a thread that wants it waits
// 5 ms while the holder runs Python, and for ever while the holder runs only C. Where the GIL is
// off there is nothing to pass, and the locks of native.h stand in for it.

#include "flow.h"

#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
  // A consumer that was away for longer has been computing, perhaps with the GIL.
  AWAY_NS = 200000,
  // Dropping the GIL takes longer than this only when it has to wake a thread.
  WAKING_NS = 1000,
  // How long a woken thread is given to take it.
  HAND_OVER_NS = 100000,
};

// 1 while a consumer sleeps so that a worker can take the GIL. It only shortens a timed sleep, so
// relaxed ordering is enough.
static atomic_int is_offered;
static PyObject* do_nothing;

#ifdef Py_GIL_DISABLED
PyMutex unhang_py_process_lock;
// Held from the start, as `sys` is emptied while the interpreter shuts down.
static PyObject* is_gil_enabled;

static void renew_process_lock(void) { unhang_py_process_lock = (PyMutex){0}; }

bool unhang_py_has_gil(void) {
  PyObject* answer = PyObject_CallNoArgs(is_gil_enabled);
  if (!answer) PyErr_Clear();
  Py_XDECREF(answer);
  return answer != Py_False;
}
#else
bool unhang_py_has_gil(void) { return true; }
#endif

bool unhang_py_answer_requests(void) {
  PyObject* result = PyObject_CallNoArgs(do_nothing);
  Py_XDECREF(result);
  return result != NULL;
}

// Lets the consumer queue for the GIL again, now that this thread has had it.
static inline void accept_offer(void) {
  if (!atomic_load_explicit(&is_offered, memory_order_relaxed)) return;
  atomic_store_explicit(&is_offered, 0, memory_order_relaxed);
  syscall(SYS_futex, &is_offered, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

PyThreadState* unhang_py_drop_gil(void) {
  PyThreadState* state = PyEval_SaveThread();
  accept_offer();
  return state;
}

// A source written in C never passes through the interpreter's loop, which is where a request for
// the GIL is answered. So go through it once for each tick of the coarse clock.
void unhang_py_yield_gil(long* last) {
  accept_offer();
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  if (now.tv_nsec == *last) return;
  *last = now.tv_nsec;
  if (!unhang_py_answer_requests()) PyErr_Clear();
}

// Dropping the GIL and taking it straight back would beat the woken thread to it, and restart that
// thread's 5 ms as well. So this sleeps in between.
void unhang_py_offer_gil(int64_t* last_call_ns) {
  const int64_t start = unhang_py_now_ns();
  const int64_t away = start - *last_call_ns;
  *last_call_ns = start;
  if (away < AWAY_NS) return;

  atomic_store_explicit(&is_offered, 1, memory_order_relaxed);
  const int64_t before = unhang_py_now_ns();
  PyThreadState* state = PyEval_SaveThread();
  if (unhang_py_now_ns() - before > WAKING_NS) {
    const struct timespec limit = {.tv_nsec = HAND_OVER_NS};
    syscall(SYS_futex, &is_offered, FUTEX_WAIT_PRIVATE, 1, &limit, NULL, 0);
  }
  atomic_store_explicit(&is_offered, 0, memory_order_relaxed);
  PyEval_RestoreThread(state);
  *last_call_ns = unhang_py_now_ns();
}

int unhang_py_add_gil(PyObject* module) {
#ifdef Py_GIL_DISABLED
  if (!(is_gil_enabled = PyImport_ImportModuleAttrString("sys", "_is_gil_enabled"))) return -1;
  if (pthread_atfork(NULL, NULL, renew_process_lock) != 0) {
    PyErr_NoMemory();
    return -1;
  }
#endif
  PyObject* code = Py_CompileString("lambda: None", "<unhang>", Py_eval_input);
  PyObject* globals = code ? PyDict_New() : NULL;
  do_nothing = globals ? PyEval_EvalCode(code, globals, globals) : NULL;
  Py_XDECREF(globals);
  Py_XDECREF(code);
  return do_nothing ? 0 : -1;
}
