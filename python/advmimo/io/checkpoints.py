"""advmimo's own model files: dense networks and a record of how they were made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.io.files import Format, PathLike
from advmimo.io.layers import build_layer, build_network, check_size, describe_layer
from advmimo.models.joint import Joint
from advmimo.models.origin import keep_origin

FORMAT = Format("checkpoint", 1)


@dataclass(frozen=True)
class Checkpoint:
    model: nn.Module
    """An `nn.Sequential`, or a `Joint` of them, in eval mode."""
    info: dict[str, Any]
    """What the writer recorded, such as the task, its settings, the data and the recipe."""

    def __post_init__(self) -> None:
        if self.info:
            keep_origin(self.model, self.info)


def check_storable(model: nn.Module) -> None:
    for network in model if type(model) is Joint else [model]:
        if type(network) is not nn.Sequential:
            raise InputError(f"a checkpoint holds nn.Sequential, not {type(network).__name__}")
        for layer in network:
            describe_layer(layer)


def save_checkpoint(
    path: PathLike, model: nn.Module, info: Mapping[str, Any] | None = None
) -> None:
    """Stores an `nn.Sequential` or a `Joint` of them. Shared tensors are stored once."""
    check_storable(model)
    tensors: dict[str, Tensor] = {}
    stored_as: dict[int, str] = {}

    def store(prefix: str, layer: nn.Module) -> dict[str, Any]:
        kind, arguments = describe_layer(layer)
        state = layer.state_dict(keep_vars=True)
        for name, tensor in state.items():
            tensors[stored_as.setdefault(id(tensor), f"{prefix}.{name}")] = tensor
        return {
            "kind": kind,
            "arguments": arguments,
            "tensors": {name: stored_as[id(tensor)] for name, tensor in state.items()},
            "trainable": all(parameter.requires_grad for parameter in layer.parameters()),
        }

    networks = []
    for index, network in enumerate(model if type(model) is Joint else [model]):
        assert isinstance(network, nn.Sequential)
        networks.append([store(f"{index}.{depth}", layer) for depth, layer in enumerate(network)])
    header = {"joint": type(model) is Joint, "networks": networks, "info": dict(info or {})}
    FORMAT.write(path, header, tensors)


def load_checkpoint(path: PathLike) -> Checkpoint:
    with FORMAT.read(path) as (header, tensors):
        layers = [layer for network in header["networks"] for layer in network]
        used = (tensors[name] for layer in layers for name in layer["tensors"].values())
        check_size(len(layers), sum(tensor.numel() for tensor in used))
        networks = [
            build_network(_restore(layer, tensors) for layer in network)
            for network in header["networks"]
        ]
        return Checkpoint(Joint(networks) if header["joint"] else networks[0], dict(header["info"]))


def read_info(path: PathLike) -> dict[str, Any]:
    """A checkpoint's `info`, without building its networks."""
    with FORMAT.read(path) as (header, _):
        return dict(header["info"])


def _restore(layer: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> nn.Module:
    state = {name: tensors[stored] for name, stored in layer["tensors"].items()}
    return build_layer(layer["kind"], layer["arguments"], state).requires_grad_(layer["trainable"])
