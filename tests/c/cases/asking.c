// unhang_ask: the answer in each form, its bad input, and that asking leaves nothing behind.
#include <string.h>

#include "harness.h"

TEST(a_guarded_process_can_ask_where_it_is) {
  static char text[1 << 16];
  unhang_guard* guard;
  unhang_answer* answer;
  size_t length = 0;
  CHECK_OK(unhang_guard_new(NULL, &guard));
  CHECK_OK(unhang_set_label("loading"));
  CHECK_OK(unhang_ask(NULL, &answer));
  CHECK_OK(unhang_guard_finish(guard));
  unhang_guard_free(guard);
  for (int32_t form = UNHANG_FORM_TEXT; form <= UNHANG_FORM_SVG; form++) {
    CHECK_OK(unhang_answer_write(answer, form, text, sizeof text, &length));
    CHECK(length == strlen(text));
    CHECK_CONTAINS(text, "loading");
  }
  CHECK_ERROR(unhang_answer_write(answer, 4, NULL, 0, NULL), UNHANG_INVALID, "form is 4");
  unhang_answer_free(answer);
}

TEST(asking_names_bad_input) {
  unhang_answer* answer;
  unhang_ask_options options = {.size = sizeof options, .pid = -1};
  CHECK_ERROR(unhang_ask(&options, &answer), UNHANG_INVALID, "pid is -1");
  options.pid = INT32_MAX;
  CHECK_ERROR(unhang_ask(&options, &answer), UNHANG_UNAVAILABLE, "no process 2147483647");
  CHECK(answer == NULL);
  options.native = 2;
  CHECK_ERROR(unhang_ask(&options, &answer), UNHANG_INVALID, "native is 2");
  CHECK_ERROR(unhang_ask(NULL, NULL), UNHANG_INVALID, "out");
  CHECK_ERROR(unhang_answer_write(NULL, 0, NULL, 0, NULL), UNHANG_INVALID, "answer");
  unhang_answer_free(NULL);
}
