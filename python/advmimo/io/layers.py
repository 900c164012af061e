"""The torch layers that a model file can hold, and building them from stored tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from advmimo.arrays import check_finite
from advmimo.errors import InputError, check_choice
from advmimo.models.layers import Affine, SumLimit

MAX_PARAMETERS = 2**28
MAX_LAYERS = 10_000

# For each stored name: the class, and the attributes that are its constructor's arguments.
_LAYERS: dict[str, tuple[type[nn.Module], tuple[str, ...]]] = {
    "linear": (nn.Linear, ("in_features", "out_features")),
    "batch_norm": (
        nn.BatchNorm1d,
        ("num_features", "eps", "momentum", "affine", "track_running_stats"),
    ),
    "dropout": (nn.Dropout, ("p",)),
    "elu": (nn.ELU, ("alpha",)),
    "relu": (nn.ReLU, ()),
    "leaky_relu": (nn.LeakyReLU, ("negative_slope",)),
    "tanh": (nn.Tanh, ()),
    "sigmoid": (nn.Sigmoid, ()),
    "affine": (Affine, ("width",)),
    "layer_norm": (nn.LayerNorm, ("normalized_shape", "eps")),
    "sum_limit": (SumLimit, ("count", "total")),
}


def describe_layer(layer: nn.Module) -> tuple[str, dict[str, Any]]:
    """The kind and the arguments from which `build_layer` makes `layer` again."""
    for kind, (layer_class, names) in _LAYERS.items():
        if type(layer) is layer_class:
            return kind, {name: getattr(layer, name) for name in names}
    raise InputError(f"a checkpoint cannot hold a layer of type {type(layer).__name__}")


def build_layer(kind: str, arguments: Mapping[str, Any], state: Mapping[str, Tensor]) -> nn.Module:
    """A layer that owns a copy of `state`. It draws no random numbers."""
    check_choice("layer", kind, _LAYERS)
    layer_class, names = _LAYERS[kind]
    keywords = {name: arguments[name] for name in names}
    for name, value in keywords.items():
        if value is not None:
            check_finite(torch.tensor(value), f"{name} of a {kind} layer")
    for name, tensor in state.items():
        check_finite(tensor, f"the {name} of a {kind} layer")
    if layer_class is nn.Linear:
        keywords["bias"] = "bias" in state
    with torch.device("meta"):
        layer = layer_class(**keywords)
    copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in state.items()}
    layer.load_state_dict(copies, assign=True)
    return layer


def linear_layer(weight: Tensor, bias: Tensor | None = None) -> nn.Module:
    """From a weight `[outputs, inputs]`; the bias is 0 unless given."""
    widths = {"in_features": weight.shape[1], "out_features": weight.shape[0]}
    state = {"weight": weight, "bias": weight.new_zeros(len(weight)) if bias is None else bias}
    return build_layer("linear", widths, state)


def random_layer(
    inputs: int, outputs: int, spread: float, generator: torch.Generator, bias: float = 0.0
) -> nn.Module:
    """An untrained float32 dense layer; its weights are normal, with the deviation `spread`."""
    weight = spread * torch.randn(outputs, inputs, generator=generator, dtype=torch.float32)
    return linear_layer(weight, weight.new_full((outputs,), bias))


def affine_layer(centre: Any = 0.0, scale: Any = 1.0, shift: Any = 0.0) -> nn.Module:
    """(x - centre) · scale + shift, from numbers or from a value for each feature."""
    parts = torch.broadcast_tensors(
        *(torch.as_tensor(part).float().reshape(-1) for part in (centre, scale, shift))
    )
    return build_layer(
        "affine",
        {"width": len(parts[0])},
        dict(zip(("centre", "scale", "shift"), parts, strict=True)),
    )


def end_widths(network: nn.Module) -> tuple[int, int]:
    """The inputs of its first dense layer, and the outputs of its last."""
    dense = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    return (dense[0].in_features, dense[-1].out_features) if dense else (0, 0)


@torch.no_grad()
def output_width(network: nn.Module, inputs: int, source: str) -> int:
    """By trying rows of `inputs` numbers, which `source` gives, since a module can be anything."""
    try:
        outputs = network(torch.zeros(2, inputs, dtype=torch.float32))
    except (RuntimeError, ValueError) as error:
        if end_widths(network)[0] not in (0, inputs):
            raise InputError(
                f"the network's input width is {end_widths(network)[0]}, but {source} give {inputs}"
            ) from error
        raise InputError(f"the network fails on rows of {inputs} numbers: {error}") from error
    if not isinstance(outputs, Tensor) or outputs.ndim != 2:
        raise InputError("the network must give one tensor, [n, outputs]")
    return outputs.shape[1]


def build_network(layers: Iterable[nn.Module]) -> nn.Sequential:
    """The layers in a chain, in eval mode, if their widths fit."""
    network = nn.Sequential(*layers)
    if not any(isinstance(layer, nn.Linear) for layer in network):
        raise InputError("the network has no dense layer")
    width = None
    for layer in network:
        takes = getattr(layer, "in_features", None) or getattr(layer, "num_features", None)
        takes = layer.width if isinstance(layer, Affine) and layer.width > 1 else takes
        if takes and width and takes != width:
            raise InputError(f"a layer of {width} outputs feeds one of {takes} inputs")
        width = getattr(layer, "out_features", takes or width)
    return network.eval()


def check_size(layers: int, parameters: int) -> None:
    """Refuses a model by its declared size, before any of it is built."""
    if layers > MAX_LAYERS:
        raise InputError(f"has {layers:,} layers; the limit is {MAX_LAYERS:,}")
    if parameters > MAX_PARAMETERS:
        raise InputError(f"has {parameters:,} parameters; the limit is {MAX_PARAMETERS:,}")
