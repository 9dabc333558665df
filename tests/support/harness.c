// See harness.h.
#define _GNU_SOURCE
#include "harness.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

// Not a status that unhang or a sanitizer gives.
enum { CHECK_FAILED = 99 };

static struct {
  const char* name;
  int (*run)(void);
  bool checks_leaks;
} cases[256];
static size_t case_count;

void harness_add(const char* name, int (*run)(void), bool checks_leaks) {
  CHECK(case_count < sizeof cases / sizeof *cases);
  cases[case_count].name = name;
  cases[case_count].run = run;
  cases[case_count++].checks_leaks = checks_leaks;
}

void harness_fail(const char* file, int line, const char* what) {
  fprintf(stderr, "%s:%d: check failed: %s\n", file, line, what);
  _exit(CHECK_FAILED);
}

void harness_expect(const char* file, int line, unhang_status got, unhang_status wanted) {
  if (got == wanted) return;
  fprintf(stderr, "last error: %s\n", unhang_last_error());
  fprintf(stderr, "got %s\n", unhang_status_name(got));
  harness_fail(file, line, unhang_status_name(wanted));
}

void harness_contains(const char* file, int line, const char* text, const char* part) {
  if (strstr(text, part) != NULL) return;
  fprintf(stderr, "the text is: %s\n", text);
  harness_fail(file, line, part);
}

void count(Counter* counter) {
  __atomic_add_fetch(&counter->value, 1, __ATOMIC_SEQ_CST);
  syscall(SYS_futex, &counter->value, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

int counted(Counter* counter) { return __atomic_load_n(&counter->value, __ATOMIC_SEQ_CST); }

void await_count(Counter* counter, int least) {
  for (int seen; (seen = counted(counter)) < least;) {
    syscall(SYS_futex, &counter->value, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
  }
}

void block_for_ever(void) {
  for (;;) pause();
}

// An emulator has a thread of its own.
static int foreign_threads;

int live_threads(void) {
  DIR* tasks = opendir("/proc/self/task");
  CHECK(tasks != NULL);
  int threads = 0;
  for (struct dirent* entry; (entry = readdir(tasks)) != NULL;) threads += entry->d_name[0] != '.';
  closedir(tasks);
  return threads - foreign_threads;
}

__attribute__((constructor)) static void count_foreign_threads(void) {
  if (getenv("TEST_EMULATOR") != NULL) foreign_threads = live_threads() - 1;
}

void check_nothing_is_alive(void) {
  CHECK_OK(unhang_wait_for_threads(10000));
  // The kernel's list of threads can only be polled.
  for (int tries = 0; live_threads() > 1 && tries < 10000; ++tries) usleep(1000);
  unhang_census* census;
  CHECK_OK(unhang_census_new(&census));
  if (unhang_census_count(census) != 0) {
    char json[4096];
    size_t length;
    unhang_census_json(census, json, sizeof json, &length);
    harness_fail(__FILE__, __LINE__, json);
  }
  unhang_census_free(census);
  CHECK(live_threads() == 1);
}

static int threads_allowed = -1;

void allow_threads(int how_many) { __atomic_store_n(&threads_allowed, how_many, __ATOMIC_SEQ_CST); }

// Stands before the C library's, as root is not held to RLIMIT_NPROC.
int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*),
                   void* argument) {
  const int allowed = __atomic_load_n(&threads_allowed, __ATOMIC_SEQ_CST);
  if (allowed == 0) return EAGAIN;
  if (allowed > 0) allow_threads(allowed - 1);
  __typeof__(pthread_create)* real;
  *(void**)&real = dlsym(RTLD_NEXT, "pthread_create");
  return real(thread, attributes, run, argument);
}

void in_child(void (*body)(void*), void* context) {
  const pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    body(context);
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child);
  CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 0);
}

int main(int argc, char** argv) {
  for (size_t i = 0; argc == 2 && i < case_count; ++i) {
    if (strcmp(cases[i].name, argv[1]) != 0) continue;
    const int status = cases[i].run();
    if (cases[i].checks_leaks) check_nothing_is_alive();
    return status;
  }
  harness_fail(__FILE__, __LINE__, "give the name of one case");
}
