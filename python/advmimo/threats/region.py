"""A threat placed around some rows, as searches, kernels and bounds take it."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import NamedTuple, cast

import torch
from torch import Tensor

from advmimo.arrays import as_parts, as_tensor, can_read, check_finite, for_autograd, version_of
from advmimo.errors import InputError
from advmimo.models.fixed_inputs import FixedInputs
from advmimo.threats.threat import Amount, Threat
from advmimo.threats.units import Norm, TimesRms

Operand = float | Tensor
"""A value for each row and feature: one number, or a tensor `[n or 1, d or 1]`."""

_ROUNDINGS = 64


class InputMap(NamedTuple):
    """From the attacker's variable to the model's input, for the rows `x`."""

    threat: Threat
    x: Tensor

    def __call__(self, variable: Tensor) -> Tensor:
        x = for_autograd(self.x)
        writes = version_of(x)
        inputs = self.threat.inputs(x, variable)
        if version_of(x) != writes:
            raise InputError("the threat's front wrote to x; use x + ..., not x += ...")
        if not isinstance(inputs, Tensor) or inputs.shape[:1] != variable.shape[:1]:
            found = list(inputs.shape) if isinstance(inputs, Tensor) else type(inputs).__name__
            raise InputError(
                f"the threat's front must give a tensor with a row for each of x's "
                f"{len(variable)}, not {found}"
            )
        return inputs

    def checked(self, variable: Tensor) -> Tensor:
        """The inputs of a result. A front that gives NaN, or noise, would pass for an attack."""
        inputs = self(variable).detach()
        if not can_read(inputs) or not inputs.numel():
            return inputs
        check_finite(inputs, "what the threat's front makes of its data and u")
        again = self(variable).detach()
        # Sums on a GPU may round differently each time.
        if not torch.equal(again, inputs) and _differs(again, inputs):
            raise InputError(
                "the threat's front gives other inputs at each call, so a search would pick lucky "
                "ones; give its noise or fading as draw=..."
            )
        return inputs

    def select(self, rows: Tensor | slice) -> "InputMap":
        return InputMap(self.threat.select(self.x, rows), self.x[rows])


class Chance(NamedTuple):
    """Steps take new draws from `generator`. Points are compared on common ones, from `seed`."""

    generator: torch.Generator
    seed: int | None
    """None in a CUDA graph, where no generator can be made: there all draws are new."""
    draws: int
    """For each step."""
    rounds: int = 1
    """A comparison takes so many times the draws of a step."""
    stand_ins: "Region | None" = None
    """For a region of one row, which is an offset from these: each draw picks one of them."""

    @classmethod
    def of(cls, generator: torch.Generator, draws: int, x: Tensor, rounds: int = 1) -> "Chance":
        chance = cls(generator, 0 if can_read(x) else None, draws, rounds)
        return chance.renewed()

    def renewed(self) -> "Chance":
        """With other common draws."""
        if self.seed is None:
            return self
        seed = torch.randint(2**62, (), generator=self.generator, device=self.generator.device)
        return self._replace(seed=int(seed))

    def common(self) -> torch.Generator:
        if self.seed is None:
            return self.generator
        return torch.Generator(self.generator.device).manual_seed(self.seed)


class Region(NamedTuple):
    """Where each row of the attacker's variable may go. The rows are flat."""

    centre: Tensor
    """`[n, d]`, contiguous: the variable with no attack."""
    eps: Operand
    """Float64, so that the budget is exactly the caller's."""
    low: Operand = -math.inf
    high: Operand = math.inf
    """Float64 too."""
    norm: Norm = "linf"
    """With "l2" the box is cut down to the ball ‖(point - centre) / eps‖₂ ≤ 1."""
    row_shape: tuple[int, ...] = (-1,)
    """Of a row that is not flattened."""
    to_inputs: InputMap | None = None
    """None where the variable is the model's input."""
    chance: Chance | None = None
    """What a search averages over. Only the region that `drawn` gives has `inputs` then."""
    is_complex: bool = False
    """Then each number of the variable is two features: its real and its imaginary part."""
    fixed_inputs: FixedInputs | None = None

    @property
    def is_plain(self) -> bool:
        """Whether each point is one row of the model's input."""
        return self.to_inputs is None and self.chance is None

    @property
    def x(self) -> Tensor:
        """The clean rows that it was placed around, in their own shape."""
        return self.variable(self.centre) if self.to_inputs is None else self.to_inputs.x

    def select(self, rows: Tensor | slice) -> "Region":
        eps, low, high = (of_rows(each, rows) for each in (self.eps, self.low, self.high))
        to_inputs = self.to_inputs and self.to_inputs.select(rows)
        fixed = self.fixed_inputs and self.fixed_inputs.select(rows)
        shared = self.norm, self.row_shape, to_inputs, self.chance, self.is_complex
        return Region(self.centre[rows], eps, low, high, *shared, fixed)

    def drawn(self, generator: torch.Generator) -> "Region":
        """With one new draw for each row."""
        if self.to_inputs is None:
            return self
        threat, x = self.to_inputs
        return self._replace(to_inputs=InputMap(threat.drawn(x, generator), x), chance=None)

    def inputs(self, points: Tensor) -> Tensor:
        """What the model sees at `points` `[n, d]`."""
        variable = self.variable(points)
        return variable if self.to_inputs is None else self.to_inputs(variable)

    def variable(self, points: Tensor) -> Tensor:
        """`points` `[..., d]` in the shape of the attacker's variable, and complex if that is."""
        if self.is_complex:
            points = torch.complex(points[..., ::2], points[..., 1::2])
        return points.unflatten(-1, self.row_shape) if len(self.row_shape) > 1 else points

    def operand(self, amount: Amount, name: str) -> Operand:
        """From what broadcasts to the variable: a number, or float64 `[n or 1, d or 1]`."""
        whose = "x" if self.to_inputs is None else "the variable"
        values = _as_operand(amount, name, self.centre, self.row_shape, whose)
        is_by_feature = self.is_complex and isinstance(values, Tensor) and values.shape[1] > 1
        return cast(Tensor, values).repeat_interleave(2, 1) if is_by_feature else values

    def box(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The lowest and highest value of each feature, `[n, d]` in `dtype`.

        Both are rounded inward, so that |point - centre| ≤ eps holds when it is computed in
        float64. The box always includes the centre, as `dtype` has it.
        """
        centre = self.centre.to(dtype)
        low = -_upper_edge(-self.centre, self.eps, -self.low, dtype)
        high = _upper_edge(self.centre, self.eps, self.high, dtype)
        return torch.minimum(low, centre), torch.maximum(high, centre)

    def conditions(self) -> Iterator[tuple[str, Tensor]]:
        """Each fault that its arrays could have, and where they are free of it."""
        x = self.centre
        if isinstance(self.eps, Tensor):
            yield "eps must be finite and not negative", self.eps.isfinite() & (self.eps >= 0)
        for side, bound in ((-1, self.low), (1, self.high)):
            if isinstance(bound, Tensor) or bound != side * math.inf:
                # Rounded like x, so that float32 0.1 counts as within a bound of 0.1.
                limit = _as_matrix(bound, x).to(x.dtype)
                yield "bounds hold NaN", ~limit.isnan()
                whose = "x" if self.to_inputs is None else "the variable's start"
                yield f"{whose} lies outside the bounds", x <= limit if side > 0 else x >= limit


def region_around(x: Tensor, threat: Threat, precision: torch.dtype | None = None) -> Region:
    """For a `threat` that has its budget, rows `x` `[n, ...]`, and a model of that `precision`."""
    assert threat.eps is not None
    to_inputs = None
    if not threat.is_plain:
        if not x.ndim:
            raise InputError("x must be [n, ...], not one number")
        check_finite(x, "x")
        # Selecting all rows checks the threat's data, and brings it to x's device once.
        to_inputs = InputMap(threat.select(x, slice(None)), x)
    variable = threat.variable(x)
    if not (variable.is_floating_point() or variable.is_complex()):
        raise InputError(f"x must hold floating-point numbers, not {variable.dtype}")
    shape = tuple(variable.shape)[1:]
    if not shape or 0 in shape:
        raise InputError(f"x must be [n, features, ...], not {list(variable.shape)}")
    parts = as_parts(variable)
    centre = (parts.flatten(1) if parts.ndim > 2 else parts).contiguous()
    bare = Region(
        centre, 0.0, row_shape=shape, to_inputs=to_inputs, is_complex=parts is not variable
    )
    eps = bare.operand(threat.eps, "eps")
    if threat.free is not None:
        eps = eps * bare.operand(threat.free, "free")
    if (scale := threat.row_scale(x)) is not None:
        eps = eps * bare.operand(scale, "the rows' scale")
    elif isinstance(threat.eps, TimesRms):
        raise InputError(f"eps is {threat.eps!r}, so give threat=task.threat_model with it")
    low, high = threat.bounds or (None, None)
    low = -math.inf if low is None else bare.operand(low, "the lower bound")
    high = math.inf if high is None else bare.operand(high, "the upper bound")
    fixed = threat.fixed_inputs and threat.fixed_inputs.beside(x, precision or centre.dtype)
    return bare._replace(eps=eps, low=low, high=high, norm=threat.norm, fixed_inputs=fixed)


def of_rows(operand: Operand, rows: Tensor | slice) -> Operand:
    return operand[rows] if isinstance(operand, Tensor) and len(operand) > 1 else operand


def round_down(values: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = values.to(dtype)
    return _previous_where(nearest > values, nearest)


def _as_operand(
    amount: Amount, name: str, x: Tensor, row_shape: tuple[int, ...], whose: str
) -> Operand:
    """For flat rows `x`: a number, or float64 `[n or 1, d or 1]`, no larger than it has to be."""
    if isinstance(amount, (float, int, Real)):
        return float(amount)
    values = as_tensor(amount, name)
    if values.device != x.device and not can_read(x):
        raise InputError(f"in a CUDA graph, {name} must be a number or a tensor on x's device")
    values = values.to(x.device, torch.float64)
    shape = (len(x), *row_shape)
    padded = (1,) * (len(shape) - values.ndim) + tuple(values.shape)
    if len(padded) > len(shape) or any(a not in (1, b) for a, b in zip(padded, shape, strict=True)):
        raise InputError(
            f"{name} has shape {list(values.shape)}, which does not broadcast to {whose}'s, "
            f"{list(shape)}; a value for each row has shape {[shape[0], *[1] * len(shape[1:])]}"
        )
    if math.prod(padded[1:]) > 1:
        return values.expand(padded[0], *row_shape).reshape(padded[0], math.prod(row_shape))
    return values.reshape(padded[0], 1)


def _differs(one: Tensor, other: Tensor) -> bool:
    """By more than rounding."""
    is_whole = not (one.is_floating_point() or one.is_complex())
    return is_whole or bool(
        (one - other).abs().max() > _ROUNDINGS * torch.finfo(one.dtype).eps * one.abs().max()
    )


def _as_matrix(operand: Operand, x: Tensor) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    return x.new_full((1, 1), operand, dtype=torch.float64)


def _upper_edge(x: Tensor, eps: Operand, bound: Operand, dtype: torch.dtype) -> Tensor:
    exact = x.double()
    edge = (exact + eps).to(dtype)
    edge = _previous_where(edge - exact > eps, edge)
    if isinstance(bound, Tensor) or bound < math.inf:
        return torch.minimum(edge, round_down(_as_matrix(bound, x), dtype))
    return edge


def _previous_where(condition: Tensor, values: Tensor) -> Tensor:
    return torch.where(condition, values.nextafter(values.new_full((), -math.inf)), values)
