"""What a rule is given, and the function under which it is registered."""

from functools import singledispatch
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advmimo.certify.lowering.building import Builder
from advmimo.certify.lowering.forms import Form, Numbers, Places
from advmimo.graph.ops.base import Op, Shape


class Site(NamedTuple):
    """Where an op stands: the shapes of its inputs' rows and of its result's."""

    builder: Builder
    rows: list[Shape]
    result: Shape

    def each(self, values: Tensor | float) -> Numbers:
        """A constant, for each number of the result."""
        values = torch.as_tensor(values, dtype=torch.float64).detach().cpu()
        return values.expand(1, *self.result).flatten().numpy()

    def by_channel(self, values: Tensor) -> Numbers:
        return self.each(values.view(-1, *[1] * (len(self.result) - 1)))

    def broadcast(self, *forms: Form) -> list[Form]:
        return [
            moved(self, form, np.broadcast_to(np.arange(form.width).reshape(row), self.result))
            for form, row in zip(forms, self.rows, strict=True)
        ]


@singledispatch
def lowered(op: Op, site: Site, *inputs: Form) -> Form:
    """The form of the op's result, flat."""
    raise NotImplementedError


def moved(site: Site, form: Form, places: Places, fill: float = 0.0) -> Form:
    if np.array_equal(places.ravel(), np.arange(form.width)):
        return form
    is_repeated = np.count_nonzero(places >= 0) > 2 * form.width
    return (site.builder.lightened(form) if is_repeated else form).taken(places, fill)
