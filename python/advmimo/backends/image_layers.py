"""Convolutions of few channels, and max pools, on the CPU kernel while a network trains in torch.

Torch lays channels along the lanes, and so is several times slower on the two of I and Q. Each
layer here saves the tensors that torch's own does, so a checkpoint may run it again in torch.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.backends import extensions
from advmimo.backends.extensions import CPU, has_cpu_kernels
from advmimo.backends.pointers import addresses
from advmimo.graph.folding import are_plain
from advmimo.graph.reading import is_opaque
from advmimo.models.interception import Args, Function, Interceptor, Kwargs

# With more pairs of channels, or on shorter lines, torch can be as fast. And it shares out a large
# image among its threads, which the kernel does not.
_MOST_CHANNEL_PAIRS, _SHORTEST_LINE, _MOST_PIXELS = 512, 16, 2**14
Pair = tuple[int, int]
Sizes = int | Sequence[int]


def image_layers(network: nn.Module) -> AbstractContextManager[object]:
    """Inside it, the convolutions and max pools that suit the CPU kernel run there.

    Args:
        network: What will be called. Nothing changes if it has no convolution, or compiled code.

    Returns:
        A context for the forward pass. The gradients are torch's, but for rounding.
    """
    parts = list(network.modules())
    convolves = any(isinstance(part, nn.Conv1d | nn.Conv2d) for part in parts)
    gains = convolves and has_cpu_kernels(CPU) and not any(map(is_opaque, parts))
    return _OnKernel() if gains else nullcontext()


class _OnKernel(Interceptor):
    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        layer, rank = _LAYERS.get(func, (None, 0))
        found = None if layer is None or _is_transformed() else layer(rank, *args, **kwargs)
        return func(*args, **kwargs) if found is None else found


def _is_transformed() -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return True
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def _convolution(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor | None:
    """As `F.conv2d`, or None to leave it to torch, which also names any fault."""
    if not _are_images(rank, input, weight) or groups != 1 or _pair(stride, rank, 1) != (1, 1):
        return None
    outputs, inputs = weight.shape[:2]
    if inputs * outputs > _MOST_CHANNEL_PAIRS:
        return None
    if bias is not None and not (_is_plain(bias) and bias.shape == (outputs,)):
        return None
    taps, spacing = _plane(weight), _pair(dilation, rank, 1)
    if input.shape[1] != inputs or spacing is None or min(spacing) < 1:
        return None
    reach = (taps[0] - 1) * spacing[0], (taps[1] - 1) * spacing[1]
    if padding == "same" and not (reach[0] % 2 or reach[1] % 2):
        padding = (reach[0] // 2, reach[1] // 2)[-rank:]
    margins = _pair(0 if padding == "valid" else padding, rank, 0)
    if margins is None or not all(0 <= margins[axis] <= reach[axis] for axis in (0, 1)):
        return None
    height, width = (_plane(input)[axis] + 2 * margins[axis] - reach[axis] for axis in (0, 1))
    if width < _SHORTEST_LINE or not 0 < height * width <= _MOST_PIXELS:
        return None
    through: Callable[..., Tensor] = _Convolve.apply
    return through(input, weight, bias, _Geometry(spacing, margins, (height, width)[-rank:]))


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    """As `F.max_pool2d` for windows that touch, or None."""
    window = _pair(kernel_size, rank, 1)
    if window is None or ceil_mode or return_indices or not _are_images(rank, input):
        return None
    given = _pair(window[-rank:] if stride is None else stride, rank, 1)
    if (given, _pair(padding, rank, 0), _pair(dilation, rank, 1)) != (window, (0, 0), (1, 1)):
        return None
    if not all(1 <= window[axis] <= _plane(input)[axis] for axis in (0, 1)):
        return None
    through: Callable[..., Tensor] = _MaxPool.apply
    return through(input, window) if rank == 2 else through(input[:, :, None], window).squeeze(2)


_LAYERS: dict[object, tuple[Callable[..., Tensor | None], int]] = {
    F.conv1d: (_convolution, 1),
    F.conv2d: (_convolution, 2),
    F.max_pool1d: (_max_pool, 1),
    F.max_pool2d: (_max_pool, 2),
}


def _is_plain(tensor: Tensor) -> bool:
    is_dense = are_plain((tensor,), CPU) and not tensor.is_nested
    # The zeros that autograd gives behind a sign have no memory.
    is_lazy = tensor.is_neg() or tensor._is_zerotensor()
    return is_dense and tensor.is_contiguous() and not is_lazy


def _are_images(rank: int, *tensors: Tensor) -> bool:
    return all(_is_plain(each) and each.ndim == rank + 2 and each.numel() for each in tensors)


def _plane(images: Tensor) -> Pair:
    return images.shape[2] if images.ndim == 4 else 1, images.shape[-1]


def _pair(sizes: Sizes | str, rank: int, unused: int) -> Pair | None:
    """Down and across, where a signal is one line. None if `sizes` has another form."""
    given = (sizes,) * rank if isinstance(sizes, int) else sizes
    if not isinstance(given, tuple | list) or [*map(type, given)] != [int] * rank:
        return None
    return given[0] if rank == 2 else unused, given[-1]


class _Geometry(NamedTuple):
    dilation: Pair
    padding: Pair
    output: tuple[int, ...]
    """One size for each of the layer's own axes."""

    def sizes(self, x: Tensor, weight: Tensor) -> tuple[int, ...]:
        """In the order of csrc/cpu/images/bindings.h."""
        channels = *x.shape[:2], len(weight)
        return *channels, *_plane(x), *_plane(weight), *self.dilation, *self.padding


def _launch(name: str, sizes: tuple[int, ...], *arrays: Tensor | None) -> None:
    extensions.kernels(CPU).call(name, sizes, addresses(*arrays))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        outputs = x.new_empty(len(x), len(weight), *geometry.output)
        _launch("convolve", geometry.sizes(x, weight), x, weight, bias, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, behind: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), geometry, wanted = ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad[:3]
        behind, rank = behind.contiguous(), len(geometry.output)
        # Only torch's can be differentiated again.
        if (
            torch.is_grad_enabled()
            or _is_transformed()
            or not all(map(_is_plain, (x, weight, behind)))
        ):
            window = [1] * rank, geometry.padding[-rank:], geometry.dilation[-rank:]
            layer = [len(weight)], *window, False, [0] * rank, 1
            return *torch.ops.aten.convolution_backward(behind, x, weight, *layer, wanted), None
        sizes, of_x, of_weight, of_bias = geometry.sizes(x, weight), None, None, None
        if wanted[0]:
            _launch("convolve_backward", sizes, behind, weight, of_x := x.new_empty(x.shape))
        if wanted[1] or wanted[2]:
            of_weight, of_bias = x.new_empty(weight.shape), x.new_empty(len(weight))
            _launch("convolution_gradients", sizes, x, behind, of_weight, of_bias)
        return of_x, of_weight, of_bias if wanted[2] else None, None


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Pair) -> Tensor:
        rows, (height, width) = x.shape[:2], _plane(x)
        outputs = x.new_empty(*rows, height // window[0], width // window[1])
        places = torch.empty_like(outputs, dtype=torch.int64)
        _launch("max_pool", (math.prod(rows), height, width, *window), x, outputs, places)
        ctx.save_for_backward(x, places)
        ctx.window = window
        return outputs

    @staticmethod
    def backward(ctx: Any, behind: Tensor) -> tuple[Tensor, None]:
        x, places = ctx.saved_tensors
        layer = ctx.window, ctx.window, (0, 0), (1, 1), False
        return torch.ops.aten.max_pool2d_with_indices_backward(behind, x, *layer, places), None
