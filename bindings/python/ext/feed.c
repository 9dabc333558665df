// The CUDA feed's handles as Python objects, under unhang/cuda.py.
//
// The driver can block while another thread frees memory, so the calls that start or order a copy
// drop the GIL. Such a call works on a handle of its own, which no other thread can free meanwhile.
#include "feed.h"

typedef struct {
  PyObject_HEAD unhang_feed* feed;
} Feed;

typedef struct {
  PyObject_HEAD unhang_feed_slot* slot;  // NULL once it is sent or discarded
  Py_ssize_t capacity;
} Slot;

typedef struct {
  PyObject_HEAD unhang_feed_batch* batch;  // NULL once it is released
} Batch;

static PyTypeObject *feed_type, *batch_type;

// ---- Batch ----

static PyObject* wrap_batch(unhang_feed_batch* batch) {
  Batch* self = (Batch*)unhang_py_new_shared(batch_type);
  if (self) {
    self->batch = batch;
  } else {
    unhang_feed_batch_free(batch);
  }
  return (PyObject*)self;
}

static unhang_feed_batch* clone_batch(Batch* self) {
  UNHANG_PY_LOCK(self);
  unhang_feed_batch* clone = NULL;
  if (!self->batch) {
    PyErr_SetString(PyExc_ValueError, "this batch has been released; make its tensors before that");
    return NULL;
  }
  unhang_status status = unhang_feed_batch_clone(self->batch, &clone);
  if (status != UNHANG_OK) unhang_py_raise(status);
  return clone;
}

// Gives a new handle and the address, ordered on `stream`.
static unhang_feed_batch* order_batch(Batch* self, PyObject* stream, void** data) {
  void* handle = PyLong_AsVoidPtr(stream);
  unhang_feed_batch* clone = !handle && PyErr_Occurred() ? NULL : clone_batch(self);
  if (!clone) return NULL;
  PyThreadState* thread = PyEval_SaveThread();
  unhang_status status = unhang_feed_batch_data(clone, handle, data);
  PyEval_RestoreThread(thread);
  if (status == UNHANG_OK) return clone;
  unhang_py_raise(status);
  unhang_feed_batch_free(clone);
  return NULL;
}

static PyObject* batch_address(Batch* self, PyObject* stream) {
  void* data;
  unhang_feed_batch* clone = order_batch(self, stream, &data);
  if (!clone) return NULL;
  unhang_feed_batch_free(clone);
  return PyLong_FromVoidPtr(data);
}

static PyObject* batch_capsule(Batch* self, PyObject* args) {
  unhang_py_tensor_memory memory = {0};
  PyObject *stream, *layout;
  if (!PyArg_ParseTuple(args, "OiO!", &stream, &memory.device, &PyTuple_Type, &layout)) return NULL;
  memory.batch = order_batch(self, stream, &memory.data);
  return memory.batch ? unhang_py_dlpack_capsule(memory, layout) : NULL;
}

static PyObject* batch_clone(Batch* self, PyObject* Py_UNUSED(unused)) {
  unhang_feed_batch* clone = clone_batch(self);
  return clone ? wrap_batch(clone) : NULL;
}

static PyObject* batch_release(Batch* self, PyObject* Py_UNUSED(unused)) {
  UNHANG_PY_LOCK(self);
  unhang_feed_batch_free(self->batch);
  self->batch = NULL;
  Py_RETURN_NONE;
}

static void batch_dealloc(Batch* self) {
  unhang_feed_batch_free(self->batch);
  unhang_py_free_object((PyObject*)self);
}

static PyMethodDef batch_methods[] = {
    {"address", UNHANG_PY_METHOD(batch_address), METH_O, NULL},
    {"capsule", UNHANG_PY_METHOD(batch_capsule), METH_VARARGS, NULL},
    {"clone", UNHANG_PY_METHOD(batch_clone), METH_NOARGS, NULL},
    {"release", UNHANG_PY_METHOD(batch_release), METH_NOARGS, NULL},
    {0},
};

static PyType_Spec batch_spec = {
    .name = "unhang._native.FeedBatch",
    .basicsize = sizeof(Batch),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, batch_dealloc}, {Py_tp_methods, batch_methods}, {0}},
};

// ---- Slot ----

typedef struct {
  unhang_feed* feed;
  unhang_feed_slot* slot;
  unhang_feed_batch* batch;
} request;

static unhang_status try_acquire(void* argument, int64_t timeout_ms) {
  request* asked = argument;
  return unhang_feed_acquire(asked->feed, &asked->slot, timeout_ms);
}

// FeedSlot(feed, capacity, timeout) waits for a slot.
static PyObject* slot_new(PyTypeObject* type, PyObject* args, PyObject* Py_UNUSED(keywords)) {
  Feed* feed;
  Py_ssize_t capacity;
  int64_t timeout_ms;
  if (!PyArg_ParseTuple(args, "O!nO&", feed_type, &feed, &capacity, unhang_py_timeout, &timeout_ms))
    return NULL;
  request asked = {.feed = feed->feed};
  unhang_status status = unhang_py_wait(try_acquire, &asked, timeout_ms);
  Slot* self = (Slot*)(status == UNHANG_OK ? unhang_py_new_shared(type) : unhang_py_raise(status));
  if (!self) {
    unhang_feed_slot_free(asked.slot);
    return NULL;
  }
  self->slot = asked.slot;
  self->capacity = capacity;
  return (PyObject*)self;
}

static bool is_unsent(Slot* self) {
  if (!self->slot)
    PyErr_SetString(PyExc_ValueError,
                    "this slot has been sent or discarded already; acquire another");
  return self->slot;
}

static unhang_feed_slot* clone_slot(Slot* self) {
  UNHANG_PY_LOCK(self);
  unhang_feed_slot* clone = NULL;
  if (!is_unsent(self)) return NULL;
  unhang_status status = unhang_feed_slot_clone(self->slot, &clone);
  if (status != UNHANG_OK) unhang_py_raise(status);
  return clone;
}

// start_copy(bytes, tag) queues the batch, and start_copy(bytes, 0) returns it.
static PyObject* slot_start_copy(Slot* self, PyObject* args) {
  UNHANG_PY_LOCK(self);
  Py_ssize_t bytes;
  unsigned long long tag;
  if (!PyArg_ParseTuple(args, "nK", &bytes, &tag) || !is_unsent(self)) return NULL;
  unhang_feed_slot* slot = self->slot;
  unhang_feed_batch* batch = NULL;
  self->slot = NULL;
  PyThreadState* thread = PyEval_SaveThread();
  unhang_status status = tag ? unhang_feed_slot_submit(slot, (size_t)bytes, tag)
                             : unhang_feed_slot_send(slot, (size_t)bytes, 0, &batch);
  PyEval_RestoreThread(thread);
  if (status == UNHANG_INVALID) {
    self->slot = slot;
    return unhang_py_raise(status);
  }
  PyObject* result = batch ? wrap_batch(batch) : unhang_py_none_or_raise(status);
  unhang_feed_slot_free(slot);
  return result;
}

static PyObject* slot_discard(Slot* self, PyObject* Py_UNUSED(unused)) {
  UNHANG_PY_LOCK(self);
  if (self->slot) unhang_feed_slot_discard(self->slot);
  unhang_feed_slot_free(self->slot);
  self->slot = NULL;
  Py_RETURN_NONE;
}

static PyObject* slot_capsule(Slot* self, PyObject* layout) {
  unhang_feed_slot* clone = clone_slot(self);
  if (!clone) return NULL;
  unhang_py_tensor_memory memory = {.data = unhang_feed_slot_data(clone), .slot = clone};
  return unhang_py_dlpack_capsule(memory, layout);
}

// Py_buffer and its slots joined the limited API in 3.11, just as they were in 3.10.
typedef struct {
  void* data;
  PyObject* owner;
  Py_ssize_t length, item_size;
  int read_only, dimensions;
  const char* format;
  Py_ssize_t *shape, *strides, *suboffsets;
  void* internal;
} buffer;
enum { GET_BUFFER = 1, RELEASE_BUFFER = 2 };
enum { WANTS_FORMAT = 0x4, WANTS_SHAPE = 0x8, WANTS_STRIDES = 0x10 };

static int slot_get_buffer(Slot* self, buffer* view, int flags) {
  static Py_ssize_t one = 1;
  view->owner = NULL;
  unhang_feed_slot* clone = clone_slot(self);
  if (!clone) return -1;
  *view = (buffer){
      .data = unhang_feed_slot_data(clone),
      .owner = Py_NewRef((PyObject*)self),
      .length = self->capacity,
      .item_size = 1,
      .dimensions = 1,
      .format = flags & WANTS_FORMAT ? "B" : NULL,
      .shape = flags & WANTS_SHAPE ? &self->capacity : NULL,
      .strides = flags & WANTS_STRIDES ? &one : NULL,
      .internal = clone,
  };
  return 0;
}

static void slot_release_buffer(Slot* Py_UNUSED(self), buffer* view) {
  unhang_feed_slot_free(view->internal);
}

static void slot_dealloc(Slot* self) {
  unhang_feed_slot_free(self->slot);
  unhang_py_free_object((PyObject*)self);
}

static PyMethodDef slot_methods[] = {
    {"_start_copy", UNHANG_PY_METHOD(slot_start_copy), METH_VARARGS, NULL},
    {"_discard", UNHANG_PY_METHOD(slot_discard), METH_NOARGS, NULL},
    {"_capsule", UNHANG_PY_METHOD(slot_capsule), METH_O, NULL},
    {0},
};

static PyType_Spec slot_spec = {
    .name = "unhang._native.FeedSlot",
    .basicsize = sizeof(Slot),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = (PyType_Slot[]){{Py_tp_new, slot_new},
                             {Py_tp_dealloc, slot_dealloc},
                             {Py_tp_methods, slot_methods},
                             {GET_BUFFER, slot_get_buffer},
                             {RELEASE_BUFFER, slot_release_buffer},
                             {0}},
};

// ---- Feed ----

static PyObject* feed_new(PyTypeObject* type, PyObject* args, PyObject* Py_UNUSED(keywords)) {
  int device;
  Py_ssize_t slot_bytes, slots;
  PyObject* name;
  if (!PyArg_ParseTuple(args, "innU", &device, &slot_bytes, &slots, &name)) return NULL;
  PyObject* utf8 = unhang_py_utf8(name);
  if (!utf8) return NULL;
  unhang_feed_options options = {
      .size = sizeof options, .slots = (size_t)slots, .name = PyBytes_AsString(utf8)};
  unhang_feed* feed;
  PyThreadState* thread = PyEval_SaveThread();
  unhang_status status = unhang_feed_new(device, (size_t)slot_bytes, &options, &feed);
  PyEval_RestoreThread(thread);
  Py_DECREF(utf8);
  Feed* self =
      (Feed*)(status == UNHANG_OK ? PyType_GenericAlloc(type, 0) : unhang_py_raise(status));
  if (self) {
    self->feed = feed;
  } else {
    unhang_feed_free(feed);
  }
  return (PyObject*)self;
}

static unhang_status try_next(void* argument, int64_t timeout_ms) {
  request* asked = argument;
  return unhang_feed_next(asked->feed, &asked->batch, timeout_ms);
}

// Gives (batch, bytes, tag).
static PyObject* feed_next(Feed* self, PyObject* timeout) {
  int64_t timeout_ms;
  if (!unhang_py_timeout(timeout, &timeout_ms)) return NULL;
  request asked = {.feed = self->feed};
  unhang_status status = try_next(&asked, 0);
  if (status == UNHANG_TIMEOUT) status = unhang_py_wait(try_next, &asked, timeout_ms);
  if (status != UNHANG_OK) return unhang_py_raise(status);
  Py_ssize_t bytes = (Py_ssize_t)unhang_feed_batch_bytes(asked.batch);
  unsigned long long tag = unhang_feed_batch_tag(asked.batch);
  return Py_BuildValue("NnK", wrap_batch(asked.batch), bytes, tag);
}

static unhang_status try_wait(void* feed, int64_t timeout_ms) {
  return unhang_feed_wait(feed, timeout_ms);
}

static PyObject* feed_wait(Feed* self, PyObject* timeout) {
  int64_t timeout_ms;
  if (!unhang_py_timeout(timeout, &timeout_ms)) return NULL;
  unhang_status status = unhang_py_wait(try_wait, self->feed, timeout_ms);
  if (status != UNHANG_OK && status != UNHANG_TIMEOUT) return unhang_py_raise(status);
  return PyBool_FromLong(status == UNHANG_OK);
}

static PyObject* feed_fail(Feed* self, PyObject* message) {
  PyObject* utf8 = unhang_py_utf8(message);
  if (!utf8) return NULL;
  unhang_status status = unhang_feed_fail(self->feed, PyBytes_AsString(utf8));
  Py_DECREF(utf8);
  return unhang_py_none_or_raise(status);
}

static PyObject* feed_close(Feed* self, PyObject* Py_UNUSED(unused)) {
  return unhang_py_none_or_raise(unhang_feed_close(self->feed));
}

static PyObject* feed_cancel(Feed* self, PyObject* Py_UNUSED(unused)) {
  return unhang_py_none_or_raise(unhang_feed_cancel(self->feed));
}

static PyObject* feed_held(Feed* self, PyObject* Py_UNUSED(unused)) {
  return PyLong_FromSize_t(unhang_feed_held(self->feed));
}

static void feed_dealloc(Feed* self) {
  unhang_feed_free(self->feed);
  unhang_py_free_object((PyObject*)self);
}

static PyMethodDef feed_methods[] = {
    {"next", UNHANG_PY_METHOD(feed_next), METH_O, NULL},
    {"wait", UNHANG_PY_METHOD(feed_wait), METH_O, NULL},
    {"fail", UNHANG_PY_METHOD(feed_fail), METH_O, NULL},
    {"close", UNHANG_PY_METHOD(feed_close), METH_NOARGS, NULL},
    {"cancel", UNHANG_PY_METHOD(feed_cancel), METH_NOARGS, NULL},
    {"held", UNHANG_PY_METHOD(feed_held), METH_NOARGS, NULL},
    {0},
};

static PyType_Spec feed_spec = {
    .name = "unhang._native.Feed",
    .basicsize = sizeof(Feed),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, feed_new},
                             {Py_tp_dealloc, feed_dealloc},
                             {Py_tp_methods, feed_methods},
                             {0}},
};

static PyObject* cuda_device_count(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(unused)) {
  int32_t count;
  PyThreadState* thread = PyEval_SaveThread();
  unhang_status status = unhang_cuda_device_count(&count);
  PyEval_RestoreThread(thread);
  return status == UNHANG_OK ? PyLong_FromLong(count) : unhang_py_raise(status);
}

int unhang_py_add_feed(PyObject* module) {
  static PyMethodDef functions[] = {{"cuda_device_count", cuda_device_count, METH_NOARGS, NULL},
                                    {0}};
  bool added = (feed_type = unhang_py_add_type(module, &feed_spec)) &&
               (batch_type = unhang_py_add_type(module, &batch_spec)) &&
               unhang_py_add_type(module, &slot_spec);
  return added ? PyModule_AddFunctions(module, functions) : -1;
}
