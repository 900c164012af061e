"""Converting the nodes that an output depends on, each after those that it reads."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

import advmimo.io.onnx.nodes  # noqa: F401  Importing it fills the registry.
from advmimo.errors import InputError
from advmimo.graph.ops.base import Unsupported
from advmimo.io.onnx.builder import Builder, extent
from advmimo.io.onnx.calls import CONVERSIONS, Call, Result
from advmimo.io.onnx.file import OnnxFile, nested_nodes
from advmimo.io.onnx.values import Refusal, Rows

# These read none of a constant's numbers.
_VIEWS = ("Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Transpose", "Unsqueeze")


class Walk:
    def __init__(self, file: OnnxFile, builder: Builder, name: str, rows: Rows) -> None:
        """`rows` are the file's input, which has this `name`."""
        self._file, self._builder = file, builder
        self._known: ChainMap[str, Result] = ChainMap({name: rows})
        self._makers: ChainMap[str, Any] = ChainMap()
        self._stored: ChainMap[str, Any] = ChainMap()
        file.rewind()
        self._enter(file.graph)

    def result(self, wanted: str) -> Result:
        # A stack, as a deep network would pass Python's limit on recursion.
        stack, begun = [wanted], set()
        while stack:
            name = stack[-1]
            if name in self._known:
                stack.pop()
            elif name in self._stored:
                self._known[name] = self._granted(self._file.tensor(self._stored[name]))
            elif name not in self._makers:
                raise InputError(f"nothing in the graph gives the value {name!r}")
            else:
                node = self._makers[name]
                missing = [each for each in node.input if each and each not in self._known]
                if missing and name in begun:
                    raise InputError("the graph has a cycle")
                begun.add(name)
                stack += missing[::-1]
                if not missing:
                    self._convert(node, name)
        return self._known[wanted]

    def _enter(self, graph: Any) -> None:
        self._makers.update({name: node for node in graph.node for name in node.output})
        self._stored.update({tensor.name: tensor for tensor in graph.initializer})

    def _granted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self._builder.allowance.grant(value.numel())
        return value

    def _convert(self, node: Any, wanted: str) -> None:
        inputs = [self._known[name] if name else None for name in node.input]
        if _kind(node) not in _VIEWS:
            self._builder.allowance.spend(
                sum(extent(x.shape) for x in inputs if isinstance(x, Tensor))
            )
        made = self._branch(node, *inputs) if _kind(node) == "If" else self._call(node, inputs)
        pairs = zip(node.output, made, strict=False)
        self._known.update({name: x for name, x in pairs if x is not None})
        if wanted not in self._known:
            with _naming(node):
                raise Refusal(f"for its output {wanted!r}")

    def _call(self, node: Any, inputs: list[Result | None]) -> list[Result | None]:
        with _naming(node):
            if _kind(node) not in CONVERSIONS:
                raise Refusal
            convert, known = CONVERSIONS[_kind(node)]
            options = {a.name: self._granted(self._file.attribute(a)) for a in node.attribute}
            for name in options.keys() - known:
                raise Refusal(f"with {name}={options[name]!r}")
            call = Call(self._builder, _kind(node), self._file.opset, inputs, options, node.output)
            made = convert(call)
        return list(made) if isinstance(made, Sequence) else [made]

    def _branch(self, node: Any, condition: Result | None) -> list[Result | None]:
        """torch asks in this way whether an axis can be squeezed."""
        if not isinstance(condition, Tensor):
            with _naming(node):
                raise Refusal("on a computed condition")
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        graph = branches["then_branch" if condition else "else_branch"]
        for inner in nested_nodes(graph.node):
            for name in inner.input:
                if name in self._makers or name in self._stored:
                    self.result(name)
        # The names that a branch gives are its own.
        scopes = self._known, self._makers, self._stored
        for scope in scopes:
            scope.maps.insert(0, {})
        self._enter(graph)
        results: list[Result | None] = [self.result(each.name) for each in graph.output]
        for scope in scopes:
            del scope.maps[0]
        return results


def _kind(node: Any) -> str:
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


@contextmanager
def _naming(node: Any) -> Iterator[None]:
    subject = f"the node {node.name or node.output[0]!r} ({_kind(node)})"
    try:
        yield
    except Refusal as error:
        words = filter(None, (subject, str(error), "is not supported"))
        raise type(error)(" ".join(words)) from None
    except Unsupported as error:
        raise Unsupported(f"{subject} {_predicate(str(error))}") from None


def _predicate(reason: str) -> str:
    return reason if reason.startswith("is ") else f"is not supported: {reason}"
