"""Several networks that see one input."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advmimo.arrays import check_outputs, with_batch_axis
from advmimo.errors import InputError
from advmimo.models.isolation import is_untouched
from advmimo.models.noise import Smoothed

_WRAPS = "_advmimo_wraps"


class Joint(nn.ModuleList):
    """Networks side by side that see the same input, such as one for each base station.

    An attack on it finds one perturbation for all of them. To give each network its own, attack
    `list(joint)`.

    Args:
        models: One module or more, whose outputs have the same shape.

    Example:
        >>> import torch
        >>> from advmimo import Joint
        >>> joint = Joint(torch.nn.Linear(8, 5) for _ in range(4))
        >>> joint(torch.zeros(100, 8)).shape
        torch.Size([100, 4, 5])
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        super().__init__(list(models))
        if not len(self):
            raise InputError("Joint needs at least one model")
        self.training = any(model.training for model in self)

    def forward(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """Runs every network on the same input.

        Args:
            x: The inputs `[n, ...]`.
            *args: Further arguments, which each network gets.
            **kwargs: Further keywords, likewise.

        Returns:
            The networks' outputs, stacked as `[n, models, ...]`.
        """
        # A copy for each, in case one writes to its input.
        given = [model(x.clone(), *args, **kwargs) for model in self]
        outputs = [with_batch_axis(check_outputs(each), x) for each in given]
        if any(output.shape != outputs[0].shape for output in outputs):
            shapes = [list(output.shape) for output in outputs]
            raise InputError(f"the models of a Joint must give outputs of one shape, not {shapes}")
        return torch.stack(outputs, 1)


class Separate(nn.ModuleList):
    """Networks that train side by side, each on an input of its own: `[n, models, ...]` in.

    It gives `[n, models, out]`. Each network is attacked alone, and gets a denoiser of its own.
    """

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([model(x[:, at].clone()) for at, model in enumerate(self)], 1)


class Wrapping(NamedTuple):
    before: nn.Module
    network: nn.Module
    after: nn.Module


def members(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, Smoothed):
        return [Smoothed(each, model.noise) for each in members(model.network)]
    if not isinstance(model, Joint):
        raise InputError("the model must be a Joint, of a network for each cell or base station")
    return list(model)


def map_networks(model: nn.Module, change: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """`change` of the model, or a `Joint` of that of each of its networks."""
    # A subclass may combine its networks in another way.
    if type(model) is Joint:
        return Joint(map_networks(network, change) for network in model)
    return change(model)


def wrapped(
    model: nn.Module, before: nn.Module | None = None, after: nn.Module | None = None
) -> nn.Module:
    """Any module, or each network of a `Joint`, between two others. No weight is copied."""

    def wrap(network: nn.Module) -> nn.Module:
        whole = nn.Sequential(*(part for part in (before, network, after) if part is not None))
        whole.training, vars(whole)[_WRAPS] = network.training, int(before is not None)
        return whole

    return map_networks(model, wrap) if before or after else model


def wrapping_of(module: nn.Module) -> Wrapping | None:
    """The parts of what `wrapped` made; one that it lacked is an empty `nn.Sequential`."""
    at = vars(module).get(_WRAPS)
    if at is None or not isinstance(module, nn.Sequential) or not is_untouched(module):
        return None
    parts = list(module)
    return Wrapping(nn.Sequential(*parts[:at]), parts[at], nn.Sequential(*parts[at + 1 :]))


def one_for_each(makers: Sequence[Callable[[], nn.Module]], count: int, owners: str) -> Joint:
    """`count` new networks: from a maker for each, or one for all, which may give a `Joint`."""
    made = [make() for make in makers]
    if len(made) == 1 and not isinstance(made[0], Joint):
        made += [makers[0]() for _ in range(count - 1)]
    networks = [part for each in made for part in (each if isinstance(each, Joint) else [each])]
    if len(networks) != count:
        raise InputError(
            f"give one --model-class, or one for each of the {count} {owners}, not {len(networks)}"
        )
    return Joint(network.float() for network in networks)


def gather_networks(
    files: Sequence[tuple[Path, nn.Module]],
    count: int,
    owners: str,
    prepare: Callable[[nn.Module, Path], nn.Module],
) -> Joint:
    """The `count` networks of some files, in order and in float32, each through `prepare`."""
    networks = []
    for path, model in files:
        for network in model if isinstance(model, Joint) else [model]:
            try:
                networks.append(prepare(network.float(), path))
            except InputError as error:
                raise InputError(f"{path}: {error}") from error
    if len(networks) != count:
        raise InputError(
            f"the task needs a network for each of its {count} {owners}, not {len(networks)}; "
            "give one checkpoint that holds them all, or a file for each in order"
        )
    return Joint(networks)
