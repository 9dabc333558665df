// libunhang-run.so, which `unhang run` has the loader put into a program. It enters the guard
// before main, and first takes itself out of the environment, so that no child inherits it.

#include <stdio.h>
#include <string.h>
#include <unhang.h>
#include <unistd.h>

// A program that links an earlier libunhang keeps that one, and runs as it always has.
#pragma weak unhang_guard_process
#pragma weak unhang_mpi_interpose

extern char** environ;

static int is_guarding;

static char** entry_of(const char* name, size_t length) {
  char** entry = environ;
  while (*entry && (strncmp(*entry, name, length) != 0 || (*entry)[length] != '=')) entry++;
  return entry;
}

static void drop(char** entry) {
  for (; *entry; entry++) entry[0] = entry[1];
}

// `saved` holds the whole entry that the variable had, or nothing. The array is edited in place, as
// main is given it too, and a shell has a setenv of its own.
static int restore(const char* saved) {
  const char* const name = saved + strlen("_UNHANG_");
  char** const kept = entry_of(saved, strlen(saved));
  if (!*kept) return 0;
  char* const earlier = *kept + strlen(saved) + 1;
  drop(kept);
  char** const entry = entry_of(name, strlen(name));
  if (*entry && *earlier) *entry = earlier;
  if (!*earlier) drop(entry);
  return 1;
}

__attribute__((constructor)) static void enter(void) {
  restore("_UNHANG_LD_LIBRARY_PATH");
  if (!restore("_UNHANG_LD_PRELOAD") || !unhang_guard_process) return;
  if (unhang_guard_process(UNHANG_PROCESS_UNLESS_LINKED) != UNHANG_OK) {
    fprintf(stderr, "unhang run: %s\n", unhang_last_error());
    _exit(2);
  }
  is_guarding = 1;
}

// The start-up code of every library calls this profiler's hook, if there is one, once the library
// is relocated and before its constructors. Wrapping dlopen instead would change where that
// searches.
void __gmon_start__(void) {
  if (is_guarding) unhang_mpi_interpose();
}
