// Progress bars in a job of several ranks, and in a log.
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "harness.h"

static unhang_progress* new_bar(const char* label, uint64_t initial, uint64_t total) {
  const unhang_progress_options options = {
      .size = sizeof options, .label = label, .initial = initial, .total = total};
  unhang_progress* bar;
  CHECK_OK(unhang_progress_new(&options, &bar));
  return bar;
}

SCENARIO(bar_with_many_updates) {
  unhang_progress* bar = new_bar("epoch \x1b[2J1", 0, 1000000);
  for (int i = 0; i < 1000000; ++i) unhang_progress_add(bar, 1);

  // A named semaphore or a shared memory object would be mapped now.
  FILE* maps = fopen("/proc/self/maps", "r");
  for (char line[4096]; fgets(line, sizeof line, maps) != NULL;) {
    CHECK(strstr(line, " rw-s ") == NULL);
  }
  fclose(maps);
  unhang_progress_free(bar);
  check_nothing_is_alive();
  return 0;
}

SCENARIO(bar_after_a_resume) {
  unhang_progress* bar = new_bar("resumed", 900000, 1000000);
  usleep(200 * 1000);  // So that the true rate is 50 a second at most.
  unhang_progress_add(bar, 10);
  unhang_progress_free(bar);
  return 0;
}

TEST(a_bar_survives_a_reader_that_has_gone) {
  int ends[2];
  const int saved = dup(STDERR_FILENO);
  CHECK(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
  unhang_progress* bar = new_bar("unread", 0, 10);
  unhang_progress_add(bar, 10);
  const unhang_status status = unhang_progress_print("nobody reads this");
  unhang_progress_free(bar);
  dup2(saved, STDERR_FILENO);
  CHECK_OK(status);
}
