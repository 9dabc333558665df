// _native.Pool: one handle of the library's pool. Futures and jobs are in _flow/pool.py.

#include "flow.h"

typedef struct {
  PyObject ob_base;
  unhang_pool* pool;
} Pool;

static PyTypeObject* pool_type;

unhang_pool* unhang_py_pool_handle(PyObject* pool) {
  if (Py_TYPE(pool) == pool_type) return ((Pool*)pool)->pool;
  PyErr_Format(PyExc_TypeError, "expected a native pool, not %R", pool);
  return NULL;
}

static PyObject* pool_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  Py_ssize_t workers;
  const char* name;
  PyObject* setup;
  int cancel_on_failure;
  if (!PyArg_ParseTuple(args, "nyOp", &workers, &name, &setup, &cancel_on_failure)) return NULL;
  Pool* self = (Pool*)PyType_GenericAlloc(type, 0);
  unhang_thread_hooks hooks;
  if (!self || !unhang_py_thread_hooks(setup, &hooks)) {
    Py_XDECREF((PyObject*)self);
    return NULL;
  }
  const unhang_pool_options options = {.size = sizeof options,
                                       .workers = (size_t)workers,
                                       .name = name,
                                       .hooks = &hooks,
                                       .stop_timeout_ms = UNHANG_ZERO,
                                       .flags = cancel_on_failure ? UNHANG_CANCEL_ON_FAILURE : 0};
  PyThreadState* state = unhang_py_drop_gil();
  unhang_status status = unhang_pool_new(&options, &self->pool);
  PyEval_RestoreThread(state);
  if (status == UNHANG_OK) return (PyObject*)self;
  unhang_py_raise(status);
  hooks.release_context(hooks.context);
  Py_DECREF((PyObject*)self);
  return NULL;
}

// A job gives its outcome to its future, so what is left to raise has nowhere to go.
static bool call_job(PyObject* job, const char* method, bool is_last) {
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return false;
  PyObject* result = PyObject_CallMethod(job, method, NULL);
  if (!result) PyErr_WriteUnraisable(job);
  Py_XDECREF(result);
  if (is_last) Py_DECREF(job);
  unhang_py_leave(&visit);
  return true;
}

static unhang_status run_job(void* job) {
  return call_job(job, "run", false) ? UNHANG_OK : unhang_py_too_late();
}

static void release_job(void* job) { call_job(job, "release", true); }

static PyObject* pool_submit(Pool* self, PyObject* job) {
  UNHANG_PY_LOCK_PROCESS();  // against refuse_callbacks
  if (unhang_py_refuses_callbacks()) {
    return unhang_py_raise_named("Closed",
                                 "cannot schedule new futures after interpreter shutdown");
  }
  unhang_status status = unhang_pool_submit(self->pool, run_job, Py_NewRef(job), release_job, NULL);
  if (status != UNHANG_OK) Py_DECREF(job);
  return unhang_py_none_or_raise(status);
}

static PyObject* pool_close(Pool* self, PyObject* unused) {
  return unhang_py_none_or_raise(unhang_pool_close(self->pool));
}

static unhang_status try_wait(void* pool, int64_t timeout_ms) {
  return unhang_pool_wait(pool, timeout_ms);
}

static PyObject* pool_wait(Pool* self, PyObject* unused) {
  return unhang_py_none_or_raise(unhang_py_wait(try_wait, self->pool, UNHANG_FOREVER));
}

static PyObject* pool_stats(Pool* self, PyObject* unused) {
  unhang_stats stats = {.size = sizeof stats};
  unhang_status status = unhang_pool_stats(self->pool, &stats);
  return status == UNHANG_OK ? unhang_py_stats(&stats) : unhang_py_raise(status);
}

static void pool_dealloc(Pool* self) {
  PyObject *type, *pending, *traceback;
  PyErr_Fetch(&type, &pending, &traceback);
  // Idle threads are gone by the time this returns. Busy ones finish their jobs in their own time.
  const bool is_idle = self->pool && unhang_pool_wait(self->pool, 0) == UNHANG_OK;
  if (is_idle && unhang_pool_close(self->pool) == UNHANG_OK) {
    unhang_py_wait_briefly(try_wait, self->pool);
  }
  unhang_pool_free(self->pool);
  PyErr_Restore(type, pending, traceback);
  unhang_py_free_object((PyObject*)self);
}

static PyMethodDef methods[] = {
    {"submit", UNHANG_PY_METHOD(pool_submit), METH_O, NULL},
    {"close", UNHANG_PY_METHOD(pool_close), METH_NOARGS, NULL},
    {"wait", UNHANG_PY_METHOD(pool_wait), METH_NOARGS, NULL},
    {"stats", UNHANG_PY_METHOD(pool_stats), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, pool_new},
    {Py_tp_methods, methods},
    {Py_tp_dealloc, pool_dealloc},
    {0},
};

static PyType_Spec spec = {
    .name = "unhang._native.Pool",
    .basicsize = sizeof(Pool),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};

int unhang_py_add_pool(PyObject* module) {
  pool_type = unhang_py_add_type(module, &spec);
  return pool_type ? 0 : -1;
}
