"""Handing layers their weights: blank ones that take no memory, and then the file's."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from advmimo.graph.ops.base import Shape, Unsupported
from advmimo.graph.weights import parameter
from advmimo.io.hdf5 import read_float32
from advmimo.io.keras.description import Layer
from advmimo.io.keras.stores import Found, Slot
from advmimo.io.limits import check_model_size


def filled(value: float, shape: Shape) -> Tensor:
    """A view of one number."""
    return torch.tensor(value, dtype=torch.float32).expand(shape)


class Blanks:
    """Notes what each layer asks for, and refuses too much of it."""

    def __init__(self) -> None:
        self.needs: defaultdict[Layer, dict[str, Shape]] = defaultdict(dict)
        self._parameters: set[Hashable] = set()
        self._asked = self._made = 0

    def array(self, slot: Slot, shape: Shape) -> Tensor:
        """The weight as Keras has it."""
        own = self.needs[slot.layer]
        if not all(type(size) is int and size > 0 for size in shape):
            raise Unsupported(f"its {slot.name} cannot have the shape {list(shape)}")
        self._asked += 0 if slot.name in own else math.prod(shape)
        check_model_size(parameters=self._asked)
        if own.setdefault(slot.name, shape) != shape:
            raise Unsupported("it is called on inputs that need weights of different shapes")
        return filled(0.0, shape)

    def derived(self, shape: Shape, compute: Callable[[], Tensor]) -> Tensor:
        """What takes memory to compute from weights."""
        return filled(0.0, shape)

    def parameter(self, slot: Slot, values: Tensor, form: Hashable, trainable: bool) -> Tensor:
        """The same one for each call of a layer that needs the weight in the same form."""
        self._made += 0 if (slot, form) in self._parameters else values.numel()
        self._parameters.add((slot, form))
        check_model_size(parameters=self._made)
        return values


class FromFile:
    """As `Blanks`, with the file's values."""

    def __init__(self, found: Found) -> None:
        self._found = found
        self._arrays: dict[str, Tensor] = {}
        self._parameters: dict[Hashable, nn.Parameter] = {}

    def array(self, slot: Slot, shape: Shape) -> Tensor:
        stored = self._found[slot]
        if stored.name not in self._arrays:
            self._arrays[stored.name] = torch.as_tensor(read_float32(stored))
        return self._arrays[stored.name]

    def derived(self, shape: Shape, compute: Callable[[], Tensor]) -> Tensor:
        return compute().float().expand(shape).contiguous()

    def parameter(self, slot: Slot, values: Tensor, form: Hashable, trainable: bool) -> Tensor:
        key = self._found[slot].name, form
        if key not in self._parameters:
            self._parameters[key] = parameter(values, trainable)
        return self._parameters[key]


Weights = Blanks | FromFile
