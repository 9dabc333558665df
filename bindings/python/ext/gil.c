// Passes the GIL between a consumer and its workers without the delays that CPython would add: a
// sleep at each hand-over, and up to 5 ms while the holder runs Python.
//
// Everything here is a hint about timing, so relaxed atomics are enough.

#include "flow.h"

#include <sched.h>
#include <stdatomic.h>
#include <time.h>

enum {
  // A burst of ready items is through in this time, so that spinning beats sleeping.
  BURST_NS = 30000,
  // A consumer that was away for longer has been computing, perhaps with the GIL.
  AWAY_NS = 200000,
  // Dropping the GIL takes longer than this only when it has to wake a thread.
  WAKING_NS = 700,
  // How long a woken thread is given to take it.
  HAND_OVER_NS = 150000,
};

// When a thread last took the GIL here, or 0 if it has dropped it since.
static _Atomic int64_t taken_at;
static atomic_ulong turns;
static PyObject* do_nothing;

#define LOAD(variable) atomic_load_explicit(&(variable), memory_order_relaxed)
#define STORE(variable, value) atomic_store_explicit(&(variable), (value), memory_order_relaxed)

PyThreadState* unhang_py_drop_gil(void) {
  STORE(turns, LOAD(turns) + 1);
  PyThreadState* state = PyEval_SaveThread();
  STORE(taken_at, 0);
  return state;
}

void unhang_py_take_gil(PyThreadState* state) {
  while (unhang_py_now_ns() - LOAD(taken_at) < BURST_NS) sched_yield();
  PyEval_RestoreThread(state);
  STORE(taken_at, unhang_py_now_ns());
  STORE(turns, LOAD(turns) + 1);
}

// A source written in C never passes through the interpreter's loop, which is where a request for
// the GIL is answered. So go through it once for each tick of the coarse clock.
void unhang_py_breathe(long* last) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  if (now.tv_nsec == *last) return;
  *last = now.tv_nsec;
  Py_XDECREF(PyObject_CallNoArgs(do_nothing));
  PyErr_Clear();
}

void unhang_py_offer_gil(int64_t* last_call_ns) {
  const int64_t start = unhang_py_now_ns();
  const int64_t away = start - *last_call_ns;
  *last_call_ns = start;
  if (away < AWAY_NS) return;

  const unsigned long turn = LOAD(turns);
  PyThreadState* state = PyEval_SaveThread();
  if (unhang_py_now_ns() - start > WAKING_NS) {
    while (LOAD(turns) == turn && unhang_py_now_ns() - start < HAND_OVER_NS) sched_yield();
  }
  unhang_py_take_gil(state);
  *last_call_ns = unhang_py_now_ns();
}

int unhang_py_add_gil(PyObject* module) {
  PyObject* code = Py_CompileString("lambda: None", "<unhang>", Py_eval_input);
  PyObject* globals = code ? PyDict_New() : NULL;
  do_nothing = globals ? PyEval_EvalCode(code, globals, globals) : NULL;
  Py_XDECREF(globals);
  Py_XDECREF(code);
  return do_nothing ? 0 : -1;
}
