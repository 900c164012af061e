"""What every op is, and the registry that its definition enters it in."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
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
ALONG_THE_BATCH = "it works along the batch's axis"


class Unsupported(InputError):
    """The model does something that a graph, or a reader of graphs, cannot. It says what."""


@dataclass_transform(frozen_default=True)
class Op:
    """A function of rows, in eval mode. Each subclass is a dataclass, and is never changed.

    The class's keywords register it: `name` in files and kernels; `layer`, the torch module whose
    attributes its fields are named after; and `function`, the torch function whose arguments after
    the input are its fields. `also` has further layers that `from_module` reads. Its tensors are
    the model's own, not copies. A method that takes inputs or rows has an argument for each input.
    """

    name: ClassVar[str] = ""
    layer: ClassVar[type[nn.Module] | None] = None
    field_names: ClassVar[tuple[str, ...]] = ()
    may_be_infinite: ClassVar[tuple[str, ...]] = ()
    """The fields in which infinity has a meaning."""

    def __init_subclass__(
        cls,
        name: str = "",
        layer: type[nn.Module] | None = None,
        function: str = "",
        also: Iterable[type[nn.Module]] = (),
    ) -> None:
        cls.name, cls.layer = name, layer
        # Only the type checker holds it frozen: at run time that triples the cost of making one.
        made: Any = dataclass(unsafe_hash=True)(cls)
        cls.field_names = tuple(field.name for field in fields(made))
        if name:
            OPS[name] = cls
        OPS_BY_LAYER.update(dict.fromkeys([layer, *also] if layer else also, cls))
        if function:
            OPS_BY_FUNCTION[function] = cls

    @classmethod
    def from_module(cls, layer: nn.Module) -> "Op":
        return cls(*[getattr(layer, name) for name in cls.field_names])

    @classmethod
    def from_call(cls, *args: Any, **kwargs: Any) -> "Op":
        """From what `function` was given after its input. An unknown argument raises."""
        return cls(*args, **kwargs)

    @classmethod
    def from_parts(cls, tensors: Mapping[str, Tensor], arguments: Mapping[str, Any]) -> Self:
        """From what `tensors` and `arguments` gave."""
        return cls(**tensors, **arguments)

    # `Any` lets each op state its own number of inputs.
    def settled(self, *rows: Any, **_: Any) -> "Op":
        """The op that a graph holds for it, with all that depends on the rows' shapes filled in."""
        return self

    def forward(self, *inputs: Any, **_: Any) -> Tensor:
        """`[n, *row]` for each input."""
        raise NotImplementedError

    def in_training(self, *inputs: Tensor) -> Tensor:
        """What an `OpModule` does in training mode."""
        return self.forward(*inputs)

    def output_shape(self, *rows: Any, **_: Any) -> Shape:
        """Of a settled op; raises `Unsupported` if the rows do not fit. It allocates nothing."""
        row: Shape = rows[0]
        return row

    def workspace(self, *rows: Any, **_: Any) -> int:
        """The numbers that it may hold for a row, beside its inputs and its result."""
        return 0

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

    def layer_type(self) -> type[nn.Module] | None:
        """None if no layer of torch's serves."""
        return self.layer

    def module(self) -> nn.Module:
        """A layer that holds the op's tensors, which must be finite. It draws no random numbers.

        Where it needs a parameter and the op has a plain tensor, it gets a trainable copy.
        """
        self.check_finite()
        kind = self.layer_type()
        if kind is None:
            return OpModule(self)
        with torch.device("meta"):
            layer = kind(**self.layer_arguments())
        for name, blank in layer.state_dict(keep_vars=True).items():
            self.check_tensors(blank.shape, name)
            tensor = getattr(self, name)
            if isinstance(blank, nn.Parameter) and not isinstance(tensor, nn.Parameter | None):
                tensor = nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format))
            setattr(layer, name, tensor)
        return layer

    def check_finite(self) -> None:
        for name, value in (self.arguments() | self.tensors()).items():
            if isinstance(value, (Tensor, float)):
                values = torch.as_tensor(value).detach()
                if name in self.may_be_infinite:
                    values = values.nan_to_num(math.nan)
                check_finite(values, f"the {name} of a {self.name} layer")

    def check_tensors(self, shape: Sequence[int], *names: str) -> None:
        """That each of these fields has the shape, or is None."""
        for name in names:
            if (tensor := getattr(self, name)) is not None and tensor.shape != tuple(shape):
                shapes = f"{list(tensor.shape)}, not {list(shape)}"
                raise Unsupported(f"the {name} of a {self.name} layer has shape {shapes}")

    def check_share(self, name: str) -> None:
        """That this field is from 0 to 1."""
        if not 0 <= (share := getattr(self, name)) <= 1:
            raise Unsupported(f"the {name} of a {self.name} layer cannot be {share}")


class Deferred(Op):
    """Stands for an op that cannot be made until a graph knows the shape of its input."""

    make: Callable[[Shape], Op]

    def settled(self, row: Shape) -> Op:
        return self.make(row).settled(row)


def spell(function: str, make: Callable[..., Op]) -> None:
    """Registers a further function for some op; `make` takes its arguments after the input."""
    type(function, (Op,), {"from_call": staticmethod(make)}, function=function)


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
        op: Op = self._op.from_parts(self._parameters | self._buffers, self._op.arguments())
        return op

    def forward(self, *inputs: Tensor) -> Tensor:
        op = self.op()
        return op.in_training(*inputs) if self.training else op.forward(*inputs)

    def extra_repr(self) -> str:
        options = (f"{k}={reprlib.repr(v)}" for k, v in self._op.arguments().items())
        return ", ".join([type(self._op).__name__, *options])


def check_axes(taken: Sequence[int], row: Shape) -> None:
    """That a row's last axes are those which an op takes."""
    for takes, width in zip(taken[::-1], row[::-1] or (1,), strict=False):
        if takes != width:
            raise Unsupported(f"a layer of {width} outputs feeds one of {takes} inputs")


def row_axis(dim: int) -> int:
    """A row's axis for torch's `dim`, which counts the batch's. A negative one stays as it is."""
    if dim == 0:
        raise Unsupported(ALONG_THE_BATCH)
    return dim - (dim > 0)


def batch_dim(axis: int) -> int:
    """torch's `dim` for a row's axis."""
    return axis + (axis >= 0)


def axis_of(axis: int, row: Shape) -> int:
    """Counted from the front."""
    if axis == -len(row) - 1:
        raise Unsupported(ALONG_THE_BATCH)
    if not -len(row) <= axis < len(row):
        raise Unsupported(f"rows of shape {list(row)} have no axis {axis}")
    return axis % len(row)
