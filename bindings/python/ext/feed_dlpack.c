// Exports slots and batches as DLPack capsules, in the versioned form and the older one. A tensor
// holds a C handle and no Python object, so its deleter runs on any thread, without the GIL, and
// even after the interpreter has gone.
#include "feed.h"

// The layouts that the DLPack ABI fixes.
enum { DEVICE_CPU = 1, DEVICE_CUDA = 2 };

typedef struct {
  void* data;
  int32_t device_type, device_id, dimensions;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} tensor;

typedef struct unversioned_tensor {
  tensor tensor;
  void* owner;
  void (*deleter)(struct unversioned_tensor*);
} unversioned_tensor;

typedef struct versioned_tensor {
  uint32_t major, minor;
  void* owner;
  void (*deleter)(struct versioned_tensor*);
  uint64_t flags;
  tensor tensor;
} versioned_tensor;

typedef struct {
  union {
    unversioned_tensor unversioned;
    versioned_tensor versioned;
  };
  unhang_py_tensor_memory memory;
  int64_t shape_then_strides[];
} exported;

static const char UNVERSIONED[] = "dltensor";
static const char VERSIONED[] = "dltensor_versioned";

static void free_handle(unhang_py_tensor_memory memory) {
  unhang_feed_slot_free(memory.slot);
  unhang_feed_batch_free(memory.batch);
}

static void destroy(exported* self) {
  free_handle(self->memory);
  free(self);
}

static void delete_unversioned(unversioned_tensor* self) { destroy(self->owner); }
static void delete_versioned(versioned_tensor* self) { destroy(self->owner); }

// A consumer takes the tensor by renaming the capsule, and calls the deleter itself.
static void destroy_if_untaken(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, VERSIONED)) {
    destroy(PyCapsule_GetPointer(capsule, VERSIONED));
  } else if (PyCapsule_IsValid(capsule, UNVERSIONED)) {
    destroy(PyCapsule_GetPointer(capsule, UNVERSIONED));
  }
}

static bool set_shape(tensor* out, PyObject* shape) {
  int64_t stride = 1;
  for (int32_t axis = out->dimensions - 1; axis >= 0; axis--) {
    int64_t length = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
    if (length == -1 && PyErr_Occurred()) return false;
    out->shape[axis] = length;
    out->strides[axis] = stride;
    if (__builtin_mul_overflow(stride, length > 1 ? length : 1, &stride)) {
      PyErr_Format(PyExc_ValueError, "the shape %R is too large", shape);
      return false;
    }
  }
  return true;
}

PyObject* unhang_py_dlpack_capsule(unhang_py_tensor_memory memory, PyObject* layout) {
  Py_ssize_t offset;
  unsigned char code, bits;
  PyObject* shape;
  int versioned;
  if (!PyArg_ParseTuple(layout, "nbbO!p", &offset, &code, &bits, &PyTuple_Type, &shape,
                        &versioned)) {
    free_handle(memory);
    return NULL;
  }
  Py_ssize_t dimensions = PyTuple_Size(shape);
  exported* self = malloc(sizeof *self + 2 * (size_t)dimensions * sizeof(int64_t));
  if (!self) {
    free_handle(memory);
    return PyErr_NoMemory();
  }
  self->memory = memory;
  // PyTorch ignores byte_offset in some releases, and takes pinned memory only as plain CPU memory.
  tensor described = {
      .data = (char*)memory.data + offset,
      .device_type = memory.batch ? DEVICE_CUDA : DEVICE_CPU,
      .device_id = memory.device,
      .dimensions = (int32_t)dimensions,
      .type_code = code,
      .type_bits = bits,
      .type_lanes = 1,
      .shape = self->shape_then_strides,
      .strides = self->shape_then_strides + dimensions,
  };
  if (versioned) {
    // 1.1 is the first version with 8-bit floats.
    self->versioned = (versioned_tensor){
        .major = 1, .minor = 1, .owner = self, .deleter = delete_versioned, .tensor = described};
  } else {
    self->unversioned =
        (unversioned_tensor){.tensor = described, .owner = self, .deleter = delete_unversioned};
  }
  PyObject* capsule =
      set_shape(&described, shape)
          ? PyCapsule_New(self, versioned ? VERSIONED : UNVERSIONED, destroy_if_untaken)
          : NULL;
  if (!capsule) destroy(self);
  return capsule;
}
