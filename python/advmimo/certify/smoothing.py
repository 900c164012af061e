"""Bounds on an objective's mean over Gaussian noise on the input. They hold for any model."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from advmimo.attacks.problem import Models, Objectives, Problem, make_problem
from advmimo.attacks.result import Array
from advmimo.backends.averaging import MeanScorer
from advmimo.backends.dispatch import fastest
from advmimo.certify.reach import l2_reach
from advmimo.certify.smoothed_statistics import least_reserve
from advmimo.errors import InputError, check_count, check_positive
from advmimo.models.isolation import Model, check_weights, evaluating, input_dtype, weight_dtype
from advmimo.models.noise import Smoothed, standard_noise
from advmimo.objectives import can_select
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import global_generators_at, stream
from advmimo.threats.noisy import Noisy
from advmimo.threats.region import Chance, InputMap, Region
from advmimo.threats.threat import Amount, Bounds, Threat, as_threat
from advmimo.threats.units import Norm

MOST_DRAWS = 10**7
_VALUES_AT_ONCE = 2**21
# One row's bound is short of draws to check on. A mean has many rows' and is short of pilots.
_PILOT_SHARE, _POOLED_PILOT_SHARE = 0.15, 0.6
# Of the limits' size: float32 probabilities can sum to a little over 1.
_ROUNDING = 1e-6
_TRIAL_ROWS = 4


def smoothed_bound(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    limits: tuple[float, float],
    eps: Amount | None = None,
    noise: float | None = None,
    samples: int = 5000,
    confidence: float = 0.999,
    norm: Norm | None = None,
    bounds: Bounds | None = None,
    threat: Threat | None = None,
    fixed_inputs: Any = None,
    generator: torch.Generator | None = None,
) -> Array:
    """Bounds an objective's mean over Gaussian noise on the input, for any model.

    With the stated confidence, no change within `eps` lifts E[objective(model(x + noise))] above
    the result. That is a statement about the model with noise on its input, and says nothing of it
    without. For a floor, negate the objective.

    Args:
        model: Any model that treats each row alone; it needs no gradient. It may be `Smoothed`. A
            list of models adds a leading axis to the result.
        x: The clean inputs `[n, ...]`, real or complex.
        objective: A score `[n]` from the outputs. For a probability, give one that is 0 or 1.
        limits: The least and the most that the objective can be, on any input. The least may be
            -inf. A value outside them is refused, and NaN counts as the most.
        eps: The budget in the units of x, unless the threat has one.
        noise: The standard deviation on each real number of the input, in the units of x; by
            default that of a `Smoothed` model.
        samples: The draws of noise for each row. More give a tighter bound.
        confidence: The probability that all of the numbers hold at once, for all rows and models.
        norm: "l2" by default, or the threat's own. A "linf" budget is held by the ball round it.
        bounds: `(low, high)`, the range that the attacked input stays in, before the noise.
        threat: A `Threat`, as the attacks take it, if it has a known limit on the input's change.
        fixed_inputs: The model's arguments after x, which get no noise; see `FixedInputs`.
        generator: For the noise. Without one, each call is seeded by the operating system.

    Returns:
        The ceilings, float64 `[n]`, in the objective's unit.

    Example:
        A detector errs below 0. From 1, with noise of 0.4, a move of 0.2 makes it err 2.3% of
        the time. The bound is a little above that.

        >>> import torch
        >>> from advmimo import Smoothed, certify
        >>> model, x = Smoothed(torch.nn.Identity(), noise=0.4), torch.tensor([[1.0]])
        >>> def is_wrong(outputs):
        ...     return (outputs[:, 0] < 0).float()
        >>> seeded = torch.Generator().manual_seed(0)
        >>> ceiling = certify.smoothed_bound(
        ...     model, x, is_wrong, limits=(0, 1), eps=0.2, generator=seeded
        ... )
        >>> 0.023 < float(ceiling) < 0.06
        True
    """
    check_sampling(samples, confidence)
    check_limits(limits)
    norm = "l2" if norm is None and threat is None else norm
    threat = as_threat(threat, eps, norm, bounds, fixed_inputs)
    problem = make_problem(model, x, objective, threat)
    problem.check()
    networks, sigma = _networks_and_noise(problem.models, noise)
    rows = problem.region.x
    shifts = l2_reach(threat, rows) / sigma
    risk = (1 - confidence) / max(len(networks) * len(rows), 1)
    if generator is None:
        generator = torch.Generator(rows.device)
        generator.seed()
    plain = Threat(eps=0.0, fixed_inputs=threat.fixed_inputs)
    found = shifts.new_empty(len(networks), len(rows))
    for own, network, aim in zip(found, networks, problem.objectives, strict=True):
        for part in _parts(len(rows), samples, can_select(aim)):
            chosen = aim.select(part) if can_select(aim) else aim
            on_part = make_problem(network, rows[part], chosen, plain.select(rows, part))
            reserves = _reserves(noisy_values(on_part, sigma, samples, generator), limits)
            own[part] = limits[1] - least_reserve(reserves, shifts[part], risk, _PILOT_SHARE, False)
    return cast(Array, problem.as_given(found))


def mean_ceiling(values: Tensor, shifts: Tensor, limits: tuple[float, float], risk: float) -> float:
    """What the mean over all rows of the expected value cannot pass, except with that `risk`.

    `values` are from `noisy_values`. Each row may move by its own of `shifts` `[n]`, in units of
    the noise. One statement about the mean takes far fewer draws than one about each row.
    """
    reserves = _reserves(values, limits)
    return limits[1] - float(least_reserve(reserves, shifts, risk, _POOLED_PILOT_SHARE, True))


@torch.no_grad()
def noisy_values(
    problem: Problem,
    noise: float,
    draws: int,
    generator: torch.Generator,
    progress: Progress = silent,
) -> Tensor:
    """`[n, draws]`: the objective of a problem's one model, at its rows plus independent noise."""
    (model,), (objective,) = problem.models, problem.objectives
    region, done, values = _with_noise(problem.region, noise, draws, generator), 0, []
    check_weights(model)
    with fastest([model], [objective], region, problem.backend) as (fast,), evaluating(fast):
        for batch in MeanScorer(fast, objective, region).on_new_draws(region.centre):
            values.append(batch)
            progress("Drawing noise", done := done + len(batch), draws)
        if fast is model:  # A graph keeps its rows apart.
            _check_rows_apart(model, problem.region, noise)
    return torch.cat(values).T


def check_sampling(draws: int, confidence: float, name: str = "samples") -> None:
    check_count(name, draws, least=2, most=MOST_DRAWS)
    if not (isinstance(confidence, Real) and 0 < confidence < 1):
        raise InputError(f"confidence must lie between 0 and 1, as 0.999 does, not {confidence!r}")


def check_limits(limits: tuple[float, float]) -> None:
    is_pair = isinstance(limits, tuple | list) and [isinstance(e, Real) for e in limits] == [1, 1]
    if not (is_pair and limits[0] <= limits[1] and math.isfinite(limits[1])):
        raise InputError(
            "limits must be two numbers, the least and the most that the objective can be, and "
            f"the most must be finite; not {limits!r}"
        )


def _networks_and_noise(models: list[Model], noise: float | None) -> tuple[list[Model], float]:
    own = {each.noise if isinstance(each, Smoothed) else noise for each in models}
    if None in own:
        raise InputError("give noise, the standard deviation of what is added to the input")
    if len(own | {noise} - {None}) > 1:
        raise InputError("a Smoothed model has its own noise; give no other beside it")
    sigma = cast(float, own.pop())
    check_positive("noise", sigma)
    return [each.network if isinstance(each, Smoothed) else each for each in models], sigma


def _parts(rows: int, draws: int, can_split: bool) -> Iterator[slice]:
    size = max(_VALUES_AT_ONCE // draws if can_split else rows, 1)
    return (slice(first, first + size) for first in range(0, rows, size))


def _with_noise(region: Region, noise: float, draws: int, generator: torch.Generator) -> Region:
    x = region.variable(region.centre)
    if x.element_size() < 4:
        raise InputError(f"{x.dtype} would round the noise coarsely; give x as float32")
    to_inputs = InputMap(Noisy.after(Threat(), x, noise), x)
    return region._replace(to_inputs=to_inputs, chance=Chance.of(generator, draws, region.centre))


def _check_rows_apart(model: Model, region: Region, noise: float) -> None:
    """A batch's statistics would tie the draws together, and differ from those in use."""
    same = region.select(torch.zeros(_TRIAL_ROWS, dtype=torch.long, device=region.centre.device))
    x, fixed = same.variable(same.centre), same.fixed_inputs
    z = noise * standard_noise(x, stream(0, "trial", device=x.device))

    def first_output(others: Tensor) -> Any:
        inputs = torch.cat([x[:1] + z[:1], others[1:]]).to(input_dtype(weight_dtype(model), x))
        with global_generators_at(0, x.device):
            outputs = model(inputs) if fixed is None else fixed.call(model, inputs)
        return outputs[0] + 0.0 if isinstance(outputs, Tensor) else None

    one, again, beside_others = map(first_output, (x + z, x + z, x / 2 + 3 * z))
    # A model with a generator of its own differs at each call, and so shows nothing.
    if one is not None and torch.equal(one, again):
        slack = 1e-3 * float(one.abs().max())
        if not torch.allclose(one, beside_others, 0, slack):
            raise InputError(
                "the model's output for a row depends on the other rows of its batch, as under "
                "batch normalisation with no running statistics; smoothing needs each row alone"
            )


def _reserves(values: Tensor, limits: tuple[float, float]) -> Tensor:
    """Float64: how far each value is below the upper limit."""
    (low, high), values = limits, values.double().contiguous()
    slack = _ROUNDING * max(abs(end) for end in limits if math.isfinite(end))
    if (outside := (values < low - slack) | (values > high + slack) | values.isinf()).any():
        raise InputError(
            f"the objective reached {float(values[outside][0]):g}, outside its limits "
            f"({low:g}, {high:g}); give limits that hold on any input, or clamp the objective"
        )
    return (high - values).nan_to_num(0).clamp_min(0)
