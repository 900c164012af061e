"""The beam model that a user's files make.

Each network takes the task's flat rows. Layers in front bring those to what it was made for.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.models.joint import Joint, gather_networks
from advmimo.models.origin import keep_origin, network_names, was_trained_here
from advmimo.models.widths import output_width, outputs_on
from advmimo.results.rows import Row
from advmimo.tasks.beam.array_data import read_coordinates
from advmimo.tasks.beam.positions import Area, Positions, scaled_frame
from advmimo.tasks.beam.settings import Settings
from advmimo.tasks.beam.users import SplitUsers, Users
from advmimo.tasks.protocol import ModelFiles


def on_flat_rows(network: nn.Module, row_shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    """From a network that takes rows of that shape, or flat ones; with its number of outputs."""
    width = torch.Size(row_shape).numel()
    if len(row_shape) == 1:
        return network, output_width(network, width, "the data's rows")
    with suppress(InputError):
        return network, output_width(network, width, "the data's rows")
    outputs = outputs_on(network, torch.zeros(2, *row_shape, dtype=torch.float32))
    if outputs.ndim != 2:
        raise InputError("the network must give one tensor, [n, outputs]")
    return behind(nn.Unflatten(1, row_shape), network), outputs.shape[1]


def behind(layer: nn.Module, network: nn.Module) -> nn.Module:
    whole = nn.Sequential(layer, network)
    whole.training = layer.training = network.training
    return whole


def fitting(users: SplitUsers, network: nn.Module) -> nn.Module:
    """`network` on flat rows, if it takes the inputs and scores each beam."""
    network, outputs = on_flat_rows(network, users.row_shape)
    if outputs != users.beams:
        is_open = isinstance(users, Users) or users.has_labels or users.settings.beams
        remedy = f"; if its codebook is the right one, give --beams {outputs}" if is_open else ""
        raise InputError(
            f"the network's output width is {outputs}, but there are {users.beams} beams{remedy}"
        )
    return network


def assemble(users: SplitUsers, files: ModelFiles) -> Joint:
    infos, positions = {path: file.info for path, file in files}, users.positions

    @cache
    def statistics() -> Tensor:
        assert positions is not None
        return scaling_statistics(positions, users.settings)

    def prepare(network: nn.Module, path: Path) -> nn.Module:
        network = fitting(users, network)
        if positions is None:
            return network
        if (area := area_of(infos[path])) is None:
            frame = scaled_frame(users.settings.scaling or "none", statistics())
        elif area == positions.area.text:
            return network
        else:
            own = Area.parse(users.settings.inputs, area)
            own.check_holds(positions.coordinates, "the area that it was trained in")
            frame = own.metres
        return behind(positions.area.metres.layer_to(frame), network)

    models = [(path, file.model) for path, file in files]
    joint = gather_networks(models, users.stations, "base stations", prepare)
    path, first = files[0]
    info = first.info if all(was_trained_here(file.info) for _, file in files) else {}
    if positions is not None and info:
        info = info | {"data": info["data"] | {"area": positions.area.text}}
    written = {"written": path.stat().st_mtime} if path.is_file() else {}  # A module has no file.
    keep_origin(joint, info | {"files": network_names(models)} | written)
    return joint


def area_of(info: Row) -> str | None:
    """That from whose middle a model takes metres, if advmimo trained it on positions."""
    return info["data"].get("area") if was_trained_here(info) else None


def scaling_statistics(positions: Positions, settings: Settings) -> Tensor:
    """The coordinates that a user's networks took their scaling from."""
    is_scaled = settings.scaling not in (None, "none")
    if not is_scaled and settings.inputs != "positions":
        raise InputError(
            "say how it takes degrees, which float32 cannot hold as they are: --scaling min_max or "
            "z_score"
        )
    if settings.statistics is None:
        if is_scaled and settings.split == "all":
            raise InputError(
                "a test set need not have the training positions' extremes or mean; give those "
                "positions as --statistics"
            )
        return positions.coordinates
    coordinates = read_coordinates(settings.statistics, settings)
    Area.around(settings.inputs, coordinates).check_holds(positions.coordinates, "--statistics")
    return coordinates
