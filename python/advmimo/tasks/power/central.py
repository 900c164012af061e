"""One network for all cells. As a model it gives `[n, cell, outputs]`, as a `Joint` does."""

import torch
from torch import nn

from advmimo.graph.ops.base import OpModule
from advmimo.graph.ops.layout import Reshape
from advmimo.graph.weights import linear
from advmimo.models.isolation import is_untouched
from advmimo.models.joint import Joint, map_networks, wrapped
from advmimo.models.layers import Affine, SumLimit
from advmimo.models.widths import outputs_on
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings


def output_shape(network: nn.Module, settings: Settings) -> tuple[int, ...]:
    """Of a row, for a network that takes the task's inputs."""
    rows = torch.zeros(2, settings.network_width, dtype=torch.float32)
    return tuple(outputs_on(network, rows).shape[1:])


def serves_all_cells(shape: tuple[int, ...], settings: Settings) -> bool:
    """Whether outputs of this shape are every cell's powers, with or without their sums."""
    cells, widths = settings.cells, (settings.users, settings.users + 1)
    # With one cell, or two of one user, a cell's outputs can be as many.
    flat = [(cells * width,) for width in widths if settings.central or cells * width not in widths]
    return shape in flat or shape in [(cells, width) for width in widths]


def as_central(network: nn.Module, settings: Settings) -> nn.Module:
    """A network that `serves_all_cells`, with an axis for the cell in its outputs."""
    shape = output_shape(network, settings)
    if len(shape) == 2:
        return network
    by_cell = Reshape((settings.cells, shape[0] // settings.cells))
    return wrapped(network, after=by_cell.module().eval())


def by_cell(model: nn.Module, settings: Settings) -> Joint:
    """A network for each cell. Those of a central `model` share its weights."""
    if isinstance(model, Joint):
        return model
    layers, cells = _layers(model), settings.cells
    width = output_shape(model, settings)[-1]
    like = next(model.parameters(), torch.empty(0, dtype=torch.float32)).real
    # A dense layer in place of the last reshape keeps a dense chain one, for kernels and bounds.
    end = len(layers)
    while end and _treats_cells_alike(layers[end - 1]):
        end -= 1
    last = layers[end - 1] if end else None
    if isinstance(last, OpModule) and isinstance(last.op(), Reshape):
        body, tail = layers[: end - 1], layers[end:]
        if output_shape(nn.Sequential(*body), settings) != (cells * width,):
            body.append(nn.Flatten())
    else:
        body, tail = [model, nn.Flatten()], []
    picks = torch.eye(cells * width).split(width)
    return Joint(
        _in_sequence([*body, linear(pick, trainable=False).module().to(like), *tail], model)
        for pick in picks
    )


def without_projection(model: nn.Module, settings: Settings) -> nn.Module:
    """Without a last layer that does what a base station does to the outputs in any case."""

    def is_projection(layer: nn.Module) -> bool:
        if type(layer) is not SumLimit or not is_untouched(layer):
            return False
        return (layer.count, layer.total) == (settings.users, MAX_POWER_MW)

    def without(network: nn.Module) -> nn.Module:
        *body, last = _layers(network) or [network]
        return _in_sequence(body, network) if is_projection(last) else network

    return map_networks(model, without)


def _in_sequence(layers: list[nn.Module], model: nn.Module) -> nn.Module:
    network = nn.Sequential(*layers)
    network.training = model.training
    return network


def _layers(model: nn.Module) -> list[nn.Module]:
    if type(model) is nn.Sequential and is_untouched(model):
        return [layer for part in model for layer in _layers(part)]
    return [model]


def _treats_cells_alike(layer: nn.Module) -> bool:
    """As the layers do that defences add."""
    if type(layer) is Affine:
        return layer.scale.ndim == 1
    return type(layer) in (nn.Linear, SumLimit)
