"""A model as its JSON describes it: a tree of layers, each with its options."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from advmimo.errors import InputError
from advmimo.graph.ops.base import Shape
from advmimo.io.limits import check_model_size

Entry = Mapping[str, Any]
"""A layer or a model in the JSON: its `class_name`, its `config`, and how it is called."""

MODELS = ("Sequential", "Functional", "Model")
_PACKAGES = ("keras", "tf_keras", "keras_core", "tensorflow")
_ACTIVATION_LAYERS = ("ELU", "ReLU", "LeakyReLU", "PReLU", "Softmax", "Activation")
# These treat the steps of a sequence alike, so a row can be one step of any number.
_STEP_BY_STEP = {
    *("InputLayer", "Dense", "Activation", "ELU", "ReLU", "LeakyReLU", "Rescaling"),
    *("Dropout", "GaussianNoise", "GaussianDropout", "AlphaDropout"),
    *("BatchNormalization", "LayerNormalization", "Normalization"),
}


class Origin(NamedTuple):
    """What wrote the file, where that changes what a layer computes."""

    version: tuple[int, ...]
    backend: str | None

    @classmethod
    def of(cls, model: Entry, version: str | None, backend: str | None) -> "Origin":
        numbers = tuple(map(int, re.findall(r"\d+", version or "")[:2]))
        if numbers[:1] == (1,):
            raise InputError(f"is from Keras {version}; save it again with Keras 2 or 3")
        # The JSON of Keras 3 has no version, and its preview counted from 0.
        if any("batch_shape" in layer["config"] for layer in _entries(model["config"])):
            numbers = max(numbers, (3,))
        return cls(numbers or (2,), backend)

    @property
    def is_keras_3(self) -> bool:
        return self.version >= (3,)


@dataclass(eq=False)
class Layer:
    """Or a model, or a function such as that of `x + y`."""

    kind: str
    name: str
    config: Mapping[str, Any]
    entry: Entry
    origin: Origin
    trainable: bool
    parts: dict[str, "Layer"] = field(default_factory=dict)
    """The layers inside it, in order, by the folder in which a `.keras` file has their weights."""

    def __str__(self) -> str:
        return f"the layer {self.name!r} ({self.kind})"

    @property
    def is_model(self) -> bool:
        return self.kind in MODELS

    @property
    def is_function(self) -> bool:
        """Keras 3 names the ops `Add` or `Reshape` as it does the layers, which can be frozen."""
        if self.kind in ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer"):
            return True
        is_called = any("args" in call for call in self.entry.get("inbound_nodes", ()))
        return is_called and "trainable" not in self.config and not self.is_model

    def unsupported(self, detail: str = "") -> InputError:
        return InputError(f"{self}{detail and ' '}{detail} is not supported")

    def refused(self, option: str) -> InputError:
        return self.unsupported(f"with {option}={self.config[option]!r}")

    def walk(self, folder: str = "") -> Iterator[tuple[str, "Layer"]]:
        """Itself and all that is inside it, each with its folder, in the order Keras saves them."""
        yield folder, self
        for name, part in self.parts.items():
            yield from part.walk(f"{folder}{name}/")

    def input_shape(self) -> Shape | None:
        """Of a row of a model's input, if the JSON has it."""
        first = next(iter(self.parts.values()))
        given = (
            first.config.get("batch_shape")
            or first.config.get("batch_input_shape")
            or self.config.get("build_input_shape")
            or plain(self.entry.get("build_config", {})).get("input_shape")
        )
        if not given:
            return first.input_shape() if first.is_model else None
        if given[-1] and all(part.kind in _STEP_BY_STEP for part in self.parts.values()):
            given = [1 if size is None else size for size in given]
        if not all(type(size) is int and size > 0 for size in given[1:]):
            raise InputError(
                f"its input has the shape {tuple(given[1:])}; build the model on a keras.Input "
                "with the sizes of your data, and save that"
            )
        return tuple(given[1:])


def describe(model: Entry, version: str | None, backend: str | None) -> Layer:
    """From a file's JSON, with the version and the backend that the file states."""
    if model["class_name"] not in MODELS or not is_from_keras(model):
        raise InputError(
            f"a model of your own class {model['class_name']} is not supported, since its code is "
            "not in the file; save it as keras.Model(x, model.call(x)), with x a keras.Input"
        )
    origin, count = Origin.of(model, version, backend), 0

    def read(entry: Entry, trainable: bool) -> Layer:
        nonlocal count
        config = entry["config"] if isinstance(entry["config"], dict) else {}
        name = entry.get("name") or config.get("name") or ""
        trainable = trainable and config.get("trainable", True)
        layer = Layer(entry["class_name"], name, {}, entry, origin, trainable)
        if not is_from_keras(entry):
            raise layer.unsupported("as a class of your own")
        inner = _inner_entries(layer.kind, entry["config"])
        count += len(inner)
        check_model_size(layers=count)
        layer.config = {key: plain(value) for key, value in config.items() if key != "layers"}
        layer.parts = {folder: read(part, trainable) for folder, part in inner.items()}
        return layer

    return read(model, True)


def is_from_keras(entry: Entry) -> bool:
    return (entry.get("module", "keras") or "").partition(".")[0] in _PACKAGES


def plain(value: Any) -> Any:
    """Without the wrappers in which Keras stores tuples, arrays and slices."""
    if isinstance(value, list):
        return [plain(each) for each in value]
    if not isinstance(value, dict):
        return value
    inside = value.get("config", value.get("items"))
    match value.get("class_name"):
        case "__tuple__" | "TensorShape" | "__slice__":
            return plain(inside)
        case "__numpy__" | "__tensor__" if inside:
            return inside["value"]
        case "__ellipsis__":
            return ...
        case None if value.keys() == {"start", "stop", "step"}:
            return slice(*(plain(value[key]) for key in ("start", "stop", "step")))
        case None:
            return {key: plain(each) for key, each in value.items()}
    return value


def _entries(config: Any) -> list[Entry]:
    """Of a model's layers. Before Keras 2.2.3 a Sequential's options were only that list."""
    layers: list[Entry] = config if isinstance(config, list) else config["layers"]
    return layers


def _inner_entries(kind: str, config: Any) -> dict[str, Entry]:
    if kind in MODELS:
        check_model_size(layers=len(_entries(config)))
        return _filed(_entries(config))
    if kind == "TimeDistributed":
        return {"layer": config["layer"]}
    if kind == "Bidirectional":
        forward = config["layer"]
        turned = forward["config"] | {"go_backwards": not forward["config"].get("go_backwards")}
        backward = config.get("backward_layer") or forward | {"config": turned}
        return {"forward_layer": forward, "backward_layer": backward}
    activation = config.get("activation")
    if isinstance(activation, dict) and activation.get("class_name") in _ACTIVATION_LAYERS:
        return {"activation": activation}
    return {}


def _filed(layers: list[Entry]) -> dict[str, Entry]:
    """Under each layer's class and its count, not under its name."""
    counts: dict[str, int] = {}
    filed = {}
    for layer in layers:
        stem = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer["class_name"]).lower()
        count = counts[stem] = counts.get(stem, -1) + 1
        filed[f"layers/{stem}{f'_{count}' * bool(count)}"] = layer
    return filed
