"""The beam model that a user's files make. None ships."""

from torch import nn

from advmimo.errors import InputError
from advmimo.models.joint import Joint, gather_networks
from advmimo.models.origin import keep_origin, network_names, was_trained_here
from advmimo.models.widths import output_width
from advmimo.tasks.beam.users import SplitUsers
from advmimo.tasks.protocol import ModelFiles


def fitting(users: SplitUsers, network: nn.Module) -> nn.Module:
    """`network`, if it takes the pilots and scores each beam."""
    outputs, beams = (
        output_width(network, users.inputs.shape[1], "the pilots"),
        users.settings.beams,
    )
    if outputs != beams:
        raise InputError(f"the network's output width is {outputs}, but there are {beams} beams")
    return network


def assemble(users: SplitUsers, files: ModelFiles) -> Joint:
    models = [(path, file.model) for path, file in files]
    joint = gather_networks(
        models, users.stations, "base stations", lambda each, _: fitting(users, each)
    )
    path, first = files[0]
    info = first.info if all(was_trained_here(file.info) for _, file in files) else {}
    keep_origin(joint, info | {"files": network_names(models), "written": path.stat().st_mtime})
    return joint
