/* The native methods of Recovers.java. They use none of their arguments, and so need no jni.h. */
#include <unhang.h>

static unhang_guard* guard;

int Java_Recovers_enter(void) {
  return unhang_guard_new(NULL, &guard) || unhang_guard_lifeline(guard, 30000);
}

int Java_Recovers_finish(void) { return unhang_guard_finish(guard); }
