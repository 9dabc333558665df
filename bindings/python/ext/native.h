// What every file of unhang._native shares. Include it first.
//
// A function here needs the GIL unless its comment says otherwise. In a free-threaded Python, "the
// GIL" is the thread's attachment, which excludes nobody: see Locks. A part adds its types and
// functions to the module by defining `int unhang_py_add_PART(PyObject* module)`; see module.c.
#ifndef UNHANG_PY_NATIVE_H
#define UNHANG_PY_NATIVE_H

#include <pyconfig.h>

// A free-threaded Python has no limited API, so it gets a build of its own.
#if !defined(Py_LIMITED_API) && !defined(Py_GIL_DISABLED)
#define Py_LIMITED_API 0x030A0000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "unhang.h"

// Headers from 3.12 on return these without a reference, which 3.10 and 3.11 still count.
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)

// For a PyMethodDef whose function is not a plain PyCFunction.
#define UNHANG_PY_METHOD(function) ((PyCFunction)(void (*)(void))(function))

// ---- Locks (gil.c): what stands in for the GIL in a free-threaded Python ----
//
// State that changes after construction is atomic, or is touched only under one of these. Each
// lasts to the end of its block. Like the GIL, it is let go whenever the thread waits, which any
// call of Python code may do, so it cannot deadlock. Where there is always a GIL it is nothing.
//
//   UNHANG_PY_LOCK(object)            the object's own lock
//   UNHANG_PY_LOCK_PROCESS()          one for the whole process, which a fork renews
//   UNHANG_PY_LOCK_UNLESS_FORKED(it)  the first, or the second if `it->forks` says that `it` is
//                                     inherited, as its lock may be a vanished thread's

#ifdef Py_GIL_DISABLED
#if PY_VERSION_HEX < 0x030E0000
#error "unhang needs 3.14 or later of a free-threaded Python"
#endif
extern PyMutex unhang_py_process_lock;
#define UNHANG_PY_HOLD(mutex)                                             \
  __attribute__((cleanup(PyCriticalSection_End))) PyCriticalSection held; \
  PyCriticalSection_BeginMutex(&held, mutex)
#else
#define UNHANG_PY_HOLD(mutex) (void)0
#endif
#define UNHANG_PY_LOCK(object) UNHANG_PY_HOLD(&((PyObject*)(object))->ob_mutex)
#define UNHANG_PY_LOCK_PROCESS() UNHANG_PY_HOLD(&unhang_py_process_lock)
#define UNHANG_PY_LOCK_UNLESS_FORKED(it)                                       \
  UNHANG_PY_HOLD((it)->forks == unhang_py_forks ? &((PyObject*)(it))->ob_mutex \
                                                : &unhang_py_process_lock)

// Whether threads take turns now. A free-threaded Python starts to, for good, when it imports an
// extension that needs the GIL. Only speed may depend on the answer.
bool unhang_py_has_gil(void);

// ---- Callbacks (callbacks.c): how the library gets into Python ----
//
//   unhang_py_visit visit;
//   if (!unhang_py_enter(&visit)) return unhang_py_too_late();
//   ... use Python ...
//   unhang_py_leave(&visit);
//
// Any thread may enter, with or without the GIL, and visits nest. After the last atexit handler
// (_exit.py has the order) callbacks are refused, except on threads that Python still
// runs, and whoever is refused must touch no object: it leaks what it would have released. A thread
// that is inside when the interpreter ends is parked for ever, so it never unwinds through Rust.

typedef struct {
  PyGILState_STATE state;
  bool keeps_gil;
  bool owns_thread_state;
} unhang_py_visit;

bool unhang_py_enter(unhang_py_visit* visit);
void unhang_py_leave(unhang_py_visit* visit);
// The failure for a callback that was refused. Needs no GIL.
unhang_status unhang_py_too_late(void);
// Needs no GIL. Once it is true, a destructor must not wait for a worker.
bool unhang_py_refuses_callbacks(void);
// A context's release function: drops one reference to a PyObject. Any thread, no GIL needed.
void unhang_py_release(void* object);

// ---- Errors (errors.c) ----

// Raises what `status` and this thread's last error stand for, and returns NULL:
//   an exception that unhang_py_fail sent      that same object, with its traceback
//   the job's failure                          PeerFailed
//   INVALID, TIMEOUT                           ValueError, TimeoutError
//   CANCELLED                                  Cancelled
//   CLOSED, UNAVAILABLE, EXHAUSTED, FORKED, CYCLE   the class of that name in _errors.py
//   UNHANG_PY_RAISED                           leaves the pending exception as it is
//   any other                                  unhang.Error
PyObject* unhang_py_raise(unhang_status status);
// None for UNHANG_OK, else unhang_py_raise(status).
PyObject* unhang_py_none_or_raise(unhang_status status);
// Raises the class `name` of _errors.py, and returns NULL.
PyObject* unhang_py_raise_named(const char* name, const char* message);
// Takes the pending exception, as an object that holds its traceback.
PyObject* unhang_py_take_exception(void);
// Makes `exception` the pending one, unchanged, and returns NULL. Steals the reference.
PyObject* unhang_py_restore_exception(PyObject* exception);
// Moves the pending exception into this thread's last error, and returns UNHANG_FAILED for a
// callback to pass on. It travels as the detail of kind "python".
unhang_status unhang_py_fail(void);
// The same for an exception that the caller keeps alive for as long as the failure lasts.
unhang_status unhang_py_fail_borrowed(PyObject* exception);

// ---- Waiting (wait.c) ----

// Not one of the library's statuses: a Python exception is pending.
#define UNHANG_PY_RAISED (-1)

typedef unhang_status (*unhang_py_attempt)(void* argument, int64_t timeout_ms);

// Calls `attempt` without the GIL, at most 50 ms at a time, until it gives anything but
// UNHANG_TIMEOUT or the time is up. Between slices it runs signal handlers, and gives
// UNHANG_PY_RAISED if one raised, or if the caller is a worker whose own work was cancelled. Try
// with a timeout of 0 first, with the GIL, where that is likely to succeed.
unhang_status unhang_py_wait(unhang_py_attempt attempt, void* argument, int64_t timeout_ms);
// An "O&" converter from seconds, or None for no limit, to int64_t milliseconds, rounded up.
int unhang_py_timeout(PyObject* seconds, void* milliseconds);
// The monotonic clock. Needs no GIL.
int64_t unhang_py_now_ns(void);

// ---- Odds and ends (module.c) ----

// Makes a heap type and adds it to the module. The result is borrowed and lasts for ever.
PyTypeObject* unhang_py_add_type(PyObject* module, PyType_Spec* spec);
// A new object, which whatever thread drops it last frees at once. A free-threaded Python leaves
// any other to the thread that made it, which may be blocked.
PyObject* unhang_py_new_shared(PyTypeObject* type);
// The end of a heap type's tp_dealloc.
void unhang_py_free_object(PyObject* self);
// `text` as UTF-8 in a new bytes object, with NULs and lone surrogates escaped.
PyObject* unhang_py_utf8(PyObject* text);

#endif  // UNHANG_PY_NATIVE_H
