"""What a beam network's outputs mean, so that attacks on it do not depend on their scale.

Only the largest output counts, so a network may give gains, logits, probabilities, or any multiple.
"""

from typing import Any

import torch
from torch import Tensor, nn

from advmimo.arrays import check_outputs
from advmimo.errors import InputError
from advmimo.models.interception import Args, Function, Interceptor, Kwargs
from advmimo.models.isolation import evaluating

_USERS_AT_ONCE = 4096
# The rivals of the chosen beam, over which the spread of the scores is measured.
_RIVALS = 7


@torch.no_grad()
def outputs_of(model: nn.Module, x: Tensor, *, finite: bool = True) -> Tensor:
    """In eval mode, wherever the model lies; the result is on `x`'s device."""
    parts = x.to(next(model.parameters(), x).device).split(_USERS_AT_ONCE)
    with evaluating(model):
        outputs = torch.cat([check_outputs(model(part)) for part in parts])
    if finite and not outputs.isfinite().all():
        raise InputError("the model's outputs hold NaN or infinity")
    return outputs.to(x.device)


class OutputFit:
    """A network's outputs on the inputs `x`, set against their `targets` `[user, beam]`."""

    def __init__(self, network: nn.Module, x: Tensor, targets: Tensor) -> None:
        outputs, targets = outputs_of(network, x).double(), targets.double()
        slope, offset, variance = *_line(outputs, targets), targets.var(correction=0)
        fitted = slope * outputs + offset
        choices = outputs.argmax(1, keepdim=True)
        chosen = targets.gather(1, choices).mean()
        # A line fits logits to the many weak beams, and falls far short at the chosen one.
        follows = slope > 0 and bool(fitted.gather(1, choices).mean() > 0.8 * chosen)
        is_near = (outputs - fitted).square().mean() < 0.2 * variance
        is_near &= _sum_to_one(targets) or not _sum_to_one(outputs)
        has_learnt = chosen > targets.mean(0).max()

        self.has_mse = bool((follows and is_near) or not has_learnt)
        """False for a network that has learnt to choose, but not by estimating the targets."""
        self.to_targets: tuple[float, float] | None = (slope, offset) if follows else None
        """The factor and the offset that make the outputs estimates of the targets, if any do."""
        self.is_on_target = bool(follows and is_near and 0.8 < slope < 1.25)
        """They are such estimates nearly as they are."""
        self.scores: nn.Module = network
        """A network that makes the same choices, with no head that could saturate."""
        before = _BeforeHead(network)
        scores = outputs_of(before, x).double()
        if _is_head(scores, outputs):
            self.scores, self.to_targets, outputs = before, None, scores
        leaders = outputs.topk(min(_RIVALS + 1, outputs.shape[1])).values
        self.spread = float((leaders[:, 0] - leaders[:, -1]).mean()) or 1.0
        """How far the best of the `scores` typically leads the last of its rivals."""


def _line(values: Tensor, targets: Tensor) -> tuple[float, float]:
    """The slope and the offset of least squares."""
    centred = values - values.mean()
    slope = float(((centred * targets).sum() / centred.square().sum()).nan_to_num(0, 0, 0))
    return slope, float(targets.mean() - slope * values.mean())


def _sum_to_one(values: Tensor) -> bool:
    return bool(((values.sum(1) - 1).abs() < 1e-4).all())


def _is_head(scores: Tensor, outputs: Tensor) -> bool:
    """Whether the outputs make the same choices as the scores, but are no multiple of them."""
    if scores.shape != outputs.shape:
        return False
    agree = outputs.gather(1, scores.argmax(1, keepdim=True))[:, 0] == outputs.amax(1)
    slope, offset = _line(scores, outputs)
    is_bent = (slope * scores + offset - outputs).square().mean() > 1e-6 * outputs.var()
    return bool(agree.all() and is_bent)


class _BeforeHead(nn.Module):
    """What a network's last dense layer gave, or its last softmax or sigmoid took."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        with _LastScores() as seen:
            outputs: Tensor = self.network(x)
        return outputs if seen.scores is None or seen.scores.shape != outputs.shape else seen.scores


class _LastScores(Interceptor):
    scores: Tensor | None = None

    def intercept(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if name == "linear":
            self.scores = result
        elif name in ("softmax", "log_softmax", "sigmoid") and args:
            self.scores = args[0]
        return result
