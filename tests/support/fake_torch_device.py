"""Two PyTorch devices that compute on the CPU and count host reads. Importing registers them.

``torch.fake`` has an accelerator's streams, events, generators and pinned memory. A read that would
race on real hardware raises, or gives junk. PyTorch can run a backward pass only on the first
device.
"""

import weakref
from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from stepsignal.adapters.torch.copying import PLAIN_TYPES

_setup_privateuseone_for_python_backend("fake")
DEVICE, SECOND = torch.device("fake:0"), torch.device("fake:1")
aten = torch.ops.aten

#: The operation behind each read, in order.
reads = []
#: The stream behind each wait for unfinished work. Work is finished only once it is waited for.
waits = []
#: Every operation that has run on the device.
operations = []
#: The size of each range of host memory that is pinned, by its address.
pinned = {}
_captures = []
_clock = count(1)
_alive = weakref.WeakValueDictionary()


def _index(device):
    return device if isinstance(device, int) else torch.device(device or DEVICE).index or 0


@contextmanager
def capturing():
    """The device says, as CUDA does, that its work goes into a graph."""
    _captures.append(True)
    try:
        yield
    finally:
        _captures.pop()


class Stream:
    def __init__(self, device=None):
        self.device = torch.device("fake", _index(device))
        self.finished_at, self.awaited_at = 0, {}
        #: Those to the host that nobody has waited for: their time, target and source.
        self.copies = []

    def wait_stream(self, other):
        self.awaited_at[other] = next(_clock)

    def record_event(self):
        return Event(self, next(_clock))

    def synchronize(self):
        self.record_event().synchronize()

    def can_read(self, tensor):
        maker = tensor.stream
        known_at = max(maker.finished_at, self.awaited_at.get(maker, 0))
        return maker is self or tensor.made_at < known_at


class Event:
    def __init__(self, stream, time):
        self._stream, self._time = stream, time

    def query(self):
        return self._time <= self._stream.finished_at

    def synchronize(self):
        stream = self._stream
        if not self.query():
            waits.append(stream)
        stream.finished_at = max(stream.finished_at, self._time)
        while stream.copies and stream.copies[0][0] < self._time:
            _, target, source = stream.copies.pop(0)
            target.copy_(source)


_streams = [Stream(0), Stream(1)]  # each device's current one
_generators = [torch.Generator(), torch.Generator()]


@contextmanager
def _on_stream(stream):
    index = stream.device.index
    before, _streams[index] = _streams[index], stream
    try:
        yield
    finally:
        _streams[index] = before


@contextmanager
def _drawing_on(device):
    own, of_host = _generators[device.index], torch.get_rng_state()
    torch.set_rng_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(torch.get_rng_state())
        torch.set_rng_state(of_host)


def _memory_allocated(device=None):
    hosts = [one.host for one in list(_alive.values()) if one.device.index == _index(device)]
    return sum({one.data_ptr(): one.nbytes for one in hosts}.values())


def _pin(address, size, flags):
    pinned[address] = size
    return 0


_runtime = SimpleNamespace(cudaHostRegister=_pin, cudaHostUnregister=pinned.pop)
vars(torch.fake).update(
    cudart=lambda: _runtime,
    device=lambda device: nullcontext(),
    Stream=Stream,
    stream=_on_stream,
    current_stream=lambda device=None: _streams[_index(device)],
    synchronize=lambda device=None: _streams[_index(device)].synchronize(),
    is_current_stream_capturing=lambda: bool(_captures),
    device_count=lambda: 2,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    get_rng_state=lambda device=None: _generators[_index(device)].get_state(),
    set_rng_state=lambda state, device=None: _generators[_index(device)].set_state(state),
    manual_seed_all=lambda seed: [one.manual_seed(seed) for one in _generators],
    memory_allocated=_memory_allocated,
)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, device=DEVICE):
        stream = _streams[_index(device)]
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=stream.device)
        tensor.host, tensor.stream, tensor.made_at = host, stream, next(_clock)
        _alive[id(tensor)] = tensor
        return tensor

    def __repr__(self):
        return f"OnDevice({self.host})"

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)  # so that torch.load needs no code of ours

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operations.append(op)
        inputs = [one for one in tree_leaves((args, kwargs)) if isinstance(one, cls)]
        _check(op, inputs)
        host_args, host_kwargs = tree_map_only(cls, lambda one: one.host, (args, dict(kwargs)))
        source = inputs[0].device
        target = kwargs.get("device") or (args[0].device if op is aten.copy_.default else source)
        if "device" in kwargs:
            host_kwargs["device"] = "cpu"
        with _drawing_on(source) if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
            result = op(*host_args, **host_kwargs)
        if target.type == "cpu" or isinstance(result, (bool, int, float, complex)):
            reads.append(op)
            if op is aten.copy_.default:
                is_non_blocking = kwargs.get("non_blocking", any(args[2:]))
                return _into_host(result, _streams[source.index], is_non_blocking)
            return _on_host(result, _streams[source.index], kwargs.get("non_blocking"))
        if op is aten._foreach_norm.Scalar:
            return [cls(norm, one.device) for norm, one in zip(result, inputs)]
        wrapped = tree_map_only(torch.Tensor, lambda one: cls(one, target), result)
        return return_and_correct_aliasing(op, args, kwargs, wrapped)


def _check(op, inputs):
    if not all(_streams[one.device.index].can_read(one) for one in inputs):
        raise RuntimeError(f"{op} races with the stream that makes its input")
    may_mix = op in (aten.copy_.default, aten._foreach_norm.Scalar)
    if len({one.device for one in inputs}) > 1 and not may_mix:
        raise RuntimeError(f"{op} expected all tensors to be on the same device")


def _on_host(result, stream, non_blocking):
    if not non_blocking:
        stream.synchronize()
        return result
    junk = torch.full_like(result, 77)
    stream.copies.append((next(_clock), junk, result))
    return junk


def _into_host(target, stream, non_blocking):
    """As with CUDA, a copy into memory that is not pinned makes the host wait."""
    address = target.data_ptr()
    if non_blocking and any(0 <= address - start < size for start, size in pinned.items()):
        stream.copies.append((next(_clock), target.detach(), target.clone()))
        target.fill_(77)
    else:
        stream.synchronize()
    return target


def _empty(size, dtype=None, device=None, **ignored):
    return OnDevice(torch.empty(size, dtype=dtype), device)


def _empty_strided(size, stride, dtype=None, device=None, **ignored):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype), device)


def _copy_from(source, target, non_blocking=False):
    """What torch.tensor(..., device=...) ends in."""
    target.host.copy_(source)
    return target


PLAIN_TYPES.add(OnDevice)  # a real device's tensors have no class of their own
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("empty.memory_format", _empty, "PrivateUse1")
_kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
