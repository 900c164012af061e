"""The relaxed graph as it grows, a node for each form that ends."""

import math

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from advmimo.certify.lowering.forms import Form, Numbers, widened
from advmimo.certify.lowering.node import AffineMap
from advmimo.certify.matrices import as_torch
from advmimo.graph.core import Graph
from advmimo.graph.ops import activations
from advmimo.graph.ops.activations import Activation, Identity
from advmimo.graph.ops.base import Shape
from advmimo.graph.rounding import LARGEST, SMALLEST, RoundingModel, relative_error

# A matrix with fewer than one entry in so many stays sparse.
MOST_FILL = 8
_NEVER_NEGATIVE = (
    *(activations.ReLU, activations.Abs, activations.Square, activations.Sqrt, activations.Exp),
    *(activations.Sigmoid, activations.HardSigmoid),
)


class Builder:
    def __init__(self, samples: Tensor) -> None:
        """`samples` `[n, ...]` are a few inputs of the usual size."""
        self.device, self._graph = samples.device, Graph(tuple(samples.shape[1:]), [])
        self._samples = [samples.flatten(1).double()]
        self._first_columns = [1, 1 + self._samples[0].shape[1]]
        self._never_negative = set[int]()

    def form_of(self, value: int) -> Form:
        first, end = self._first_columns[value : value + 2]
        return Form.of_value(value, first, end - first)

    def activated(self, form: Form, activation: Activation) -> Form:
        """Ends the form in a node, and gives that of the node's value."""
        sources = sorted(form.sources) or [0]
        value = self._graph.add(self._node(form, sources, activation), *sources)
        self._first_columns.append(self._first_columns[-1] + form.width)
        is_copy = isinstance(activation, Identity) and self.is_never_negative(form)
        if is_copy or isinstance(activation, _NEVER_NEGATIVE):
            self._never_negative.add(value)
        return self.form_of(value)

    def lightened(self, form: Form) -> Form:
        """The same numbers, in a form that can be copied or multiplied without filling in."""
        return form if form.is_light else self.activated(form, Identity())

    def is_never_negative(self, form: Form) -> bool:
        """However it is rounded: it adds up terms of which none is negative."""
        return form.sources <= self._never_negative and not (form.exact != form.sizes).nnz

    def usual_size(self, form: Form) -> float:
        """The median over the samples of its RMS; or 1, if they do not tell."""
        values = self._samples
        for node in self._graph.nodes[len(values) - 1 :]:
            values.append(node.op.forward(*(values[at] for at in node.inputs)))
        columns = torch.cat([torch.ones_like(values[0][:, :1]), *values], 1).cpu().numpy().T
        numbers = torch.from_numpy(widened(form.exact, len(columns)) @ columns)
        size = float(numbers.square().mean(0).sqrt().nanmedian())
        return size if SMALLEST < size < LARGEST else 1.0

    def finished(self, form: Form, shape: Shape) -> Graph:
        """The graph whose output is `form`."""
        last = self.form_of(len(self._graph.nodes))
        is_alike = form.exact.shape == last.exact.shape and not form.roundings
        if not (self._graph.nodes and is_alike) or (form.exact != last.exact).nnz:
            self.activated(form, Identity())
        self._graph.nodes[-1].shape = shape
        return self._graph

    def _node(self, form: Form, sources: list[int], activation: Activation) -> AffineMap:
        # One more rounding covers the float64 arithmetic of the form, and of the bounds.
        roundings = form.roundings + 1
        share = relative_error(roundings)
        # As one complex matrix, the two get one pattern.
        both = widened(form.exact + 1j * form.sizes, self._first_columns[-1])
        both.sort_indices()
        gain = form.gain if np.isfinite(both.data).all() else math.inf
        if not gain < LARGEST:
            both.data[:], gain = 0, math.inf
        parts = [both[:, slice(*self._first_columns[at : at + 2])] for at in sources]
        constant = both[:, [0]].toarray()[:, 0]
        errors = RoundingModel(
            shares=[self._matrix(part, share * part.data.imag) for part in parts],
            constant=self._vector(share * constant.imag),
            underflow=self._vector(np.full(form.width, 4 * SMALLEST * roundings)),
            bulk_weights=[
                self._vector(np.full(part.shape[1], (1 + share) * min(gain, LARGEST)))
                for part in parts
            ],
            bulk_constant=(1 + share) * gain,
        )
        weights = [self._matrix(part, part.data.real) for part in parts]
        return AffineMap(weights, self._vector(constant.real), activation, errors)

    def _matrix(self, pattern: csr_array, entries: Numbers) -> Tensor:
        parts = np.ascontiguousarray(entries), pattern.indices, pattern.indptr
        return as_torch(csr_array(parts, pattern.shape), self.device, MOST_FILL)

    def _vector(self, values: Numbers) -> Tensor:
        return torch.from_numpy(values.copy()).to(self.device)
