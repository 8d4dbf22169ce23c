"""torch's operators on the simulated device. Its memory is host memory, and each kernel is the CPU's, run later."""

import ctypes
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from support.simulator import runtime
from support.simulator.runtime import NAME, counts

aten = torch.ops.aten

_ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = ("as_strided", "view", "_reshape_alias", "view_as_real", "view_as_complex", "unfold")
_COLLECTIVES = ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "send", "recv_")
_DLPACK_EXTENSION_DEVICE = 12  # torch takes it for PrivateUse1.
_UNWRITTEN = 0xFF  # New memory is full of NaN.

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_libraries = []  # Operators stay registered for as long as these live.


def register():
    ours, others, collectives = (torch.library.Library(name, "IMPL") for name in ("aten", "_", "c10d"))
    _libraries.extend([ours, others, collectives])
    kernels = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "copy_": _copy,
        "native_dropout": _dropout,
        "record_stream": lambda tensor, stream: None,
        "set_.source_Storage_storage_offset": _as_on_host(aten.set_.source_Storage_storage_offset),
    }
    kernels |= {name: _as_on_host(getattr(aten, name).default) for name in _VIEWS}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel is replaced.
        for name, kernel in kernels.items():
            ours.impl(name, kernel, "PrivateUse1")
        for name in _COLLECTIVES:
            collectives.impl(name, functools.partial(_collective, getattr(torch.ops.c10d, name).default), "PrivateUse1")
    others.fallback(_launch, "PrivateUse1")


def _as_on_host(operator):
    """For an operator that touches no values, the CPU's kernel does."""
    return lambda *args, **kwargs: operator.redispatch(_ON_HOST, *args, **kwargs)


def _is_simulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _allocate(size, device):
    """New bytes on a device. DLPack is the one way to give torch memory that it will free and a device's index."""
    index = runtime._index(device)
    runtime.contexts.add(index)
    runtime.reserved[index] += size
    counts["largest allocation"] = max(counts["largest allocation"], size)
    capsule = torch.to_dlpack(torch.full((max(size, 16),), _UNWRITTEN, dtype=torch.uint8, device="cpu"))
    place = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p))
    place[:] = [_DLPACK_EXTENSION_DEVICE, index]
    return torch._C._from_dlpack(capsule)


def _empty_strided(size, stride, dtype=None, device=None, **_):
    dtype = dtype or torch.get_default_dtype()
    elements = 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    memory = _allocate(-(-elements * dtype.itemsize // 16) * 16, device)
    return memory.view(dtype).as_strided(size, stride).data


def _empty(size, dtype=None, device=None, memory_format=None, **_):
    return _empty_strided(size, torch.empty(size, device="meta", memory_format=memory_format).stride(), dtype, device)


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        new = _empty(size, tensor.dtype, tensor.device, memory_format)
        aten.set_.source_Storage_storage_offset.redispatch(
            _ON_HOST, tensor, new.untyped_storage(), 0, size, new.stride()
        )
    return tensor


def _memory_of(tensor, with_signs=True):
    """The same memory as a host tensor, which keeps it alive. It has the values only once the queued work has run."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    with torch.inference_mode(False):
        host = torch.empty(0, dtype=tensor.dtype, device="cpu")
        host.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
    host.owner = storage
    torch._C._set_conj(host, with_signs and tensor.is_conj())
    torch._C._set_neg(host, with_signs and tensor.is_neg())
    return host


def _copy(target, source, non_blocking=False):
    """Follows torch's `copy_kernel_cuda`."""
    if not target.numel():
        return target
    source = source.expand_as(target)
    if _is_simulated(target) and _is_simulated(source):
        ours, theirs = runtime.current_stream(source.device), runtime.current_stream(target.device)
        ours.wait_stream(theirs)
        ours.put(functools.partial(_memory_of(target).copy_, _memory_of(source)))
        theirs.wait_stream(ours)
        return target
    on_device, on_host = (source, target) if _is_simulated(source) else (target, source)
    is_plain = target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous()
    if not (on_device.is_contiguous() and target.dtype == source.dtype):
        counts["largest allocation"] = max(counts["largest allocation"], on_device.nbytes)
    # The driver can copy behind the host's back only if the memory is page-locked.
    is_direct = is_plain or on_host.is_contiguous()
    blocks = not (non_blocking and is_direct and runtime.is_pinned(on_host.data_ptr(), on_host.nbytes))
    counts["bytes to host" if on_host is target else "bytes to device"] += on_device.nbytes
    counts["blocking copies" if blocks else "queued copies"] += 1
    stream = runtime.current_stream(on_device.device)
    stream.put(functools.partial(_memory_of(target, False).copy_, _memory_of(source, False)))
    if blocks:
        stream.mark()()
    # The bits travel as they are, and torch then mends the signs, whether or not the bits have arrived.
    bits = _memory_of(target, False)
    launch = stream.put if on_device is target else lambda kernel: kernel()
    if target.is_conj() != source.is_conj():
        launch(bits.conj_physical_)
    if target.is_neg() != source.is_neg():
        launch(bits.neg_)
    return target


def _dropout(tensor, p, train):
    mask = torch.empty_like(tensor).bernoulli_(1 - p)
    return tensor * mask / (1 - p), mask.bool()


def _for_kernel(value):
    if _is_simulated(value):
        return _memory_of(value)
    if isinstance(value, torch.Tensor):
        assert not value.dim(), "Expected all tensors to be on the same device"
        return value.clone()  # A kernel takes a host scalar by value.
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _for_shapes(value):
    if _is_simulated(value):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _launch(operator, *args, **kwargs):
    """Queues any other operator, and returns tensors that will have its results."""
    devices = {value.device for value in tree_leaves((args, kwargs)) if _is_simulated(value)}
    [device] = devices or [kwargs["device"]]
    stream = runtime.current_stream(device)
    schema = operator._schema
    counts["kernels"] += 1
    outs = [kwargs[argument.name] for argument in schema.arguments if argument.is_out]
    shapes = None
    if outs or not schema.is_mutable:
        try:
            meta_args, meta_kwargs = tree_map(_for_shapes, (args, kwargs))
            shapes = operator(*meta_args, **meta_kwargs)
        except (NotImplementedError, RuntimeError):  # The result depends on the values, as that of `item` does.
            return _run_now(operator, args, kwargs, stream)
    for out, shape in zip(outs, tree_leaves(shapes), strict=False):
        _resize(out, shape.shape)

    host_args, host_kwargs = tree_map(_for_kernel, (args, kwargs))
    if any(argument.name == "generator" for argument in schema.arguments):
        host_kwargs["generator"] = runtime.next_generator(device)
    kernel = functools.partial(operator, *host_args, **host_kwargs)
    if schema.is_mutable:
        stream.put(kernel)
        if not schema.returns:
            return None
        return tuple(outs) if len(outs) > 1 else (outs or args)[0]

    def allocate(meta):
        return None if meta is None else _empty_strided(meta.shape, meta.stride(), meta.dtype, device)

    results = tree_map(allocate, shapes)
    places = tree_leaves(tree_map(_for_kernel, results))

    def run():
        for place, value in zip(places, tree_leaves(kernel()), strict=True):
            if place is not None and value is not None:
                place.copy_(value)

    stream.put(run)
    return results


def _run_now(operator, args, kwargs, stream):
    stream.synchronize()
    args, kwargs = tree_map(_for_kernel, (args, kwargs))
    results = operator(*args, **kwargs)
    return tree_map(lambda value: value.to(stream.device) if isinstance(value, torch.Tensor) else value, results)


def _collective(operator, *args):
    """Runs a collective on gloo, once the values are there."""
    for device in {value.device for value in tree_leaves(args) if _is_simulated(value)}:
        runtime.current_stream(device).synchronize()
    results = operator(*tree_map(lambda value: _memory_of(value) if _is_simulated(value) else value, args))
    work = results[-1] if isinstance(results, tuple) else results
    torch.distributed.Work.unbox(work).wait()
    return (args[0], work) if isinstance(results, tuple) else work
