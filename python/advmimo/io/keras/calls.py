"""One call of a layer, and the registry of the functions that turn calls into ops."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from advmimo.errors import InputError
from advmimo.graph.ops.base import Shape, Unsupported
from advmimo.io.keras.description import Layer
from advmimo.io.keras.stores import Slot
from advmimo.io.keras.values import Value
from advmimo.io.keras.weights import Weights

# These shape training, building or speed, and no output of the trained network.
_HARMLESS = {
    *("name", "trainable", "dtype", "autocast", "dynamic", "fused", "synchronized", "seed"),
    *("renorm", "renorm_clipping", "renorm_momentum", "virtual_batch_size"),
    *("input_dim", "input_length", "rank", "unit_forget_bias", "implementation", "unroll"),
}
_HARMLESS_ENDINGS = ("_initializer", "_regularizer", "_constraint", "_shape")


@dataclass(frozen=True)
class Call:
    layer: Layer
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    weights: Weights
    evaluate: Callable[["Call"], list[Any]]
    """Gives the results of a call of some other layer."""

    @property
    def config(self) -> Mapping[str, Any]:
        return self.layer.config

    @property
    def inputs(self) -> list[Value]:
        """The first argument, as a list."""
        first = self.args[0]
        if isinstance(first, dict):
            return [first[key] for key in sorted(first)]
        return first if isinstance(first, list) else [first]

    @property
    def x(self) -> Value:
        """The input of a layer that takes one."""
        if len(self.args) + len(self.inputs) != 2 or not isinstance(self.inputs[0], Value):
            raise Unsupported("it takes one tensor, and is given something else")
        return self.inputs[0]

    @property
    def channels_first(self) -> bool:
        return self.config.get("data_format") == "channels_first"

    def planes(self, rank: int) -> Value:
        """The input, of `rank` axes beside its channels, lying with those first."""
        if self.x.rank != rank + 1:
            raise Unsupported(f"it cannot take rows of shape {list(self.x.shape)}")
        return self.x.with_first(0 if self.channels_first else rank)

    def sizes(self, option: str, rank: int, default: Sequence[int] | None = None) -> Shape:
        """An option with a size for each of `rank` axes, or one for all."""
        given = self.config.get(option) or default
        sizes = tuple(given) if isinstance(given, list | tuple) else (given,) * rank
        if len(sizes) != rank or not all(type(size) is int and size > 0 for size in sizes):
            raise self.layer.refused(option)
        return sizes  # type: ignore[return-value]

    def array(self, name: str, *shape: int) -> Tensor:
        """A weight. A layer asks for its own in the order in which Keras makes them."""
        return self.weights.array(Slot(self.layer, name), shape)

    def parameter(
        self, name: str, values: Tensor, form: Hashable = None, *, frozen: bool = False
    ) -> Tensor:
        """`values` is that weight, rearranged; `form` tells the ways of doing that apart."""
        trainable = self.layer.trainable and not frozen
        return self.weights.parameter(Slot(self.layer, name), values, form, trainable)

    def bias(self, width: int) -> Tensor | None:
        has_bias = self.config.get("use_bias", True)
        return self.parameter("bias", self.array("bias", width)) if has_bias else None

    def run(self, layer: Layer, *args: Any, **kwargs: Any) -> list[Any]:
        """The results of a layer inside this one."""
        options = kwargs | {"training": self.kwargs.get("training") or kwargs.get("training")}
        return self.evaluate(Call(layer, args, options, self.weights, self.evaluate))

    def check_not_training(self) -> None:
        if self.kwargs.get("training"):
            raise InputError(
                f"{self.layer} is called with training=True, so its outputs are random or depend "
                "on the batch; save the model without that argument"
            )


Convert = Callable[[Call], Value | list[Value]]


class Conversion(NamedTuple):
    convert: Convert
    options: frozenset[str]
    """Those that it follows, or that change nothing. Any other must be unset."""
    arguments: frozenset[str]
    """The same for a call's keywords."""
    spans_time: bool
    """Whether it takes further leading axes, and treats each place along them alike."""


CONVERSIONS: dict[str, Conversion] = {}
"""By the layer's class."""


def converts(
    kinds: str, options: str = "", arguments: str = "", *, spans_time: bool = False
) -> Callable[[Convert], Convert]:
    """Registers a function for some classes of layer. Each string has names between spaces."""

    def register(convert: Convert) -> Convert:
        known = frozenset(options.split()), frozenset(["training", *arguments.split()])
        CONVERSIONS.update(dict.fromkeys(kinds.split(), Conversion(convert, *known, spans_time)))
        return convert

    return register


def check_layer(layer: Layer) -> None:
    """Raises unless its conversion computes what it does."""
    if layer.kind == "Lambda":
        raise InputError(
            f"{layer} is not supported, since loading runs no code from a file; apply its "
            "operations to the tensor directly, as in x * 2 or keras.ops.mean(x, axis=1)"
        )
    if layer.kind not in CONVERSIONS:
        raise layer.unsupported()
    # Whole numbers are rounded or quantised. Floats of any width are computed as float32.
    dtype = layer.config.get("dtype") or "float32"
    dtype = dtype if isinstance(dtype, str) else dtype["config"].get("name", dtype["class_name"])
    if dtype.removeprefix("mixed_") not in ("float16", "bfloat16", "float32", "float64"):
        raise layer.unsupported(f"with dtype={dtype!r}")
    followed = CONVERSIONS[layer.kind].options
    for key, value in layer.config.items():
        if value and not (key in followed or key in _HARMLESS or key.endswith(_HARMLESS_ENDINGS)):
            raise layer.refused(key)
