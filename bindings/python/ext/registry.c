// The process-wide calls: the census, cancelling everything, and the waits at exit.

#include "flow.h"

PyObject* unhang_py_stats(const unhang_stats* s) {
  typedef unsigned long long count;
  PyObject* name = PyUnicode_DecodeUTF8(s->name, strnlen(s->name, sizeof s->name), "replace");
  return Py_BuildValue("NssdKKKKddKKKK", name, unhang_kind_name(s->kind),
                       unhang_state_name(s->state), s->age_ns / 1e9, (count)s->capacity,
                       (count)s->queued, (count)s->produced, (count)s->consumed,
                       s->producer_wait_ns / 1e9, s->consumer_wait_ns / 1e9, (count)s->threads,
                       (count)s->pinned_bytes, (count)s->device_bytes, (count)s->id);
}

static PyObject* census(PyObject* module, PyObject* unused) {
  unhang_census* snapshot;
  unhang_status status = unhang_census_new(&snapshot);
  if (status != UNHANG_OK) return unhang_py_raise(status);
  const size_t count = unhang_census_count(snapshot);
  PyObject* rows = PyList_New(0);
  for (size_t i = 0; rows && i < count; i++) {
    unhang_stats stats = {.size = sizeof stats};
    status = unhang_census_get(snapshot, i, &stats);
    PyObject* row = status == UNHANG_OK ? unhang_py_stats(&stats) : unhang_py_raise(status);
    if (!row || PyList_Append(rows, row) < 0) Py_CLEAR(rows);
    Py_XDECREF(row);
  }
  unhang_census_free(snapshot);
  return rows;
}

static PyObject* cancel_all(PyObject* module, PyObject* unused) {
  return unhang_py_none_or_raise(unhang_cancel_all());
}

static PyObject* cancel_read_ahead(PyObject* module, PyObject* unused) {
  return unhang_py_none_or_raise(unhang_cancel_read_ahead());
}

static unhang_status try_jobs(void* unused, int64_t timeout_ms) {
  return unhang_wait_for_jobs(timeout_ms);
}

// Returns whether they were done in time.
static PyObject* wait_for_jobs(PyObject* module, PyObject* timeout) {
  int64_t timeout_ms;
  if (!unhang_py_timeout(timeout, &timeout_ms)) return NULL;
  unhang_status status = unhang_py_wait(try_jobs, NULL, timeout_ms);
  const bool has_answer = status == UNHANG_OK || status == UNHANG_TIMEOUT;
  return has_answer ? PyBool_FromLong(status == UNHANG_OK) : unhang_py_raise(status);
}

static unhang_status try_finish(void* unused, int64_t timeout_ms) {
  return unhang_finish_jobs(timeout_ms);
}

static PyObject* finish_jobs(PyObject* module, PyObject* unused) {
  return unhang_py_none_or_raise(unhang_py_wait(try_finish, NULL, UNHANG_FOREVER));
}

static unhang_status try_threads(void* unused, int64_t timeout_ms) {
  return unhang_wait_for_threads(timeout_ms);
}

static PyObject* wait_for_threads(PyObject* module, PyObject* timeout) {
  int64_t timeout_ms;
  if (!unhang_py_timeout(timeout, &timeout_ms)) return NULL;
  return unhang_py_none_or_raise(unhang_py_wait(try_threads, NULL, timeout_ms));
}

static PyObject* cancelled(PyObject* module, PyObject* unused) {
  return PyBool_FromLong(unhang_cancelled());
}

static PyObject* worker_index(PyObject* module, PyObject* unused) {
  const int64_t index = unhang_worker_index();
  return index < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(index);
}

static PyMethodDef functions[] = {
    {"census", census, METH_NOARGS, NULL},
    {"cancel_all", cancel_all, METH_NOARGS, NULL},
    {"cancel_read_ahead", cancel_read_ahead, METH_NOARGS, NULL},
    {"wait_for_jobs", wait_for_jobs, METH_O, NULL},
    {"finish_jobs", finish_jobs, METH_NOARGS, NULL},
    {"wait_for_threads", wait_for_threads, METH_O, NULL},
    {"cancelled", cancelled, METH_NOARGS, NULL},
    {"worker_index", worker_index, METH_NOARGS, NULL},
    {0},
};

int unhang_py_add_registry(PyObject* module) { return PyModule_AddFunctions(module, functions); }
