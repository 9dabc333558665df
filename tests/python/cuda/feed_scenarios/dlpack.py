"""DLPack, with real consumers."""

import ctypes

import stand_in
from unhang.cuda import Feed

from .tools import SIZE, filled, scenario


@scenario
def numpy_fills_and_reads():
    import numpy

    feed = Feed(0, SIZE, slots=1)
    values = numpy.arange(24, dtype=numpy.float32).reshape(2, 3, 4)
    with feed.acquire() as slot:
        numpy.frombuffer(slot, numpy.float32, 24, 256)[:] = values.ravel()
        assert (numpy.from_dlpack(slot.view(numpy.float32, (2, 3, 4), 256)) == values).all()
        view = slot.send().view(values.dtype, values.shape, 256)
    array = stand_in.from_dlpack(view, numpy)
    del view
    assert feed.held == 1 and array.flags.c_contiguous and (array == values).all()
    del array
    assert feed.held == 0


@scenario
def torch_fills_and_reads():
    import torch

    feed = Feed(torch.device("cuda", 0), SIZE, slots=1)
    kinds = [torch.uint8, torch.int64, torch.bool, torch.float16, torch.bfloat16, torch.complex64]
    fields = [torch.arange(6).reshape(2, 3).to(kind) for kind in kinds]
    fields += [torch.tensor(3.5), torch.empty(0, 4)]
    layouts = [(field.dtype, field.shape, 256 * index) for index, field in enumerate(fields)]
    with feed.acquire() as slot:
        for field, layout in zip(fields, layouts, strict=True):
            torch.from_dlpack(slot.view(*layout)).copy_(field)
        with slot.send() as batch:
            tensors = [stand_in.from_dlpack(batch.view(*layout)) for layout in layouts]
    for tensor, field in zip(tensors, fields, strict=True):
        assert tensor.dtype == field.dtype and torch.equal(tensor, field)
    row = tensors[1][1]
    del tensors, tensor
    assert feed.held == 1 and row.tolist() == [3, 4, 5]
    del row
    assert feed.held == 0


@scenario
def a_deleter_needs_no_gil_and_no_python_thread():
    api, libc = ctypes.pythonapi, ctypes.PyDLL(None)  # PyDLL keeps the GIL during a call
    api.PyCapsule_GetPointer.restype = ctypes.c_void_p
    feed = Feed(0, SIZE)
    forms = [(None, b"dltensor", b"used_dltensor", 56)]
    forms += [((1, 0), b"dltensor_versioned", b"used_dltensor_versioned", 16)]
    for version, name, used, deleter_offset in forms:
        capsule = filled(feed, 1).send().__dlpack__(stream=-1, max_version=version)
        tensor = ctypes.c_void_p(api.PyCapsule_GetPointer(ctypes.py_object(capsule), name))
        api.PyCapsule_SetName(ctypes.py_object(capsule), used)
        del capsule
        assert feed.held == 1
        deleter, thread = (
            ctypes.c_void_p.from_address(tensor.value + deleter_offset),
            ctypes.c_ulong(),
        )
        assert libc.pthread_create(ctypes.byref(thread), None, deleter, tensor) == 0
        assert libc.pthread_join(thread, None) == 0 and feed.held == 0
