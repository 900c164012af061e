"""What every op is, and the registry that its definition enters it in."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self, dataclass_transform

import torch
from torch import Tensor, nn

from advmimo.arrays import check_finite
from advmimo.errors import InputError

Shape = tuple[int, ...]
"""Of one row, so without the batch's axis."""

OPS: dict[str, type["Op"]] = {}
"""By stored name."""
OPS_BY_LAYER: dict[type[nn.Module], type["Op"]] = {}
"""By exact type: a subclass of a layer may do anything."""
OPS_BY_FUNCTION: dict[str, type["Op"]] = {}
"""By the name that `torch`, `Tensor` and `torch.nn.functional` give the function."""


class Unsupported(InputError):
    """The model does something that a graph, or a reader of graphs, cannot. It says what."""


@dataclass_transform(frozen_default=True)
class Op:
    """A function of rows, in eval mode. Each subclass is a dataclass, and is never changed.

    The class's keywords register it: `name` in files and kernels; `layer`, the torch module whose
    attributes its fields are named after; and `function`, the torch function whose arguments after
    the input are its fields. Its tensors are the model's own, not copies.
    """

    name: ClassVar[str] = ""
    layer: ClassVar[type[nn.Module] | None] = None
    field_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(
        cls, name: str = "", layer: type[nn.Module] | None = None, function: str = ""
    ) -> None:
        cls.name, cls.layer = name, layer
        # Only the type checker holds it frozen: at run time that triples the cost of making one.
        made: Any = dataclass(unsafe_hash=True)(cls)
        cls.field_names = tuple(field.name for field in fields(made))
        if name:
            OPS[name] = cls
        if layer:
            OPS_BY_LAYER[layer] = cls
        if function:
            OPS_BY_FUNCTION[function] = cls

    @classmethod
    def from_module(cls, layer: nn.Module) -> Self:
        return cls(*[getattr(layer, name) for name in cls.field_names])

    @classmethod
    def from_call(cls, *args: Any, **kwargs: Any) -> Self:
        """From what `function` was given after its input. An unknown argument raises."""
        return cls(*args, **kwargs)

    def forward(self, x: Tensor, /) -> Tensor:
        """`[n, *row]` for each input; an op of several inputs takes one argument for each."""
        raise NotImplementedError

    def output_shape(self, row: Shape, /) -> Shape:
        """From each input's; raises `Unsupported` if they do not fit."""
        return row

    def input_shape(self) -> Shape | None:
        """The smallest row that it takes, if its parameters fix one."""
        return None

    def tensors(self) -> dict[str, Tensor]:
        values = {name: getattr(self, name) for name in self.field_names}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def arguments(self) -> dict[str, Any]:
        """Its other fields."""
        tensors = self.tensors()
        return {name: getattr(self, name) for name in self.field_names if name not in tensors}

    def layer_arguments(self) -> dict[str, Any]:
        """Those of the constructor of `layer`."""
        return self.arguments()

    def module(self) -> nn.Module:
        """A layer that holds the op's tensors, which must be finite. It draws no random numbers.

        Where it needs a parameter and the op has a plain tensor, it gets a trainable copy.
        """
        for name, value in vars(self).items():
            if isinstance(value, (Tensor, float)):
                check_finite(torch.as_tensor(value).detach(), f"the {name} of a {self.name} layer")
        if self.layer is None:
            return OpModule(self)
        with torch.device("meta"):
            layer = self.layer(**self.layer_arguments())
        for name, blank in layer.state_dict(keep_vars=True).items():
            tensor = getattr(self, name)
            if tensor is not None and tensor.shape != blank.shape:
                shapes = f"{list(tensor.shape)}, not {list(blank.shape)}"
                raise InputError(f"the {name} of a {self.name} layer has shape {shapes}")
            if isinstance(blank, nn.Parameter) and not isinstance(tensor, nn.Parameter | None):
                tensor = nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format))
            setattr(layer, name, tensor)
        return layer


class OpModule(nn.Module):
    """The layer of an op for which torch has none."""

    def __init__(self, op: Op) -> None:
        super().__init__()
        self._op: Any = op
        for name, tensor in op.tensors().items():
            setattr(
                self,
                name,
                tensor if isinstance(tensor, nn.Parameter) else nn.Buffer(tensor.detach()),
            )

    def op(self) -> Op:
        """With the tensors that the layer has now."""
        op: Op = replace(self._op, **self._parameters, **self._buffers)
        return op

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.op().forward(*inputs)

    def extra_repr(self) -> str:
        return type(self._op).__name__


def check_axes(taken: Sequence[int], row: Shape) -> None:
    """That a row's last axes are those which an op takes."""
    for takes, width in zip(taken[::-1], row[::-1] or (1,), strict=False):
        if takes != width:
            raise Unsupported(f"a layer of {width} outputs feeds one of {takes} inputs")
