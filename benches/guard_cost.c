/* One rank's cost of a guard: guard_cost STEPS IDLE_SECONDS prints ns a step, threads, KiB, %
 * CPU and ns a recorded call. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unhang.h>
#include <unistd.h>

static double seconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

static long status_field(const char* name) {
  char line[256];
  long value = -1;
  FILE* status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status)) {
    if (!strncmp(line, name, strlen(name))) value = atol(line + strlen(name));
  }
  fclose(status);
  return value;
}

static double recorded_call_ns(long calls) {
  const unhang_group group = {.size = sizeof group, .name = "world", .member_count = 4};
  const unhang_call call = {.size = sizeof call,
                            .operation = UNHANG_OP_ALL_REDUCE,
                            .state = UNHANG_CALL_BLOCKED,
                            .bytes = 8,
                            .datatype = "float64"};
  unhang_recorder* recorder;
  if (unhang_recorder_new(&group, &recorder)) exit(1);
  const double start = seconds(CLOCK_THREAD_CPUTIME_ID);
  for (long made = 0; made < calls; made++) {
    uint64_t ticket;
    if (unhang_recorder_add(recorder, &call, &ticket)) exit(1);
    if (unhang_recorder_update(recorder, ticket, UNHANG_CALL_DONE, 0)) exit(1);
  }
  const double each = (seconds(CLOCK_THREAD_CPUTIME_ID) - start) / calls * 1e9;
  unhang_recorder_free(recorder);
  return each;
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const long steps = atol(argv[1]), threads = status_field("Threads:"),
             memory = status_field("RssAnon:");
  const double idle = atof(argv[2]);
  unhang_guard* guard;
  if (unhang_guard_new(NULL, &guard) || unhang_guard_lifeline(guard, 30000)) return 1;
  usleep(200000);

  double start = seconds(CLOCK_THREAD_CPUTIME_ID);
  for (long step = 0; step < steps; step++) {
    if (unhang_guard_step(guard) != UNHANG_OK) return 1;
  }
  const double step_ns = (seconds(CLOCK_THREAD_CPUTIME_ID) - start) / steps * 1e9;

  start = seconds(CLOCK_PROCESS_CPUTIME_ID);
  usleep(idle * 1e6);
  const double share = (seconds(CLOCK_PROCESS_CPUTIME_ID) - start) / idle * 100;
  printf("%f %ld %ld %f ", step_ns, status_field("Threads:") - threads,
         status_field("RssAnon:") - memory, share);
  printf("%f\n", recorded_call_ns(steps));
  return unhang_guard_finish(guard);
}
