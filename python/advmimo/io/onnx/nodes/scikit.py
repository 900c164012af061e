"""The nodes of `ai.onnx.ml` that skl2onnx puts around and in place of a network."""

import torch
from torch import Tensor

from advmimo.graph.ops.activations import Sigmoid
from advmimo.graph.ops.normalisation import Softmax
from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.nodes.arithmetic import combined
from advmimo.io.onnx.nodes.normalisation import of_unit_norm, rescaled
from advmimo.io.onnx.nodes.products import product
from advmimo.io.onnx.terms import Term
from advmimo.io.onnx.values import Refusal, Value

_LINEAR = "coefficients intercepts post_transform"


def _numbers(call: Call, name: str, default: float) -> Tensor:
    return torch.tensor(call.options.get(name) or [default], dtype=torch.float32)


@converts("ai.onnx.ml.ZipMap", options="classlabels_int64s classlabels_strings")
def _zip_map(call: Call) -> Value:
    """The scores stay in the order of its labels."""
    return call.value()


@converts("ai.onnx.ml.Scaler", options="offset scale")
def _scaler(call: Call) -> Value:
    centre, scale = _numbers(call, "offset", 0), _numbers(call, "scale", 1)
    return rescaled(call.builder, call.rows(), centre, scale, torch.zeros_like(scale))


@converts("ai.onnx.ml.Normalizer", options="norm")
def _normalizer(call: Call) -> Value:
    if (norm := call.options.get("norm", "MAX")) not in ("L1", "L2"):
        raise Refusal(f"with norm={norm!r}")
    x = call.rows()
    last = Term(call.builder.graph, x.value)
    if norm == "L1" and type(last.op) is Softmax and last.shape == x.shape[-1:]:
        # These sum to 1 already, and an attack looks for a softmax at the end.
        return x
    return of_unit_norm(call.builder, x, norm, call.axes([-1]))


@converts("ai.onnx.ml.LinearRegressor", options=f"{_LINEAR} targets")
def _linear_regressor(call: Call) -> Value:
    call.choice("post_transform", "NONE")
    return _scores(call)


@converts(
    "ai.onnx.ml.LinearClassifier",
    options=f"{_LINEAR} classlabels_ints classlabels_strings multi_class",
)
def _linear_classifier(call: Call) -> list[Value | None]:
    builder, scores = call.builder, _scores(call)
    if scores.shape[-1] == 1:
        raise Refusal("with one score for two classes")
    transform = call.choice("post_transform", "NONE", "LOGISTIC", "SOFTMAX")
    if transform == "SOFTMAX":
        return [None, builder.apply(Softmax, [builder.computed(scores)], call.axes([-1]))]
    return [None, builder.elementwise(Sigmoid(), scores) if transform == "LOGISTIC" else scores]


def _scores(call: Call) -> Value:
    weight = _numbers(call, "coefficients", 0).reshape(-1, call.shape()[-1])
    scores = product(call.builder, call.value(), weight.t())
    return combined(call.builder, "Add", scores, _numbers(call, "intercepts", 0))
