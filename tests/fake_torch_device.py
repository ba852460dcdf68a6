"""A PyTorch device that computes on the CPU and counts host reads. Importing registers it."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("fake")
DEVICE = torch.device("fake:0")
aten = torch.ops.aten

#: The operation behind each read, in order.
reads = []
#: Every operation that has run on the device.
operations = []
_captures = []
torch.fake.is_current_stream_capturing = lambda: bool(_captures)


@contextmanager
def capturing():
    """The device says, as CUDA does, that its work goes into a graph."""
    _captures.append(True)
    try:
        yield
    finally:
        _captures.pop()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"OnDevice({self.host})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operations.append(op)
        host_args, host_kwargs = tree_map_only(cls, lambda one: one.host, (args, dict(kwargs)))
        target = kwargs.get("device") or (args[0].device if op is aten.copy_.default else DEVICE)
        if "device" in kwargs:
            host_kwargs["device"] = "cpu"
        result = op(*host_args, **host_kwargs)
        if target.type == "cpu" or isinstance(result, (bool, int, float, complex)):
            reads.append(op)
            return result
        wrapped = tree_map_only(torch.Tensor, cls, result)
        return return_and_correct_aliasing(op, args, kwargs, wrapped)


def _empty(size, dtype=None, **ignored):
    return OnDevice(torch.empty(size, dtype=dtype))


def _empty_strided(size, stride, dtype=None, **ignored):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype))


def _copy_from(source, target, non_blocking=False):
    """What torch.tensor(..., device=...) ends in."""
    target.host.copy_(source)
    return target


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("empty.memory_format", _empty, "PrivateUse1")
_kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
