// What the guard's files share: the callbacks that the core is given.
#ifndef UNHANG_PY_GUARD_H
#define UNHANG_PY_GUARD_H

#include "native.h"

// guard_hooks.c. Each takes a reference to its object, for the core to release.

// `hooks` has clean, abort, on_failure and probe (each may be None), stacks and flush.
void unhang_py_set_guard_hooks(unhang_guard_options* options, PyObject* hooks);
// `source` has publish(card) and lookup(rank).
unhang_rendezvous unhang_py_rendezvous(PyObject* source);

// guard_stacks.c

// Needs no GIL, and does not wait long for it.
void unhang_py_print_stacks(int32_t exiting, void* hooks);
int unhang_py_add_guard_stacks(PyObject* module);

#endif  // UNHANG_PY_GUARD_H
