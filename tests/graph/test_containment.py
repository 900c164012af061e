from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo.graph.containment import is_self_contained

GAIN = 2.0


class Plain(nn.Linear):
    """As most people write one."""

    def __init__(self, **attributes):
        super().__init__(2, 2)
        self.gain, self.bend, self.sizes, self.drop = GAIN, torch.tanh, (2, 2), nn.Dropout()
        vars(self).update(attributes)

    def forward(self, x, share=0.1):
        return F.dropout(self.bend(super().forward(x.view(len(x), -1))), share) * self.gain


class ReadsAGlobal(Plain):
    def forward(self, x):
        return sum(x * GAIN for _ in range(2))


class HasAClassAttribute(Plain):
    shift = 1.0


def closing_over(gain):
    class Closed(Plain):
        def forward(self, x):
            return x * gain

    return Closed()


def test_plain_attributes_and_libraries_are_all_that_most_forwards_read():
    assert is_self_contained(nn.Sequential(Plain(), nn.ReLU()))


@pytest.mark.parametrize(
    "make",
    [
        ReadsAGlobal,
        HasAClassAttribute,
        lambda: closing_over(2.0),
        lambda: Plain(gains=[1.0]),
        lambda: Plain(config=SimpleNamespace(gain=1.0)),
        lambda: Plain(bend=lambda x: x * GAIN),
    ],
)
def test_anything_else_may_change_unseen(make):
    assert not is_self_contained(nn.Sequential(make()))
