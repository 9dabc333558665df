// The guard's callbacks into Python. They may come on any thread and at any time: once the
// interpreter has begun to shut down they do nothing, which is no failure of the job.

#include "guard.h"

static unhang_status call_hook(void* hooks, const char* name) {
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return UNHANG_OK;
  PyObject* result = PyObject_CallMethod(hooks, name, NULL);
  unhang_status status = result ? UNHANG_OK : unhang_py_fail();
  Py_XDECREF(result);
  unhang_py_leave(&visit);
  return status;
}

static unhang_status call_clean(void* hooks) { return call_hook(hooks, "clean"); }
static unhang_status call_abort(void* hooks) { return call_hook(hooks, "abort"); }
static unhang_status call_on_failure(void* hooks) { return call_hook(hooks, "on_failure"); }
static void call_flush(void* hooks) { call_hook(hooks, "flush"); }

static void call_probe(unhang_probe* probe, void* hooks) {
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return;
  long long collectives, waiting_for;
  PyObject* result = PyObject_CallMethod(hooks, "probe", NULL);
  if (result && PyArg_ParseTuple(result, "LL", &collectives, &waiting_for)) {
    probe->collectives = collectives;
    probe->waiting_for = waiting_for;
  }
  // A probe that fails has proved nothing, and must not harm the job.
  PyErr_Clear();
  Py_XDECREF(result);
  unhang_py_leave(&visit);
}

static bool has_hook(PyObject* hooks, const char* name) {
  PyObject* hook = PyObject_GetAttrString(hooks, name);
  bool present = hook && hook != Py_None;
  Py_XDECREF(hook);
  PyErr_Clear();
  return present;
}

void unhang_py_set_guard_hooks(unhang_guard_options* options, PyObject* hooks) {
  options->clean = has_hook(hooks, "clean") ? call_clean : NULL;
  options->abort = has_hook(hooks, "abort") ? call_abort : NULL;
  options->on_failure = has_hook(hooks, "on_failure") ? call_on_failure : NULL;
  options->probe = has_hook(hooks, "probe") ? call_probe : NULL;
  options->print_stacks = unhang_py_print_stacks;
  options->flush = call_flush;
  options->context = Py_NewRef(hooks);
  options->release_context = unhang_py_release;
}

static unhang_status publish(const char* card, void* source) {
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return unhang_py_too_late();
  PyObject* result = PyObject_CallMethod(source, "publish", "s", card);
  unhang_status status = result ? UNHANG_OK : unhang_py_fail();
  Py_XDECREF(result);
  unhang_py_leave(&visit);
  return status;
}

static unhang_status copy_card(PyObject* found, char* card, size_t capacity) {
  if (found == Py_None) return UNHANG_TIMEOUT;
  const char* text;
  Py_ssize_t length;
  if (!PyArg_Parse(found, "s#", &text, &length)) {
    PyErr_Format(PyExc_TypeError, "lookup() must return a card or None, not %R", Py_TYPE(found));
    return unhang_py_fail();
  }
  // Nothing that long was published, so it is something else that lay under the key.
  if ((size_t)length >= capacity) return UNHANG_TIMEOUT;
  memcpy(card, text, (size_t)length);
  card[length] = '\0';
  return UNHANG_OK;
}

static unhang_status lookup(int32_t rank, char* card, size_t capacity, void* source) {
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return UNHANG_TIMEOUT;
  PyObject* found = PyObject_CallMethod(source, "lookup", "i", (int)rank);
  unhang_status status = found ? copy_card(found, card, capacity) : unhang_py_fail();
  Py_XDECREF(found);
  unhang_py_leave(&visit);
  return status;
}

unhang_rendezvous unhang_py_rendezvous(PyObject* source) {
  return (unhang_rendezvous){
      .size = sizeof(unhang_rendezvous),
      .publish = publish,
      .lookup = lookup,
      .context = Py_NewRef(source),
      .release_context = unhang_py_release,
  };
}
