"""The power task's models: those that ship, and those that a user's files make."""

import logging
from collections.abc import Collection
from pathlib import Path

from torch import nn

from advmimo.errors import InputError
from advmimo.models.isolation import evaluating
from advmimo.models.joint import Joint, gather_networks, members, wrapped
from advmimo.models.origin import keep_origin, network_names, origin_of, was_trained_here
from advmimo.models.widths import output_width
from advmimo.tasks.power import fit
from advmimo.tasks.power.foreign import check_networks, input_adapter
from advmimo.tasks.power.networks import summing
from advmimo.tasks.power.settings import Settings, System
from advmimo.tasks.power.shipped import load_networks
from advmimo.tasks.protocol import ModelFiles


def shipped_model(settings: Settings, name: str | None) -> Joint:
    settings.check_built_in_scaling()
    if settings.system != System():
        raise InputError(
            f"the shipped networks are for {System()}; for another system, "
            "train one with `advmimo train` and pass it with --model"
        )
    return load_networks(name or settings.arch, settings.precoder)


def fitting(settings: Settings, network: nn.Module) -> nn.Module:
    """`network`, if it takes a drop's positions and gives a cell's powers."""
    if (outputs := _width(settings, network)) not in (settings.users, settings.users + 1):
        raise InputError(
            f"the network's output width is {outputs}, but a cell has {settings.users} "
            "powers, with or without their sum"
        )
    return network


def alike(settings: Settings, networks: Joint) -> Joint:
    """Where only some cells' networks give the sum of their powers, the rest get that layer."""
    widths = [_width(settings, network) for network in networks]
    return Joint(
        network if width == max(widths) else wrapped(network, after=summing(width).module().eval())
        for network, width in zip(networks, widths, strict=True)
    )


def _width(settings: Settings, network: nn.Module) -> int:
    source = f"{settings.cells} cells of {settings.users} users"
    return output_width(network, settings.input_width, source)


def assemble(settings: Settings, files: ModelFiles) -> Joint:
    adapter, foreign = input_adapter(settings), {path for path, file in files if not file.info}
    bare: list[nn.Module] = []

    def prepare(network: nn.Module, path: Path) -> nn.Module:
        bare.append(fitting(settings, network))
        return wrapped(network, before=adapter) if path in foreign else network

    models = [(path, file.model) for path, file in files]
    joint = alike(settings, gather_networks(models, settings.cells, "cells", prepare))
    info = files[0][1].info
    with evaluating(joint):
        if foreign:
            check_networks(members(joint), bare, network_names(models), settings)
        elif was_trained_here(info):
            keep_origin(joint, info)
    return joint


def fitted_precoder(settings: Settings, model: nn.Module, given: Collection[str]) -> str:
    """The one that `model` was trained for. If the user has `given` another, that is an error."""
    info, figures, chosen = origin_of(model), "", settings.precoder
    if was_trained_here(info):
        precoder: str = info["settings"]["precoder"]
    else:
        probe = fit.probe_of(settings.system)
        inputs = probe.inputs.to(next(model.parameters(), probe.inputs).device)
        with evaluating(model):
            powers = fit.powers_of(members(model), inputs, settings).cpu()
        fit.check_order(powers, probe, [f"network {cell + 1}" for cell in range(settings.cells)])
        verdict = fit.precoder_of(powers, probe)
        precoder, figures = verdict.likelier or chosen, f": {verdict.figures}"
        if precoder != chosen and not verdict.is_sure:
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
