"""advmimo's own model files: each network, and a record of how they were made."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from advmimo.errors import InputError, check_choice, check_non_negative
from advmimo.graph.capturing import NO_SHAPE
from advmimo.graph.ops.base import OPS
from advmimo.io.container import Format
from advmimo.io.files import PathLike
from advmimo.io.limits import check_model_size
from advmimo.io.state_dicts import Factories, Factory, as_factories
from advmimo.io.stored_modules import AnotherFunctionError
from advmimo.io.stored_networks import StoredNetwork, nodes_in
from advmimo.models.joint import Joint
from advmimo.models.noise import Smoothed, without_noise
from advmimo.models.origin import keep_origin
from advmimo.models.state import copied

FORMAT = Format("checkpoint", 2)


@dataclass(frozen=True)
class Checkpoint:
    """A model that was read from advmimo's own file format, with the record of how it was made."""

    model: nn.Module
    """A network, or a `Joint` of them, in eval mode; `Smoothed`, if it was stored so."""
    info: dict[str, Any]
    """What the writer recorded, such as the task, its settings, the data and the recipe."""

    def __post_init__(self) -> None:
        if self.info:
            keep_origin(self.model, self.info)


def save_checkpoint(
    path: PathLike,
    model: nn.Module,
    info: Mapping[str, Any] | None = None,
    *,
    input_shape: Sequence[int] | None = None,
) -> None:
    """Writes a model to one safetensors file, which loads without running any code from it.

    A network whose operations advmimo knows is stored as a graph of them, and loads with no class.
    Any other is stored as weights, and needs its `model_class` to load.

    Args:
        path: The file, usually named `*.safetensors`. One that exists is replaced atomically, and
            missing folders are made.
        model: Any module, a `Joint` of them, or either one `Smoothed`.
        info: What to record beside it, in values that JSON can hold.
        input_shape: The shape of one row of the input, such as `(2, 128)`. Without it, a module
            whose first dense layer does not tell the shape is stored as weights.

    Example:
        >>> import torch
        >>> from advmimo import io
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU())
        >>> io.save_checkpoint("model.safetensors", model, {"note": "untrained"})
        >>> stored = io.load_checkpoint("model.safetensors")
        >>> stored.info, torch.equal(stored.model[0].weight, model[0].weight)
        ({'note': 'untrained'}, True)
    """
    header, tensors = _packed(model, input_shape)
    if any(each.get("module", {}).get("lacks") == NO_SHAPE for each in header["networks"]):
        logging.getLogger(__name__).warning(
            "%s holds weights alone, and will need its class; to store a graph, give input_shape.",
            path,
        )
    FORMAT.write(path, header | {"info": dict(info or {})}, tensors)


def check_storable(
    model: nn.Module, input_shape: Sequence[int] | None, factories: Sequence[Factory] = ()
) -> None:
    """Raises if `model` could not be saved, or if `factories` would load another function."""
    header, tensors = _packed(model, input_shape)
    for place, network in enumerate(_unpacked(json.loads(json.dumps(header)), tensors)):
        if network.graph is None:
            network.built(factories, (), place, set())


def load_checkpoint(
    path: PathLike, model_class: Factories = None, *, known: Sequence[Factory] = ()
) -> Checkpoint:
    """Reads a file that `save_checkpoint` or `advmimo train` wrote, with its record.

    Args:
        path: The checkpoint.
        model_class: What makes the module, as in `load_model`. A network that was stored as weights
            needs it. One that was stored as a graph too then loads as that module.
        known: Further factories to try, such as a task's, for a network that its graph does not
            replace.

    Returns:
        The `model`, on the CPU and in eval mode, and its `info`.

    Raises:
        InputError: The file is damaged or is no checkpoint, or it needs another `model_class`.
    """
    with _opened(path) as (header, stored):
        is_joint, info = header["joint"], dict(header["info"])
        if (noise := header.get("noise")) is not None:
            check_non_negative("its noise", noise)
        # Here, where a layer that cannot be made is blamed on the file.
        twins = [each.twin() for each in stored]
    uses = Counter(tensor for each in stored for tensor in each.tensors())
    shared, networks = {tensor for tensor in uses if uses[tensor] > 1}, []
    for place, (each, twin) in enumerate(zip(stored, twins, strict=True)):
        try:
            network = each.built(as_factories(model_class), known, place, shared)
        except AnotherFunctionError as error:
            raise InputError(f"{path}: {_needs(stored)}. As it is, {error}") from error
        if (network := twin if network is None else network) is None:
            misfit = ". They fit no --model-class that was given" * bool(model_class)
            raise InputError(f"{path}: {_needs(stored)}{misfit}")
        networks.append(network)
    model = Joint(networks) if is_joint else networks[0]
    return Checkpoint(model if noise is None else Smoothed(model, noise), info)


def loading_advice(path: PathLike) -> str | None:
    """Tells whether a checkpoint needs a `model_class` to load, without building its networks.

    Args:
        path: The checkpoint.

    Returns:
        A sentence that names the class and says why it is needed, or None if none is.

    Raises:
        InputError: The file is damaged, or is no checkpoint.
    """
    with _opened(path) as (_, stored):
        return _needs(stored)


def _needs(stored: Sequence[StoredNetwork]) -> str | None:
    modules = {each.module.name: each.module for each in stored if each.module and not each.graph}
    if not modules:
        return None
    options = " ".join(f"--model-class {name}" for name in modules)
    reason = next(iter(modules.values())).lacks
    return (
        f"it holds the weights of a module that is no graph ({reason}); load it with {options}, "
        "where a function that makes the module with no arguments will also do"
    )


def _packed(
    model: nn.Module, input_shape: Sequence[int] | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    row, names = tuple(input_shape or ()) or None, dict[Tensor, str]()
    smoothing = {"noise": model.noise} if isinstance(model, Smoothed) else {}
    model = copied(without_noise(model)).cpu()
    is_joint = type(model) is Joint
    networks = [
        StoredNetwork.of(network, row).describe(names, str(place))
        for place, network in enumerate(model if type(model) is Joint else [model])
    ]
    tensors, firsts, copies = {}, dict[object, str](), {}
    for tensor, name in names.items():
        values = tensor.detach().resolve_conj().flatten().clone().view(torch.uint8).numpy().data
        first = firsts.setdefault(
            (tensor.dtype, tensor.shape, hashlib.sha256(values).digest()), name
        )
        if first == name:
            tensors[name] = tensor.detach()
        else:
            copies[name] = first
    return {"joint": is_joint, "networks": networks, "copies": copies, **smoothing}, tensors


@contextmanager
def _opened(path: PathLike) -> Iterator[tuple[dict[str, Any], list[StoredNetwork]]]:
    with FORMAT.read(path) as (header, tensors):
        if header["format_version"] == 1:
            header |= _from_version_1(header["networks"])
        yield header, _unpacked(header, tensors)


def _unpacked(header: Mapping[str, Any], tensors: dict[str, Tensor]) -> list[StoredNetwork]:
    nodes = [node for entry in header["networks"] for node in nodes_in(entry)]
    copies = {name: tensors[first] for name, first in header["copies"].items()}
    check_model_size(len(nodes), sum(each.numel() for each in (tensors | copies).values()))
    if not header["networks"]:
        raise InputError("it holds no network")
    tensors = tensors | {name: tensor.clone() for name, tensor in copies.items()}
    return [StoredNetwork.restore(entry, tensors) for entry in header["networks"]]


def read_info(path: PathLike) -> dict[str, Any]:
    """A checkpoint's `info`, without building its networks."""
    with FORMAT.read(path) as (header, _):
        return dict(header["info"])


def _from_version_1(networks: Sequence[Sequence[Mapping[str, Any]]]) -> dict[str, Any]:
    """It had lists of layers, each with all the arguments of torch's constructor, and no ties."""
    graphs, copies = list[dict[str, Any]](), dict[str, str]()
    for layers in networks:
        nodes = []
        for index, layer in enumerate(layers):
            check_choice("layer", layer["kind"], OPS)
            kept = layer["arguments"].keys() & OPS[layer["kind"]].field_names
            parameters = layer["tensors"].keys() & {"weight", "bias"}
            own = {name: f"copy {len(graphs)}.{index}.{name}" for name in layer["tensors"]}
            copies |= {own[name]: stored for name, stored in layer["tensors"].items()}
            node = {"op": layer["kind"], "inputs": [index], "tensors": own}
            node["arguments"] = {name: layer["arguments"][name] for name in kept}
            nodes.append(node | {"trainable": dict.fromkeys(parameters, layer["trainable"])})
        graphs.append({"input_shape": None, "nodes": nodes})
    return {"networks": graphs, "copies": copies}
