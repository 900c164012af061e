"""Following a model's layers: in turn for a Sequential, and by their links for a Functional."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

from advmimo.errors import InputError
from advmimo.graph.ops.base import Unsupported
from advmimo.io.keras.calls import Call, converts
from advmimo.io.keras.description import Layer, plain
from advmimo.io.keras.values import Value


class Link(NamedTuple):
    """A result of a call of a layer."""

    layer: str
    call: int
    output: int
    shape: list[int | None] | None = None
    """With the batch's axis. Only Keras 3 states it."""


class Arguments(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


@converts("Sequential")
def _sequential(call: Call) -> list[Value]:
    results = call.inputs
    for layer in call.layer.parts.values():
        results = call.run(layer, results[0] if len(results) == 1 else results)
    return results


@converts("Functional Model", "input_layers output_layers")
def _functional(call: Call) -> list[Value]:
    layers = {layer.name: layer for layer in call.layer.parts.values()}
    calls = {
        (name, place): _arguments(plain(node))
        for name, layer in layers.items()
        for place, node in enumerate(layer.entry.get("inbound_nodes", ()))
    }
    inputs, outputs = input_names(call.layer), _links(_parsed(call.config["output_layers"]))
    if len(inputs) != len(call.inputs):
        raise Unsupported(f"it has {len(inputs)} inputs, and is given {len(call.inputs)}")
    first = _first_calls(layers, [link for own in calls.values() for link in _links(own)], outputs)

    def source(link: Link, shift: int = 0) -> tuple[str, int]:
        count = len(layers[link.layer].entry.get("inbound_nodes", ()))
        return link.layer, link.call - first[link.layer] - shift if count > 1 else 0

    def result(link: Link, shift: int = 0) -> Any:
        given = results[source(link, shift)]
        if link.output >= len(given):
            raise layers[link.layer].unsupported(f"with its output {link.output} in use")
        return _checked(given[link.output], link)

    results = {
        (name, 0): call.run(layers[name], x) for name, x in zip(inputs, call.inputs, strict=True)
    }
    sources = {key: [source(link) for link in _links(own)] for key, own in calls.items()}
    for key in TopologicalSorter(sources).static_order():
        if key not in results:
            args, kwargs = _with_links(list(calls[key]), result)
            results[key] = call.run(layers[key[0]], *args, **kwargs)
    return [result(link, _output_shift(layers[link.layer])) for link in outputs]


def input_names(model: Layer) -> list[str]:
    """Of a Functional's input layers."""
    if "input_layers" in model.config:
        return [link.layer for link in _links(_parsed(model.config["input_layers"]))]
    return [layer.name for layer in model.parts.values() if layer.kind == "InputLayer"]


def _output_shift(layer: Layer) -> int:
    """Keras 3 counts an inner Functional's own wiring as a call, but only among the outputs."""
    return layer.origin.is_keras_3 and layer.kind == "Functional"


def _first_calls(
    layers: Mapping[str, Layer], inner: list[Link], outputs: list[Link]
) -> Mapping[str, int]:
    """The number of each layer's first call: whether a model's own wiring counts as one varies."""
    numbers = defaultdict(set)
    for link in inner:
        numbers[link.layer].add(link.call)
    for link in outputs:
        numbers[link.layer].add(link.call - _output_shift(layers[link.layer]))
    first = {name: min(own) if layers[name].is_model else 0 for name, own in numbers.items()}
    for name, own in numbers.items():
        count = len(layers[name].entry.get("inbound_nodes", ()))
        if count > 1 and layers[name].is_model and own != {first[name] + n for n in range(count)}:
            raise InputError(f"it is unclear which call of {layers[name]} feeds which layer")
    return first


def _checked(value: Any, link: Link) -> Any:
    """An option that Keras left out of the file shows as another shape than the stated one."""
    if link.shape and isinstance(value, Value):
        stated = link.shape[1:]
        sizes = zip(stated, value.shape, strict=False)
        if len(stated) != value.rank or any(size not in (None, own) for size, own in sizes):
            raise InputError(
                f"the options of the layer {link.layer!r} give rows of shape "
                f"{list(value.shape)}, but the file states {stated}"
            )
    return value


def _arguments(node: Any) -> Arguments:
    """Keras 2 stores the first argument, and after each link in it the other arguments."""
    if isinstance(node, dict) and "args" in node:
        return Arguments(_parsed(node["args"]), _parsed(node.get("kwargs", {})))
    first = node
    while not _is_link(first):
        first = next(iter(first.values())) if isinstance(first, dict) else first[0]
    return Arguments([_parsed(node)], _parsed(first[3]) if len(first) > 3 else {})


def _is_link(item: Any) -> bool:
    is_long = isinstance(item, list) and len(item) in (3, 4)
    return is_long and isinstance(item[0], str) and isinstance(item[1], int)


def _parsed(item: Any) -> Any:
    """With a `Link` for each tensor."""
    if _is_link(item):
        return item[2] if item[0] == "_CONSTANT_VALUE" else Link(*item[:3])
    if isinstance(item, dict) and item.get("class_name") == "__keras_tensor__":
        name, call, output = item["config"]["keras_history"]
        return Link(name, call, output, plain(item["config"].get("shape")))
    return _mapped(item, _parsed)


def _with_links(item: Any, replace: Callable[[Link], Any]) -> Any:
    if isinstance(item, Link):
        return replace(item)
    return _mapped(item, lambda each: _with_links(each, replace))


def _mapped(item: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, dict):
        return {key: change(each) for key, each in item.items()}
    if isinstance(item, slice):
        return slice(change(item.start), change(item.stop), change(item.step))
    return [change(each) for each in item] if isinstance(item, list) else item


def _links(item: Any) -> list[Link]:
    """In the order in which Keras flattens its lists and dicts."""

    def walk(item: Any) -> Iterator[Link]:
        if isinstance(item, Link):
            yield item
        elif isinstance(item, slice):
            yield from walk([item.start, item.stop, item.step])
        elif isinstance(item, dict):
            yield from walk([item[key] for key in sorted(item)])
        elif isinstance(item, list | tuple):
            for each in item:
                yield from walk(each)

    return list(walk(item))
