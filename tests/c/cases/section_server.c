// The section server, asked from its own process. test_mpi.py has it between real groups of ranks.
#include <string.h>
#include <time.h>

#include "harness.h"

static unhang_section_server* start(char address[256]) {
  unhang_section_server* server;
  size_t length;
  CHECK_OK(unhang_section_server_new("lo", &server));
  CHECK_OK(unhang_section_server_address(server, address, 256, &length));
  CHECK(length == strlen(address) && strchr(address, ' ') == NULL);
  return server;
}

TEST(a_section_server_that_is_idle_or_gone_is_not_waited_for) {
  char own[256], idle[256], gone[256];
  unhang_section_server *asker = start(own), *other = start(idle);
  unhang_section_server_free(start(gone));
  CHECK_OK(unhang_section_server_wait(asker, (const char*[]){idle, gone}, 2));
  CHECK_OK(unhang_section_server_wait(asker, NULL, 0));
  unhang_section_server_free(other);
  unhang_section_server_free(asker);
}

TEST(a_section_server_is_waited_for_until_the_limit_of_a_section_that_needs_no_other_rank) {
  char own[256], busy[256];
  unhang_guard* guard;
  unhang_section *collective, *brief;
  struct timespec before, after;
  CHECK_OK(unhang_guard_new(NULL, &guard));
  unhang_section_server *asker = start(own), *other = start(busy);
  CHECK_OK(
      unhang_protect(3600000, UNHANG_PROTECT_COLLECTIVE | UNHANG_PROTECT_BACKGROUND, &collective));
  CHECK_OK(unhang_protect(1000, 0, &brief));
  clock_gettime(CLOCK_MONOTONIC, &before);
  CHECK_OK(unhang_section_server_wait(asker, (const char*[]){busy}, 1));
  clock_gettime(CLOCK_MONOTONIC, &after);
  CHECK(after.tv_sec > before.tv_sec);
  unhang_section_free(brief);
  unhang_section_free(collective);
  unhang_section_server_free(other);
  unhang_section_server_free(asker);
  CHECK_OK(unhang_guard_finish(guard));
  unhang_guard_free(guard);
}

TEST(a_section_server_names_bad_input) {
  char own[256];
  unhang_section_server *server = start(own), *refused;
  CHECK(unhang_section_server_new("no-such-interface", &refused) == UNHANG_UNAVAILABLE);
  CHECK_CONTAINS(unhang_last_error(), "no-such-interface");
  const char* const bad[] = {NULL, "", "1f", "1f,", "token,127.0.0.1:1", "1f,127.0.0.1"};
  for (size_t i = 0; i < sizeof bad / sizeof *bad; ++i) {
    CHECK(unhang_section_server_wait(server, &bad[i], 1) == UNHANG_INVALID);
    CHECK_CONTAINS(unhang_last_error(), "address");
  }
  CHECK(unhang_section_server_wait(server, NULL, 1) == UNHANG_INVALID);
  CHECK(unhang_section_server_wait(NULL, NULL, 0) == UNHANG_INVALID);
  unhang_section_server_free(server);
}
