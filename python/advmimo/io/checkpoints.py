"""advmimo's own model files: each network's graph, and a record of how they were made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from advmimo.errors import check_choice
from advmimo.graph.core import Graph
from advmimo.graph.ops.base import OPS
from advmimo.graph.storing import describe, graph_of_layers, restore
from advmimo.graph.twin import twin
from advmimo.io.files import Format, PathLike
from advmimo.io.limits import check_model_size, within_limits
from advmimo.models.joint import Joint
from advmimo.models.origin import keep_origin

FORMAT = Format("checkpoint", 2)


@dataclass(frozen=True)
class Checkpoint:
    model: nn.Module
    """An `nn.Sequential`, or a `Joint` of them, in eval mode."""
    info: dict[str, Any]
    """What the writer recorded, such as the task, its settings, the data and the recipe."""

    def __post_init__(self) -> None:
        if self.info:
            keep_origin(self.model, self.info)


def check_storable(model: nn.Module) -> list[Graph]:
    """The graphs that a checkpoint of `model` holds, or an error that names the layer."""
    return [graph_of_layers(each) for each in (model if type(model) is Joint else [model])]


def save_checkpoint(
    path: PathLike, model: nn.Module, info: Mapping[str, Any] | None = None
) -> None:
    """Stores an `nn.Sequential`, nested or not, or a `Joint` of them; shared tensors only once."""
    names: dict[Tensor, str] = {}
    graphs = [describe(graph, names, str(at)) for at, graph in enumerate(check_storable(model))]
    header = {"joint": type(model) is Joint, "networks": graphs, "info": dict(info or {})}
    FORMAT.write(path, header, {name: tensor for tensor, name in names.items()})


def load_checkpoint(path: PathLike) -> Checkpoint:
    with FORMAT.read(path) as (header, tensors):
        graphs = header["networks"]
        if header["format_version"] == 1:
            graphs = list(map(_from_version_1, graphs))
        nodes = [node for graph in graphs for node in graph["nodes"]]
        used = (tensors[name] for node in nodes for name in node["tensors"].values())
        check_model_size(len(nodes), sum(tensor.numel() for tensor in used))
        networks = [twin(within_limits(restore(graph, tensors))) for graph in graphs]
        return Checkpoint(Joint(networks) if header["joint"] else networks[0], dict(header["info"]))


def read_info(path: PathLike) -> dict[str, Any]:
    """A checkpoint's `info`, without building its networks."""
    with FORMAT.read(path) as (header, _):
        return dict(header["info"])


def _from_version_1(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """It had a list of layers, each with all the arguments of torch's constructor."""
    nodes = []
    for index, layer in enumerate(layers):
        check_choice("layer", layer["kind"], OPS)
        kept = layer["arguments"].keys() & OPS[layer["kind"]].field_names
        parameters = layer["tensors"].keys() & {"weight", "bias"}
        node = {"op": layer["kind"], "inputs": [index], "tensors": layer["tensors"]}
        node["arguments"] = {name: layer["arguments"][name] for name in kept}
        nodes.append(node | {"trainable": dict.fromkeys(parameters, layer["trainable"])})
    return {"input_shape": None, "nodes": nodes}
