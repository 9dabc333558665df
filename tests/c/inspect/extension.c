/* A library to be stuck in: in a call, or with STUCK_AT_LOAD in its constructor. */
#include <unistd.h>

static void inner(void) {
  int ends[2];
  char byte;
  if (pipe(ends) == 0 && read(ends[0], &byte, 1) < 0) _exit(1);  // inner
}

#ifdef STUCK_AT_LOAD
__attribute__((constructor))
#endif
void outer(void) {
  inner();  // outer
}
