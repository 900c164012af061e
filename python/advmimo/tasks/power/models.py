"""The power task's models: those that ship, and those that a user's files make."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.graph.ops.layout import Reshape
from advmimo.graph.twin import twin_input_shape
from advmimo.io.files import parsing
from advmimo.models.isolation import evaluating
from advmimo.models.joint import Joint, gather_networks, members, wrapped
from advmimo.models.origin import keep_origin, network_names, origin_of, was_trained_here
from advmimo.models.widths import input_width, outputs_on
from advmimo.tasks.power import central, fit
from advmimo.tasks.power.foreign import check_networks, input_adapter, output_adapter
from advmimo.tasks.power.foreign_fading import links_of, links_with
from advmimo.tasks.power.networks import summing
from advmimo.tasks.power.settings import LOCAL_LINKS, Settings, System
from advmimo.tasks.power.shipped import load_networks
from advmimo.tasks.protocol import ModelFiles


def shipped_model(settings: Settings, name: str | None) -> Joint:
    settings.check_built_in_scaling()
    if settings.system != System():
        raise InputError(
            f"the shipped networks are for {System()}; for another system, "
            "train one with `advmimo train` and pass it with --model"
        )
    # A central model can have a shipped one as its surrogate, which is named.
    if settings.takes_fading or (settings.central and name is None):
        options = " --central" * settings.central + " --inputs fading" * settings.takes_fading
        raise InputError(
            "the shipped networks take positions, one for each cell; train one with "
            f"`advmimo train{options}` and pass it with --model"
        )
    return load_networks(name or settings.arch, settings.precoder)


def adapted(settings: Settings, network: nn.Module, cell: int) -> nn.Module:
    """A user's network for that cell, or for all, as it takes the task's inputs."""
    return wrapped(_bare(settings, network), before=input_adapter(settings, cell))


def _bare(settings: Settings, network: nn.Module) -> nn.Module:
    """A user's network on flat rows of its own inputs, with outputs in mW."""
    return wrapped(_on_flat_rows(settings, network), after=output_adapter(settings) or None)


def _on_flat_rows(settings: Settings, network: nn.Module) -> nn.Module:
    """A file's network may take its gains along several axes."""
    shape = twin_input_shape(network) or ()
    if settings.takes_fading and len(shape) > 1 and math.prod(shape) == _own_width(settings):
        return wrapped(network, before=Reshape(shape).module().eval())
    return network


def _own_width(settings: Settings) -> int:
    """Of the input of a user's network."""
    if settings.takes_fading:
        return links_of(settings, settings.links).shape[1]
    return settings.input_width


def is_central(settings: Settings, network: nn.Module, is_users: bool = True) -> bool:
    """Whether it gives all cells' powers, and not one cell's. A network that fits neither stops."""
    width = _own_width(settings) if is_users else settings.network_width
    rows = torch.zeros(2, width, dtype=torch.float32)
    try:
        shape = tuple(outputs_on(_on_flat_rows(settings, network), rows).shape[1:])
    except InputError as error:
        own = math.prod(twin_input_shape(network) or (input_width(network),))
        if own in (0, width):
            raise
        raise InputError(_wrong_width(settings, own, width)) from error
    cells, users = settings.cells, settings.users
    if central.serves_all_cells(shape, settings):
        if is_users and settings.links in LOCAL_LINKS and cells > 1:
            raise InputError(
                f"--links {settings.links} is for a network in each cell; a central one takes "
                "all, all_by_cell, all_by_user or serving"
            )
        return True
    if shape not in ((users,), (users + 1,)):
        given = f"width is {shape[0]}" if len(shape) == 1 else f"shape is {list(shape)}"
        raise InputError(
            f"the network's output {given}, but a cell has {users} powers, with or without their "
            f"sum, and all cells {cells * users} or {cells * (users + 1)}; --cells and --users "
            "set those"
        )
    return False


def _wrong_width(settings: Settings, own: int, wanted: int) -> str:
    text = (
        f"the network's input width is {own}, but {settings.cells} cells of {settings.users} "
        f"users give {wanted}"
    )
    if settings.takes_fading and own == settings.input_width:
        return f"{text} gains; for positions leave out --inputs fading"
    if links := links_with(own, settings):
        needed = "" if settings.takes_fading else "--inputs fading and "
        return f"{text}; for {own} gains give {needed}--links {' or '.join(links)}"
    return text


def for_one_cell(settings: Settings, network: nn.Module, is_users: bool = True) -> nn.Module:
    """`network`, if it gives a cell's powers."""
    if is_central(settings, network, is_users):
        raise InputError("this network gives all cells' powers, so give it alone")
    return network


def alike(settings: Settings, networks: Sequence[nn.Module]) -> Joint:
    """Where only some cells' networks give the sum of their powers, the rest get that layer."""
    widths = [central.output_shape(network, settings)[0] for network in networks]
    return Joint(
        network if width == max(widths) else wrapped(network, after=summing(width).module().eval())
        for network, width in zip(networks, widths, strict=True)
    )


def assemble(settings: Settings, files: ModelFiles) -> nn.Module:
    """A `Joint` of a network for each cell, or a central network."""
    (path, first), *others = files
    if not others and not isinstance(first.model, Joint):
        with parsing(path, "network"):
            is_one = is_central(settings, first.model.float(), is_users=not first.info)
    else:
        is_one = False
    model = _central(settings, files) if is_one else _for_each_cell(settings, files)
    if all(file.info for _, file in files) and was_trained_here(first.info):
        keep_origin(model, first.info)
    return model


def _central(settings: Settings, files: ModelFiles) -> nn.Module:
    ((path, file),) = files
    network, settings = file.model, replace(settings, central=True)
    if file.info:
        return central.as_central(network, settings)
    model = central.as_central(adapted(settings, network, 0), settings)
    bare = [_Cell(_bare(settings, network), cell, settings) for cell in range(settings.cells)]
    names = [f"{path} (cell {cell + 1})" for cell in range(settings.cells)]
    with evaluating(model):
        check_networks(members(central.by_cell(model, settings)), bare, names, settings, model)
    return model


class _Cell(nn.Module):
    """A cell's outputs of a central network, whatever that takes."""

    def __init__(self, network: nn.Module, cell: int, system: System) -> None:
        super().__init__()
        self.network, self.cell, self.cells = network, cell, system.cells

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.network(x)
        return outputs.reshape(len(x), self.cells, -1)[:, self.cell]


def _for_each_cell(settings: Settings, files: ModelFiles) -> Joint:
    foreign = {path for path, file in files if not file.info}
    bare: list[nn.Module] = []

    def prepare(network: nn.Module, path: Path) -> nn.Module:
        for_one_cell(settings, network, path in foreign)
        cell = len(bare) % settings.cells
        bare.append(_bare(settings, network) if path in foreign else network)
        return adapted(settings, network, cell) if path in foreign else network

    models = [(path, file.model) for path, file in files]
    joint = alike(settings, members(gather_networks(models, settings.cells, "cells", prepare)))
    if foreign:
        with evaluating(joint):
            check_networks(members(joint), bare, network_names(models), settings)
    return joint


def fitted_central(settings: Settings, model: nn.Module, given: Collection[str]) -> bool:
    """Whether `model` is one network for all cells."""
    if isinstance(model, Joint):
        if settings.central and "central" in given:
            raise InputError("--central is for one network, but the model has one for each cell")
        return False
    shape = central.output_shape(model, settings)
    if len(shape) != 2 or not central.serves_all_cells(shape, settings):
        raise InputError(
            "the model must be a Joint, of a network for each cell; or a central one that gives "
            f"[n, {settings.cells}, {settings.users}], with or without each cell's sum"
        )
    return True


def fitted_precoder(settings: Settings, model: nn.Module, given: Collection[str]) -> str:
    """The one that `model` was trained for. If the user has `given` another, that is an error."""
    info, figures, chosen = origin_of(model), "", settings.precoder
    if was_trained_here(info):
        precoder: str = info["settings"]["precoder"]
    else:
        probe = fit.probe_of(settings.system)
        inputs = probe.inputs_for(settings).to(next(model.parameters(), probe.inputs).device)
        with evaluating(model):
            powers = fit.powers_of(list(central.by_cell(model, settings)), inputs, settings).cpu()
        fit.check_order(powers, probe, [f"network {cell + 1}" for cell in range(settings.cells)])
        verdict = fit.precoder_of(powers, probe)
        precoder, figures = verdict.likelier or chosen, f": {verdict.figures}"
        if precoder != chosen and (settings.takes_fading or not verdict.is_sure):
            # Gains hold no angles, so a network of them for MR resembles one for M-MMSE.
            if "precoder" in given:
                return chosen
            raise InputError(f"give --precoder, which these networks do not settle{figures}")
    if precoder != chosen and "precoder" in given:
        raise InputError(
            f"the networks were trained with precoder {precoder}, not {chosen}{figures}"
        )
    if precoder != chosen and figures:
        logging.getLogger(__name__).warning("Taking --precoder %s%s.", precoder, figures)
    return precoder
