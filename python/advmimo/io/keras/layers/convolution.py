"""Convolutions: plain, depthwise, separable and transposed."""

from torch import Tensor

from advmimo.graph.ops.base import Shape, Unsupported
from advmimo.graph.ops.convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from advmimo.graph.ops.windows import Sides
from advmimo.io.keras.calls import Call, converts
from advmimo.io.keras.indexing import padded, sliced
from advmimo.io.keras.layers.core import activated
from advmimo.io.keras.values import Value

_OPTIONS = (
    "filters kernel_size strides padding data_format dilation_rate activation use_bias groups"
)


def rank_of(call: Call) -> int:
    """The number of spatial axes, which is in the name of the layer's class."""
    return 1 if "1D" in call.layer.kind else 2


def same_sides(call: Call, sizes: Shape, spans: Shape, strides: Shape) -> Sides:
    """The padding that gives ⌈size / stride⌉ windows of each span, with any odd number after."""
    if call.layer.origin.backend == "theano" and (max(strides) > 1 or any(~n & 1 for n in spans)):
        raise call.layer.unsupported("with Theano's padding='same', and a stride or an even size,")
    axes = zip(sizes, spans, strides, strict=True)
    totals = (max(span - 1 - (size - 1) % stride, 0) for size, span, stride in axes)
    return tuple((total // 2, total - total // 2) for total in totals)


@converts("Conv1D Conv2D", _OPTIONS)
def _convolution(call: Call) -> Value:
    x = call.planes(rank_of(call))
    filters, groups = call.config["filters"], call.config.get("groups", 1)
    weight = call.parameter("kernel", _kernel(call, "kernel", x.stored_shape[0] // groups, filters))
    return activated(call, _convolved(call, x, weight, call.bias(filters), groups))


@converts("DepthwiseConv1D DepthwiseConv2D", f"{_OPTIONS} depth_multiplier")
def _depthwise(call: Call) -> Value:
    x = call.planes(rank_of(call))
    weight = _depthwise_weight(call, x)
    return activated(call, _convolved(call, x, weight, call.bias(len(weight)), x.stored_shape[0]))


@converts("SeparableConv1D SeparableConv2D", f"{_OPTIONS} depth_multiplier")
def _separable(call: Call) -> Value:
    rank, filters = rank_of(call), call.config["filters"]
    x = call.planes(rank)
    x = _convolved(call, x, _depthwise_weight(call, x), None, x.stored_shape[0])
    kernel = call.array("pointwise_kernel", *[1] * rank, x.stored_shape[0], filters)
    weight = call.parameter("pointwise_kernel", kernel.permute(-1, -2, *range(rank)))
    return activated(call, x.apply((Conv1d, Conv2d)[rank - 1](weight, call.bias(filters))))


@converts("Conv1DTranspose Conv2DTranspose", f"{_OPTIONS} output_padding")
def _transposed(call: Call) -> Value:
    rank, filters, padding = rank_of(call), call.config["filters"], call.config["padding"]
    if padding not in ("valid", "same"):
        raise call.layer.refused("padding")
    if call.layer.origin.backend == "theano":
        raise call.layer.unsupported("from Theano")
    x = call.planes(rank)
    weight = call.parameter("kernel", _kernel(call, "kernel", filters, x.stored_shape[0]))
    spans, strides, dilation = _window(call)
    extra = call.config.get("output_padding")
    extras = extra if isinstance(extra, list) else [extra] * rank
    cuts = [_cuts(padding, *axis) for axis in zip(spans, strides, extras, strict=True)]
    # The op cuts both ends alike, and can put some back at the far one.
    returned = tuple(max(before - after, 0) for before, after in cuts)
    options = strides, tuple(before for before, _ in cuts), returned, dilation
    x = x.apply((ConvTranspose1d, ConvTranspose2d)[rank - 1](weight, call.bias(filters), *options))
    for axis, (before, after) in zip(x.order[1:], cuts, strict=True):
        x = sliced(x, axis, slice(before - after)) if after > before else x
    return activated(call, x)


def _cuts(padding: str, span: int, stride: int, extra: int | None) -> tuple[int, int]:
    """What Keras takes off the two ends of a whole transposed convolution; below 0, it adds."""
    if padding == "valid":
        return 0, min(span - stride, 0) if extra is None else -extra
    total = span - stride if extra is None else span - span % 2 - extra
    before = max(total // 2, 0)
    return before, total - before


def _window(call: Call) -> tuple[Shape, Shape, Shape]:
    """Along each axis: the span of the dilated kernel, the stride and the dilation."""
    rank = rank_of(call)
    strides, dilation = (
        call.sizes(name, rank, [1] * rank) for name in ("strides", "dilation_rate")
    )
    widths = zip(call.sizes("kernel_size", rank), dilation, strict=True)
    return tuple((width - 1) * step + 1 for width, step in widths), strides, dilation


def _kernel(call: Call, name: str, *channels: int) -> Tensor:
    """Keras's `[*kernel_size, a, b]` as `[b, a, *kernel_size]`."""
    rank = rank_of(call)
    kernel = call.array(name, *call.sizes("kernel_size", rank), *channels)
    kernel = kernel.permute(-1, -2, *range(rank))
    if call.layer.origin.backend != "theano":
        return kernel
    # Theano convolves, where all others correlate.
    return call.weights.derived(kernel.shape, lambda: kernel.flip(list(range(2, 2 + rank))))


def _depthwise_weight(call: Call, x: Value) -> Tensor:
    kernel = _kernel(call, "depthwise_kernel", x.stored_shape[0], call.config["depth_multiplier"])
    return call.parameter("depthwise_kernel", kernel.transpose(0, 1).flatten(0, 1).unsqueeze(1))


def _convolved(call: Call, x: Value, weight: Tensor, bias: Tensor | None, groups: int) -> Value:
    """`x` lies with its channels first."""
    kind = (Conv1d, Conv2d)[rank_of(call) - 1]
    spans, strides, dilation = _window(call)
    match call.config["padding"]:
        case "valid":
            sides: Sides = ((0, 0),) * kind.rank
        case "causal":
            sides = tuple((span - 1, 0) for span in spans)
        case "same":
            sides = same_sides(call, x.stored_shape[1:], spans, strides)
        case other:
            raise Unsupported(f"it has the padding {other!r}")
    before, after = zip(*sides, strict=True)
    if before == after:
        return x.apply(kind(weight, bias, strides, before, dilation, groups))
    if call.config["padding"] == "same" and max(strides) == 1:
        return x.apply(kind(weight, bias, strides, "same", dilation, groups))
    x = padded(x, ((0, 0), *sides) if call.channels_first else (*sides, (0, 0)))
    return x.apply(kind(weight, bias, strides, (0,), dilation, groups))
