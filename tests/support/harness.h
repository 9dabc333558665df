// A tiny harness for C and C++. `program NAME` runs one case in a process of its own.
//
// A TEST passes by returning, with nothing left alive. A SCENARIO ends as it likes, and pytest
// judges its status and output. pytest finds both by reading the sources, and gives each a timeout.
#pragma once

#include <unhang.h>

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

void harness_add(const char* name, int (*run)(void), bool checks_leaks);
__attribute__((noreturn)) void harness_fail(const char* file, int line, const char* what);
void harness_expect(const char* file, int line, unhang_status got, unhang_status wanted);
void harness_contains(const char* file, int line, const char* text, const char* part);

// A count that threads add to and wait on.
typedef struct {
  int value;
} Counter;
void count(Counter* counter);
int counted(Counter* counter);
void await_count(Counter* counter, int least);
__attribute__((noreturn)) void block_for_ever(void);

int live_threads(void);
// Waits until every thread but the main one has gone, and checks that the census is empty.
void check_nothing_is_alive(void);
// Lets this many more threads start, and refuses the rest. -1 allows all.
void allow_threads(int how_many);
// Runs `body` in a forked child, which must return from it.
void in_child(void (*body)(void*), void* context);

#ifdef __cplusplus
}
#endif

#define SCENARIO(name)                                                                           \
  static int name(void);                                                                         \
  __attribute__((constructor)) static void add_##name(void) { harness_add(#name, name, false); } \
  static int name(void)

#define TEST(name)                                            \
  static void name(void);                                     \
  static int run_##name(void) { return name(), 0; }           \
  __attribute__((constructor)) static void add_##name(void) { \
    harness_add(#name, run_##name, true);                     \
  }                                                           \
  static void name(void)

#define CHECK(...) ((__VA_ARGS__) ? (void)0 : harness_fail(__FILE__, __LINE__, #__VA_ARGS__))
#define CHECK_STATUS(call, wanted) harness_expect(__FILE__, __LINE__, call, wanted)
#define CHECK_OK(call) CHECK_STATUS(call, UNHANG_OK)
#define CHECK_CONTAINS(text, part) harness_contains(__FILE__, __LINE__, text, part)
// The call gives this status, with a message that has `part` in it.
#define CHECK_ERROR(call, wanted, part) \
  (CHECK_STATUS(call, wanted), CHECK_CONTAINS(unhang_last_error(), part))
