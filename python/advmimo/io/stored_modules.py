"""A module with code of the user's, in a checkpoint: its state, and the layers put round it.

The file names the class only so that an error can. What is imported is what the user gives.
"""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.graph.capturing import Probe
from advmimo.graph.core import Graph, Node, chain
from advmimo.graph.ops.activations import Activation, Clamp
from advmimo.graph.ops.arithmetic import Affine
from advmimo.graph.ops.base import Op, OpModule
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.layout import Reshape
from advmimo.graph.ops.normalisation import SumLimit
from advmimo.graph.storing import chained_ops, describe, held, restore_op
from advmimo.io.limits import within_limits
from advmimo.io.state_dicts import Factory, made_by
from advmimo.models.joint import Joint, wrapped, wrapping_of
from advmimo.models.origin import class_of
from advmimo.models.state import State, copied, put_state, state_of

# What defences and tasks put round a network. Until a Reshape, these change only the last axis.
_WRAPPERS = (Activation, Affine, Clamp, Linear, Reshape, SumLimit)


class AnotherFunctionError(InputError):
    """A class takes the stored weights, and does not compute with them what was saved."""


@dataclass(frozen=True)
class StoredModule:
    name: str
    """What `--model-class` should be."""
    state: State
    """A parameter among its tensors says whether it trains."""
    before: Sequence[Op]
    after: Sequence[Op]
    probe: Probe | None
    """Of the whole, with those layers."""
    lacks: str | None
    """Why the file's graph, if it has one, does not replace the class."""

    @classmethod
    def of(cls, network: nn.Module, probe: Probe | None, lacks: str | None) -> Self:
        before: list[Op] = []
        after: list[Op] = []
        while parts := wrapping_of(network):
            first, last = (chained_ops(each) for each in (parts.before, parts.after))
            if first is None or last is None or not _are_wrappers(first + last):
                break
            network, before, after = parts.network, before + first, last + after
        name = class_of(network) or f"{type(network).__module__}:{type(network).__qualname__}"
        return cls(name, state_of(network), before, after, probe, lacks)

    def describe(self, names: dict[Tensor, str], prefix: str) -> dict[str, Any]:
        """As `storing.describe` does."""

        def named(tensors: Mapping[str, Tensor], part: str) -> dict[str, str]:
            return {k: names.setdefault(v, f"{prefix}.{part}.{k}") for k, v in tensors.items()}

        def layers(ops: Sequence[Op], part: str) -> Any:
            graph = Graph((), [Node(op, (at,), ()) for at, op in enumerate(ops)])
            return describe(graph, names, f"{prefix}.{part}")["nodes"]

        own = self.state.tensors
        return {
            "class": self.name,
            "lacks": self.lacks,
            "tensors": named(own, "module"),
            "trainable": {
                k: v.requires_grad for k, v in own.items() if isinstance(v, nn.Parameter)
            },
            "numbers": self.state.numbers,
            "before": layers(self.before, "before"),
            "after": layers(self.after, "after"),
            "probe": self.probe and named(self.probe._asdict(), "probe"),
        }

    @classmethod
    def restore(cls, entry: Mapping[str, Any], tensors: MutableMapping[str, Tensor]) -> Self:
        """From what `describe` gave, or from anything else in a file."""
        if not all(isinstance(number, int | float) for number in entry["numbers"].values()):
            raise InputError("a module's numbers hold something else")
        before, after = (_wrappers(entry[side], tensors) for side in ("before", "after"))
        probe = entry["probe"] and Probe(**{k: tensors[v] for k, v in entry["probe"].items()})
        state = State(held(entry, tensors), entry["numbers"])
        return cls(str(entry["class"]), state, before, after, probe, entry["lacks"])

    def built(
        self, factories: Sequence[Factory], place: int, shared: set[Tensor]
    ) -> nn.Module | None:
        """By the first factory that makes it, alone or as network `place` of a `Joint`.

        It takes the `shared` parameters, which other networks have too, in place of its own.
        """
        misfit = None
        for module in self._candidates(factories, place):
            try:
                put_state(module, self.state)
            except (KeyError, RuntimeError):
                continue
            own = module.state_dict(keep_vars=True)
            trained = {k for k, v in self.state.tensors.items() if isinstance(v, nn.Parameter)}
            if not trained <= own.keys():
                continue
            for name, tensor in own.items():
                tensor.data = tensor.data.to(self.state.tensors[name].dtype)
            network = wrapped(module, nn.Sequential(*map(_layer, self.before)) or None)
            for op in self.after:
                network = wrapped(network, after=_layer(op))
            if self.probe is None or self.probe.fits(network):
                for name in trained:
                    stored, (parent, _, leaf) = self.state.tensors[name], name.rpartition(".")
                    own[name].requires_grad_(stored.requires_grad)
                    if stored in shared:
                        setattr(module.get_submodule(parent), leaf, stored)
                return network.eval()
            misfit = misfit or type(module).__name__
        if misfit:
            raise AnotherFunctionError(
                f"with its weights, a new {misfit} gives other outputs than the {self.name} that "
                "was saved; the class must be as it was, and keep what is random in tensors"
            )
        return None

    def _candidates(self, factories: Sequence[Factory], place: int) -> Iterator[nn.Module]:
        """Those of the recorded name first. With no probe, another name is only taken alone."""
        named, others, wanted = list[nn.Module](), list[nn.Module](), self.name.rpartition(":")[2]
        for factory in factories:
            # A factory may hand out one module again and again.
            model = copied(made_by(factory)).cpu()
            parts = [*list(model)[place : place + 1], *model] if type(model) is Joint else [model]
            for part in dict.fromkeys(parts):
                is_named = factory == self.name or type(part).__qualname__ == wanted
                (named if is_named else others).append(part)
        yield from named
        if self.probe is not None or len(factories) == 1:
            yield from others


def _are_wrappers(ops: Sequence[Op]) -> bool:
    return all(isinstance(op, _WRAPPERS) for op in ops)


def _wrappers(nodes: Sequence[Mapping[str, Any]], tensors: MutableMapping[str, Tensor]) -> list[Op]:
    """They have no known input, so their size is limited from where a row's shape is set."""
    ops = [restore_op(node, tensors) for node in nodes]
    if not _are_wrappers(ops):
        raise InputError("a layer round its module is not one that advmimo puts there")
    for at, op in enumerate(ops):
        if isinstance(op, Reshape):
            within_limits(chain(ops[at:], op.shape))
            break
    return ops


def _layer(op: Op) -> nn.Module:
    """One that can be stored again with no shape, which `nn.Flatten` cannot."""
    return OpModule(op) if isinstance(op, Reshape) else op.module()
