// Parks a thread that CPython ends at shutdown, before any of its frames is unwound.
//
// Before 3.13.8, a thread that wants the GIL then is ended with pthread_exit. Unwinding that
// through Rust, or through a C++ extension's destructors, aborts the process. The C library unwinds
// only the frames that lie below a clean-up handler, so the handler is pushed from a stack of its
// own, which has none. A longjmp, as in libjpeg, leaves such a handler in place.

// With -fexceptions, pthread_cleanup_push would rely on unwinding.
#undef __EXCEPTIONS

#include "parking.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <ucontext.h>
#include <unistd.h>

struct Parking {
  ucontext_t thread, handler;
  char stack[64 * 1024];
};

// makecontext cannot pass a pointer.
static _Thread_local Parking* arming;

static void park(void* unused) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, NULL);
  for (;;) pause();
}

static void hold_handler(void) {
  pthread_cleanup_push(park, NULL);
  swapcontext(&arming->handler, &arming->thread);
  pthread_cleanup_pop(0);
}

Parking* unhang_py_arm_parking(void) {
  arming = malloc(sizeof *arming);
  if (!arming) return NULL;
  getcontext(&arming->handler);
  arming->handler.uc_stack = (stack_t){.ss_sp = arming->stack, .ss_size = sizeof arming->stack};
  arming->handler.uc_link = &arming->thread;
  makecontext(&arming->handler, hold_handler, 0);
  swapcontext(&arming->thread, &arming->handler);
  return arming;
}

void unhang_py_disarm_parking(Parking* parking) {
  if (parking) swapcontext(&parking->thread, &parking->handler);
  free(parking);
}
