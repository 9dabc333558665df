// What the files of the CUDA feed share. unhang/cuda.py checks arguments before they get here.
#ifndef UNHANG_PY_FEED_H
#define UNHANG_PY_FEED_H

#include "native.h"

// A C-contiguous tensor, and the handle that keeps its memory: `slot` or `batch`.
typedef struct {
  void* data;
  int device;
  unhang_feed_slot* slot;
  unhang_feed_batch* batch;
} unhang_py_tensor_memory;

// Makes a DLPack capsule. `layout` is (offset, type code, bits, shape, versioned). It takes the
// handle, even if it fails.
PyObject* unhang_py_dlpack_capsule(unhang_py_tensor_memory memory, PyObject* layout);

#endif  // UNHANG_PY_FEED_H
