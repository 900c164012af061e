"""How many numbers a network takes and gives."""

import torch
from torch import Tensor, nn

from advmimo.arrays import check_outputs
from advmimo.errors import InputError
from advmimo.models.fixed_inputs import FixedInputs
from advmimo.models.isolation import evaluating


def input_width(network: nn.Module) -> int:
    """That of its first dense layer, or 0."""
    return next((each.in_features for each in network.modules() if isinstance(each, nn.Linear)), 0)


@torch.no_grad()
def output_width(network: nn.Module, inputs: int, source: str) -> int:
    """By trying rows of `inputs` numbers, which `source` gives, since a module can be anything."""
    try:
        with evaluating(network):
            outputs = network(torch.zeros(2, inputs, dtype=torch.float32))
    except (RuntimeError, ValueError) as error:
        if (own := input_width(network)) not in (0, inputs):
            raise InputError(
                f"the network's input width is {own}, but {source} give {inputs}"
            ) from error
        raise InputError(f"the network fails on rows of {inputs} numbers: {error}") from error
    if not isinstance(outputs, Tensor) or outputs.ndim != 2:
        raise InputError("the network must give one tensor, [n, outputs]")
    return outputs.shape[1]


@torch.no_grad()
def outputs_on(model: nn.Module, rows: Tensor, fixed: FixedInputs | None = None) -> Tensor:
    """In eval mode, on some of a task's rows; or an error that says it takes no such."""
    try:
        with evaluating(model):
            rows = rows.to(next(model.parameters(), rows).device, copy=True)
            outputs = fixed.beside(rows).call(model, rows) if fixed else model(rows)
            return check_outputs(outputs).cpu()
    except InputError:
        raise
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        shape = list(rows.shape[1:])
        raise InputError(f"the model fails on the task's rows of shape {shape}: {error}") from error
