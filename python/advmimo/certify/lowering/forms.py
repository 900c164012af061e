"""A value as an affine function of the relaxed graph's neurons, with what float32 may lose of it.

Layouts, scales, sums and products with weights are all folded into such a form, and only an
activation ends it. The model, or a kernel, may add the form's terms in any order, and multiply its
factors in any order. Each term then meets at most `roundings` roundings, so the result is within
(1 + u)^roundings - 1 of the sum of the terms' sizes, taken before anything cancels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array, vstack

Numbers = NDArray[np.float64]
Places = NDArray[np.intp]


class Form(NamedTuple):
    """Column 0 of its matrices is the constant 1; then come the neurons of each value in turn."""

    exact: csr_array
    sizes: csr_array
    """As `exact`, had every weight and constant on the way been its absolute value."""
    sources: frozenset[int] = frozenset()
    """The values that it reads, be it with weights of 0: those do not hide an overflow."""
    roundings: int = 0
    gain: float = 1.0
    """No number on the way is above this, times 1 plus the sum of the sources' sizes."""

    @classmethod
    def of_value(cls, value: int, first_column: int, width: int) -> "Form":
        each = picking(first_column + np.arange(width), first_column + width)
        return cls(each, each, frozenset([value]))

    @classmethod
    def of_constant(cls, values: Numbers) -> "Form":
        column = csr_array(values[:, None])
        # A max drops infinite padding. If nothing does, the node that gets it has no bound.
        gain = np.abs(values[np.isfinite(values)]).max(initial=1)
        return cls(column, abs(column), gain=float(gain))

    @classmethod
    def stacked(cls, forms: Sequence["Form"]) -> "Form":
        columns = max(form.exact.shape[1] for form in forms)
        return cls(
            vstack([widened(form.exact, columns) for form in forms], "csr"),
            vstack([widened(form.sizes, columns) for form in forms], "csr"),
            frozenset().union(*(form.sources for form in forms)),
            max(form.roundings for form in forms),
            max(form.gain for form in forms),
        )

    @property
    def width(self) -> int:
        return int(self.exact.shape[0])

    @property
    def constant(self) -> Numbers:
        constant: Numbers = self.exact[:, [0]].toarray()[:, 0]
        return constant

    @property
    def is_light(self) -> bool:
        """Whether it has about one neuron for each number, so that to copy it costs little."""
        return int(np.count_nonzero(self.sizes.indices)) <= self.width

    def taken(self, places: Places, fill: float = 0.0) -> "Form":
        """Its numbers at `places`, and `fill` for a place of -1."""
        whole = self
        if (places < 0).any():
            whole = Form.stacked([self, Form.of_constant(np.array([fill]))])
            # A Python number is rounded to the tensor's precision.
            whole = whole._replace(roundings=whole.roundings + bool(fill))
        places = places.ravel() % whole.width
        return whole._replace(exact=whole.exact[places], sizes=whole.sizes[places])

    def mapped(self, matrix: csr_array, roundings: int) -> "Form":
        """`matrix` times it, by sums in which a term meets at most so many `roundings`."""
        sizes = abs(matrix)
        # A mean is divided only once it has been added up.
        gain = max(sizes.sum(1).max(), 1) * max(np.diff(matrix.indptr).max(), 1)
        # A weight of 0 drops an infinite term here, but gives NaN in the model.
        gain = gain if np.isfinite(self.sizes.data).all() else np.inf
        return Form(
            matrix @ self.exact,
            sizes @ self.sizes,
            self.sources,
            self.roundings + roundings,
            self.gain * float(gain),
        )

    def scaled(self, factors: Numbers | float, roundings: int = 4) -> "Form":
        """By default with the roundings of a constant, a reciprocal, a product and a folding."""
        return self.mapped(diags_array(self._each(factors), format="csr"), roundings)

    def shifted(self, offsets: Numbers | float, roundings: int = 4) -> "Form":
        return self.plus(Form.of_constant(self._each(offsets)), roundings=roundings)

    def plus(self, other: "Form", sign: int = 1, roundings: int = 1) -> "Form":
        """A kernel may start one's sum from the other, whose terms then meet both's roundings."""
        columns = max(self.exact.shape[1], other.exact.shape[1])
        return Form(
            widened(self.exact, columns) + sign * widened(other.exact, columns),
            widened(self.sizes, columns) + widened(other.sizes, columns),
            self.sources | other.sources,
            self.roundings + other.roundings + roundings,
            self.gain + other.gain,
        )

    def plus_exactly(self, other: "Form", sign: int = 1) -> "Form":
        """A sum that the model never computes, and so never rounds, as those within a max."""
        return self.plus(other, sign)._replace(roundings=max(self.roundings, other.roundings))

    def _each(self, values: Numbers | float) -> Numbers:
        return np.zeros(self.width) + values


def picking(places: Places, columns: int, weights: Any = 1.0) -> csr_array:
    """Row i adds up `weights` times the columns `places[i]`, leaving out -1 and weights of 0."""
    places = places.reshape(len(places), -1)
    weights = np.broadcast_to(np.asarray(weights, np.float64), places.shape)
    is_kept = (places >= 0) & (weights != 0)
    starts = np.append(0, is_kept.sum(1).cumsum()).astype(np.int32)
    parts = weights[is_kept], places[is_kept].astype(np.int32), starts
    return csr_array(parts, shape=(len(places), columns))


def widened(matrix: csr_array, columns: int) -> csr_array:
    return csr_array((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], columns))
