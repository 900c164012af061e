"""A classifier with a score for each class, whether it gives those or a single one for two."""

import math

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.graph.ops.activations import Sigmoid
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.layout import Reshape
from advmimo.graph.reading import graph_for_any_batch
from advmimo.graph.twin import twin
from advmimo.models.fixed_inputs import FixedInputs, Followed
from advmimo.models.joint import wrapped
from advmimo.tasks.supervised.layout import long_axes
from advmimo.tasks.supervised.outputs import outputs_of


def class_count(outputs: Tensor) -> int:
    shape = list(outputs.shape[1:])
    if len(long_axes(shape)) > 1 or outputs.is_complex():
        raise InputError(
            f"a classifier gives a real score for each class, but the model gives {outputs.dtype} "
            f"of shape {shape}; for other outputs use --task regress"
        )
    if not outputs.is_floating_point():
        raise InputError(f"the model must give each class's score, not {outputs.dtype} choices")
    return max(math.prod(shape), 2)


def with_class_scores(model: nn.Module, x: Tensor, fixed: FixedInputs | None = None) -> nn.Module:
    """A single output is the second class's logit; or its probability, if on `x` it is 0 to 1."""
    outputs = outputs_of(model, x, fixed)
    if outputs[0].numel() > 1:
        return model
    is_probability = bool(((outputs >= 0) & (outputs <= 1)).all())
    if is_probability and not fixed and (logit := _before_sigmoid(model, x)) is not None:
        model, is_probability, outputs = logit, False, outputs_of(logit, x[:2])
    pair = nn.utils.skip_init(nn.Linear, 1, 2, device=x.device).requires_grad_(False)
    pair.weight.copy_(torch.tensor([[0.0], [1.0]]))
    pair.bias.copy_(torch.tensor([0.5 * is_probability, 0.0]))
    as_column = [] if outputs.ndim == 2 else [_Column()]
    after = nn.Sequential(*as_column, pair).train(model.training)
    return Followed(model, after) if fixed else wrapped(model, after=after)


def choices_of(model: nn.Module, x: Tensor, fixed: FixedInputs | None) -> Tensor:
    """Int64 `[n]`: the class that `model` gives each row."""
    return outputs_of(with_class_scores(model, x, fixed), x, fixed).flatten(1).argmax(1)


def _before_sigmoid(model: nn.Module, x: Tensor) -> nn.Module | None:
    """The sigmoid of a confident model rounds to 1, and leaves no gradient."""
    try:
        graph = graph_for_any_batch(model, tuple(x.shape[1:]), x.dtype)
    except Unsupported:
        return None
    value = len(graph.nodes)
    while value and isinstance(graph.nodes[value - 1].op, Reshape):
        value = graph.nodes[value - 1].inputs[0]
    if value < 2 or not isinstance(graph.nodes[value - 1].op, Sigmoid):
        return None
    return twin(graph.up_to(graph.nodes[value - 1].inputs[0])).to(x.device)


class _Column(nn.Module):
    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(-1, 1)
