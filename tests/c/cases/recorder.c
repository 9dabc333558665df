// A recorder refuses what it cannot record, and says which argument was wrong.
#include "items.h"

#define REFUSED(call, part) CHECK_ERROR(call, UNHANG_INVALID, part)

TEST(a_recorder_refuses_a_bad_group) {
  unhang_recorder* recorder;
  const int32_t twice[] = {3, 5, 3};
  unhang_group group = {.size = sizeof group, .name = "world"};
  REFUSED(unhang_recorder_new(NULL, &recorder), "group");
  REFUSED(unhang_recorder_new(&group, &recorder), "member_count is 0");
  group.member_count = 3, group.rank = 3;
  REFUSED(unhang_recorder_new(&group, &recorder), "rank is 3");
  group.rank = 0, group.members = twice;
  REFUSED(unhang_recorder_new(&group, &recorder), "members has 3");
  group.members = NULL, group.entered = 1;
  REFUSED(unhang_recorder_new(&group, &recorder), "entered");
  CHECK(recorder == NULL);
}

TEST(a_recorder_refuses_a_bad_call_and_a_used_ticket) {
  unhang_recorder* recorder;
  uint64_t first, second;
  const unhang_group group = {.size = sizeof group, .name = "world", .member_count = 2};
  unhang_call call = {.size = sizeof call, .operation = 99, .state = UNHANG_CALL_BLOCKED};
  CHECK(unhang_recorder_new(&group, &recorder) == UNHANG_OK);
  REFUSED(unhang_recorder_add(recorder, NULL, &first), "call");
  REFUSED(unhang_recorder_add(recorder, &call, &first), "operation is 99");
  call.operation = UNHANG_OP_SEND, call.peer = UNHANG_UNKNOWN;
  REFUSED(unhang_recorder_add(recorder, &call, &first), "peer is -1");
  REFUSED(unhang_recorder_update(recorder, first, UNHANG_CALL_DONE, 0), "ticket");
  REFUSED(unhang_recorder_doubt(recorder, 1 << 20), "doubts");

  call.peer = 1;
  CHECK(unhang_recorder_add(recorder, &call, &first) == UNHANG_OK);
  REFUSED(unhang_recorder_update(recorder, first, 3, 0), "state is 3");
  CHECK(unhang_recorder_update(recorder, first, UNHANG_CALL_DONE, 0) == UNHANG_OK);
  CHECK(unhang_recorder_add(recorder, &call, &second) == UNHANG_OK);
  REFUSED(unhang_recorder_update(recorder, first, UNHANG_CALL_DONE, 0), "ticket");
  CHECK(unhang_recorder_update(recorder, second, UNHANG_CALL_DONE, 0) == UNHANG_OK);
  unhang_recorder_free(recorder);
}
