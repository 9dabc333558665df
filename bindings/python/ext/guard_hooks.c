// The guard's callbacks into Python. They may come on any thread and at any time: once the
// interpreter has begun to shut down they do nothing, which is no failure of the job.

#include "guard.h"

// Calls `object`, or its method of that name.
static unhang_status call(void* object, const char* method) {
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return UNHANG_OK;
  PyObject* result =
      method ? PyObject_CallMethod(object, method, NULL) : PyObject_CallNoArgs(object);
  unhang_status status = result ? UNHANG_OK : unhang_py_fail();
  Py_XDECREF(result);
  unhang_py_leave(&visit);
  return status;
}

static unhang_status call_hook(void* function) { return call(function, NULL); }
static void call_flush(void* hooks) { call(hooks, "flush"); }

static void call_probe(unhang_probe* probe, void* hooks) {
  unhang_py_visit visit;
  if (!unhang_py_enter(&visit)) return;
  long long collectives;
  PyObject* groups;
  PyObject* result = PyObject_CallMethod(hooks, "probe", "i", probe->wants_groups != 0);
  if (result && PyArg_ParseTuple(result, "LO!", &collectives, &PyList_Type, &groups)) {
    probe->collectives = collectives;
    unhang_py_add_groups(probe, groups);
  }
  // A probe that fails has proved nothing, and must not harm the job.
  PyErr_Clear();
  Py_XDECREF(result);
  unhang_py_leave(&visit);
}

// The functions are borrowed from `tuple`. To the core, the same object is the same hook.
static Py_ssize_t list_hooks(PyObject* tuple, unhang_hook* listed) {
  Py_ssize_t count = PyTuple_Size(tuple);
  if (count > UNHANG_PY_MOST_HOOKS) {
    PyErr_SetString(PyExc_SystemError, "too many hooks");
    return -1;
  }
  for (Py_ssize_t i = 0; i < count; i++) {
    long long kind;
    PyObject* function;
    if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, i), "LO", &kind, &function)) return -1;
    listed[i] = (unhang_hook){.kind = kind, .run = call_hook, .context = function};
  }
  return count;
}

int unhang_py_set_guard_hooks(unhang_guard_options* options, PyObject* hooks,
                              unhang_hook listed[UNHANG_PY_MOST_HOOKS]) {
  PyObject* probe = PyObject_GetAttrString(hooks, "probe");
  PyObject* tuple = probe ? PyObject_GetAttrString(hooks, "listed") : NULL;
  Py_ssize_t count = tuple ? list_hooks(tuple, listed) : -1;
  options->probe = probe != Py_None ? call_probe : NULL;
  Py_XDECREF(tuple);
  Py_XDECREF(probe);
  if (count < 0) return -1;
  options->hooks = listed;
  options->hook_count = (size_t)count;
  options->print_stacks = unhang_py_print_stacks;
  options->flags |= UNHANG_GUARD_NO_STALL_STACKS;
  options->flush = call_flush;
  options->context = Py_NewRef(hooks);
  options->release_context = unhang_py_release;
  return 0;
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
