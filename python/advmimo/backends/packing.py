"""A model with further inputs, for the kernels: they become features that have no budget."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from advmimo.backends.search import Search
from advmimo.graph.ops.base import Unsupported
from advmimo.models.fixed_inputs import FixedInputs, Unpacking
from advmimo.models.isolation import Model
from advmimo.models.joint import map_networks
from advmimo.threats.region import Operand


def packed_model(model: Model, fixed: FixedInputs, row_shape: Sequence[int]) -> Model:
    """It takes `fixed.packed(x)`; or `Unsupported`."""
    for values in fixed.by_row:
        if values.dtype != torch.float32:
            raise Unsupported(f"a fixed input is {values.dtype}, not float32")
        # A product with an infinite feature would spoil the others.
        if not values.isfinite().all():
            raise Unsupported("a fixed input holds infinity")
    if not isinstance(model, nn.Module):
        return model
    return map_networks(model, lambda network: Unpacking(network, fixed, row_shape))


def packed_search(search: Search, fixed: FixedInputs) -> Search:
    """The same search, on rows whose last features are the fixed inputs."""
    region, schedule = search.region, search.schedule
    centre, width = fixed.packed(region.centre), region.centre.shape[1]
    after = (0, centre.shape[1] - width)

    def widened(operand: Operand, filler: float) -> Tensor:
        values = torch.atleast_2d(torch.as_tensor(operand, dtype=torch.float64))
        return pad(values.to(centre.device).expand(-1, width), after, value=filler)

    wide = region._replace(
        centre=centre,
        eps=widened(region.eps, 0),
        low=widened(region.low, -math.inf),
        high=widened(region.high, math.inf),
        row_shape=(centre.shape[1],),
        fixed_inputs=None,
    )
    return search._replace(
        region=wide,
        step_size=widened(search.step_size, 0),
        # A start is projected into the region, which puts the fixed inputs in their place.
        start=None if search.start is None else pad(search.start, after),
        schedule=schedule and schedule._replace(restarts=pad(schedule.restarts, after)),
    )
