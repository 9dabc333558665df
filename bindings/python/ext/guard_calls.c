// Hands a probe's groups and calls to the core. Their shape is in unhang/_guard/probed.py.

#include "guard.h"

static int read_call(PyObject* given, unhang_call* call) {
  long long operation, number, state;
  unsigned long long bytes, doubts;
  const char *datatype, *site;
  int peer, tag;
  if (!PyArg_ParseTuple(given, "LLLiiKsKy", &operation, &number, &state, &peer, &tag, &bytes,
                        &datatype, &doubts, &site)) {
    return -1;
  }
  *call = (unhang_call){sizeof *call,
                        .operation = operation,
                        .state = state,
                        .peer = peer,
                        .tag = tag,
                        .bytes = bytes,
                        .doubts = doubts,
                        .number = number,
                        .site = *site ? site : NULL};
  memcpy(call->datatype, datatype, strnlen(datatype, sizeof call->datatype));
  return 0;
}

// The texts are borrowed from `given`.
static int add_group(unhang_probe* probe, PyObject* given) {
  const char *name, *members;
  long long entered, awaited, rank;
  unsigned long long doubts;
  Py_ssize_t length;
  PyObject* listed;
  if (!PyArg_ParseTuple(given, "sLLy#LKO!", &name, &entered, &awaited, &members, &length, &rank,
                        &doubts, &PyTuple_Type, &listed)) {
    return -1;
  }
  unhang_group group = {sizeof group,
                        .name = name,
                        .entered = entered,
                        .awaited = awaited,
                        .member_count = (size_t)length / sizeof *group.members,
                        .members = (const void*)members,
                        .rank = rank,
                        .doubts = doubts,
                        .call_count = (size_t)PyTuple_Size(listed)};
  unhang_call* calls = PyMem_Calloc(group.call_count + 1, sizeof *calls);
  int result = calls ? 0 : -1;
  for (size_t i = 0; result == 0 && i < group.call_count; i++) {
    result = read_call(PyTuple_GetItem(listed, (Py_ssize_t)i), &calls[i]);
  }
  group.calls = calls;
  if (result == 0) unhang_probe_add_group(probe, &group);
  PyMem_Free(calls);
  return result;
}

void unhang_py_add_groups(unhang_probe* probe, PyObject* groups) {
  for (Py_ssize_t i = 0; i < PyList_Size(groups); i++) {
    if (add_group(probe, PyList_GetItem(groups, i)) < 0) return;
  }
}

#define CONSTANT(name) {#name, name}

int unhang_py_add_guard_calls(PyObject* module) {
  static const struct {
    const char* name;
    long value;
  } constants[] = {
      CONSTANT(UNHANG_OP_OTHER),           CONSTANT(UNHANG_OP_SEND),
      CONSTANT(UNHANG_OP_RECEIVE),         CONSTANT(UNHANG_OP_BARRIER),
      CONSTANT(UNHANG_OP_BROADCAST),       CONSTANT(UNHANG_OP_ALL_REDUCE),
      CONSTANT(UNHANG_OP_REDUCE),          CONSTANT(UNHANG_OP_ALL_GATHER),
      CONSTANT(UNHANG_OP_GATHER),          CONSTANT(UNHANG_OP_SCATTER),
      CONSTANT(UNHANG_OP_REDUCE_SCATTER),  CONSTANT(UNHANG_OP_ALL_TO_ALL),
      CONSTANT(UNHANG_CALL_DONE),          CONSTANT(UNHANG_CALL_PENDING),
      CONSTANT(UNHANG_CALL_BLOCKED),       CONSTANT(UNHANG_DOUBT_INCOMPLETE),
      CONSTANT(UNHANG_DOUBT_OTHER_THREAD), CONSTANT(UNHANG_DOUBT_NOT_WAITED_FOR),
      CONSTANT(UNHANG_DOUBT_OWN_LIMIT),    CONSTANT(UNHANG_DOUBT_SHORT_TIMEOUT),
      CONSTANT(UNHANG_DOUBT_MAY_NOT_WAIT), CONSTANT(UNHANG_DOUBT_UNCOUNTED),
  };
  for (size_t i = 0; i < sizeof constants / sizeof *constants; i++) {
    if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0) return -1;
  }
  return 0;
}
