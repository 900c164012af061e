"""CPU tensors that claim to be on a GPU, and keep a GPU's rules, for the Python around kernels.

Mixing devices is an error, each wait of the host is noted, and a graph can be captured and
replayed. The CPU kernels stand in for the CUDA ones, which `tests/emulation` covers.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from advmimo.backends import extensions

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
_PLACES = {"device": lambda at: at, "is_cuda": GPU.__eq__, "is_cpu": CPU.__eq__}
_TAKES_BOTH = {"__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "_parse_to"}
_COPIES_ACROSS = {"copy_", "__getitem__", "__setitem__"}
_FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CaptureError(AssertionError):
    """What a real graph would fail at, with an error of CUDA's."""


class Generator(torch.Generator):
    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self._place = _place_named(device)

    device = property(lambda self: self._place)


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []
        self.graph = None
        self.is_at_work = False

    @contextmanager
    def active(self, with_kernels=False):
        on_host = extensions.load(CPU)
        kernels = _Kernels(on_host, self) if with_kernels else "it is pretended"
        patches = [
            (torch, "Generator", Generator),
            (torch.cuda, "is_current_stream_capturing", lambda: self.graph is not None),
            (torch.cuda, "is_available", lambda: True),
            (torch.cuda, "default_generators", [torch.default_generator]),
            (extensions, "load", lambda device: on_host if device.type == "cpu" else kernels),
        ]
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            with _Operations(self), self:
                yield self

    def capture(self, call):
        """What `call` returns, and a replay of its work on the GPU, in the same memory."""
        self.graph = graph = []
        try:
            result = call()
        finally:
            self.graph = None

        def replay():
            with torch._C.DisableTorchFunction(), torch.no_grad():
                for launch in graph:
                    launch()

        return result, replay

    def wait(self, cause):
        if self.graph is not None:
            raise CaptureError(f"the host waits for {cause}")
        self.waits.append(cause)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" and (answer := _PLACES.get(getattr(func.__self__, "__name__", ""))):
            return answer(_place(args[0]))
        if name in ("to", "cuda", "cpu"):
            return self._moved(name, *args, **kwargs)
        if name in _TAKES_BOTH:
            return func(*args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        place = GPU if GPU in map(_place, tensors) else CPU
        if place == GPU:
            self._check_operands(name, tensors)
        if kwargs.get("device") is not None and _place_named(kwargs["device"]) in (CPU, GPU):
            place, kwargs["device"] = _place_named(kwargs["device"]), CPU
        if (generator := kwargs.get("generator")) is not None and generator.device != place:
            raise RuntimeError(f"{name} on {place} got a generator on {generator.device}")
        if place == GPU and name in ("tolist", *_FROM_PYTHON):
            self.wait(name)
        return self._run(place, partial(func, *args, **kwargs), tensors)

    def _check_operands(self, name, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on the GPU cannot become a NumPy array")
        if any(each.ndim and _place(each) == CPU for each in tensors):
            if name not in _COPIES_ACROSS or (name != "copy_" and _place(tensors[0]) == CPU):
                raise RuntimeError(f"{name} got tensors on both {CPU} and {GPU}")
            self.wait(f"a copy in {name}")

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            args = (name,)
        elif args and isinstance(args[0], Tensor):
            args = _place(args[0]), args[0].dtype
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        place = _place(tensor) if device is None else _place_named(device)
        is_across = place != _place(tensor)
        if is_across:
            self.wait(f"a copy to {place}")
        real = CPU if place == GPU else place
        moved = partial(tensor.to, real, dtype or tensor.dtype, copy=copy or is_across)
        return self._run(place, moved, [tensor])

    def _run(self, place, call, operands):
        self.is_at_work = place == GPU
        try:
            result = call()
        finally:
            self.is_at_work = False
        for each in _tensors(result) if place == GPU else ():
            if not any(each is operand for operand in operands):
                _memory(each).place = GPU
        return result


class _Operations(TorchDispatchMode):
    """Sees what a torch function does inside, and the backward pass."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or torch's compiler is loaded, which takes seconds.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        gpu, kwargs = self._gpu, kwargs or {}
        if gpu.is_at_work and _makes_the_host_wait(func, args):
            gpu.wait(str(func))
        result = func(*args, **kwargs)
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if gpu.is_at_work and gpu.graph is not None and not is_view:
            gpu.graph.append(
                partial(_again, func, _as_they_lie(args), kwargs, _as_they_lie(result))
            )
        return result


class _Kernels:
    def __init__(self, on_host, gpu):
        self.module, self._on_host, self._gpu = on_host.module, on_host, gpu

    def call(self, *arguments):
        launch = partial(self._on_host.call, *arguments)
        if self._gpu.graph is not None:
            self._gpu.graph.append(launch)
        return launch()


def _makes_the_host_wait(func, args):
    name = func.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    if name == "lift_fresh":  # A list, as an index or a value.
        return args[0].ndim > 0
    return not _READS_VALUES.isdisjoint(func.tags)


def _again(func, args, kwargs, result):
    for old, new in zip(_tensors(result), _tensors(func(*args, **kwargs)), strict=True):
        old.copy_(new)


def _tensors(values):
    if isinstance(values, (list, tuple)):
        return [tensor for each in values for tensor in _tensors(each)]
    return [values] if isinstance(values, Tensor) else []


def _as_they_lie(values):
    """The same memory, in shapes that a later `squeeze_` cannot change."""
    if isinstance(values, (list, tuple)):
        return list(map(_as_they_lie, values))
    return values.detach() if isinstance(values, Tensor) else values


def _place(tensor):
    return getattr(_memory(tensor), "place", tensor.device)


def _memory(tensor):
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


def _place_named(device):
    device = torch.device(device)
    return GPU if device.type == "cuda" else device
