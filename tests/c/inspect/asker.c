/* Once loaded, answers each line "NATIVE TIMEOUT_MS" on stdin with a snapshot on stdout, from a
 * thread that needs neither the GIL nor stdio. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unhang.h>
#include <unistd.h>

static char answer[64 << 20];

static void* serve(void* unused) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, NULL);
  for (char line[64] = ""; read(0, line, sizeof line - 1) > 0;) {
    int native, timeout_ms;
    size_t length;
    if (sscanf(line, "%d %d", &native, &timeout_ms) != 2) abort();
    if (unhang_inspect(native, timeout_ms, answer, sizeof answer, &length) != UNHANG_OK) abort();
    answer[length++] = '\n';
    for (size_t done = 0; done < length;) done += (size_t)write(1, answer + done, length - done);
  }
  return unused;
}

__attribute__((constructor)) static void start(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, serve, NULL);
  pthread_setname_np(thread, "asker");
  if (write(1, "ready\n", 6) != 6) abort();
}
