// What the guard's files share.
#ifndef UNHANG_PY_GUARD_H
#define UNHANG_PY_GUARD_H

#include "native.h"

// guard.c. A handle is ended once: claim it, and if that succeeds, close it when done.

bool unhang_py_claim_handle(PyObject* handle);
// Whether the core took the failure. It raises nothing.
bool unhang_py_fail_handle(PyObject* handle, const unhang_failure* failure);
// Leaves a pending exception as it is.
void unhang_py_close_handle(PyObject* handle);

// An "O&" converter from None, or bytes that the caller keeps alive.
int unhang_py_text(PyObject* value, void* out);

// guard_calls.c

// Lists what a Python probe returned. It may leave an exception.
void unhang_py_add_groups(unhang_probe* probe, PyObject* groups);

// guard_failure.c

int unhang_py_add_guard_failure(PyObject* module);

// guard_hooks.c. Each takes a reference to its object, for the core to release.

// `hooks` has listed, a tuple of (kind, function), probe (which may be None), stacks and flush.
// `options` comes to point into `listed`. It gives -1, and takes nothing, for an exception.
enum { UNHANG_PY_MOST_HOOKS = 8 };
int unhang_py_set_guard_hooks(unhang_guard_options* options, PyObject* hooks,
                              unhang_hook listed[UNHANG_PY_MOST_HOOKS]);
// `source` has publish(card) and lookup(rank).
unhang_rendezvous unhang_py_rendezvous(PyObject* source);

// guard_stacks.c

// Needs no GIL, and does not wait long for it.
void unhang_py_print_stacks(int32_t exiting, void* hooks);
int unhang_py_add_guard_stacks(PyObject* module);

#endif  // UNHANG_PY_GUARD_H
