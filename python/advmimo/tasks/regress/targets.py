"""A regression's targets, and the same in the shape of a model's outputs."""

from functools import cached_property

from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.tasks.regress.settings import Settings
from advmimo.tasks.supervised.dataset import Dataset, numbers
from advmimo.tasks.supervised.layout import has_iq, is_flat_form, long_axes, with_iq
from advmimo.tasks.supervised.levels import warn_of_level
from advmimo.tasks.supervised.outputs import outputs_of
from advmimo.tasks.supervised.settings import IQ_LAYOUTS


class RegressionData(Dataset):
    settings: Settings

    def targets(self, rows: Tensor) -> Tensor:
        """Complex ones are laid out by `target_iq`, or else as the inputs are."""
        if self.settings.is_autoencoder:
            return self.inputs(rows)
        targets, own = numbers(self.stored[1], rows), self.settings.target_iq
        return with_iq(targets, own or (self.settings.iq if targets.is_complex() else None))

    @cached_property
    def target_offset(self) -> float:
        settings = self.settings
        given = settings.target_offset
        if given is None and settings.is_autoencoder:
            given = settings.offset
        if given is None:
            own = settings.is_autoencoder
            words = ("inputs", "--offset") if own else ("targets", "--target-offset")
            warn_of_level(self.targets(self.probe), *words)
        return given or 0.0

    def misses(self, model: nn.Module, x: Tensor, rows: Tensor) -> Tensor:
        outputs = outputs_of(model, x, self.fixed_inputs(rows))
        targets = x if self.settings.is_autoencoder else self.targets(rows)
        errors = shaped_like(targets, outputs).flatten(1) - outputs.reshape(len(x), -1)
        return errors.abs().double().square().mean(1)

    def target_layout(self, outputs: Tensor) -> str | None:
        """The `target_iq` under which the targets are like `outputs`, if only one way is."""
        settings, rows = self.settings, self.probe[: len(outputs)]
        stored = numbers(self.stored[-1], rows)
        is_open = not (settings.is_autoencoder or settings.target_iq) and stored.is_complex()
        if not is_open or (settings.iq and _is_like(self.targets(rows), outputs)):
            shaped_like(self.targets(rows), outputs)
            return settings.target_iq
        laid = {iq: with_iq(stored, iq) for iq in IQ_LAYOUTS}
        ways = [iq for iq, each in laid.items() if _is_like(each, outputs)]
        ways = [iq for iq in ways if _axes(laid[iq]) == _axes(outputs)] or ways
        # A single complex number is the same in each.
        ways = ways[:1] if stored[0].numel() == 1 else ways
        if len(ways) > 1:
            listed = " or ".join(f"--target-iq {iq}" for iq in ways)
            raise InputError(
                f"the targets are complex, and the model could give {listed}; give one"
            )
        shaped_like(with_iq(stored, ways[0] if ways else None), outputs)
        return ways[0]


def shaped_like(targets: Tensor, outputs: Tensor) -> Tensor:
    """`[n, ...]` with the shape of a row of `outputs`."""
    if not _is_like(targets, outputs):
        mend = "name the targets, as in --data INPUTS --data FILE:NAME"
        if len({row[0].numel() * (1 + row.is_complex()) for row in (targets, outputs)}) == 1:
            mend = "see --target-iq" if has_iq(targets) else "store them in the outputs' order"
        raise InputError(
            f"the model gives {_kind(outputs)}, but a target is {_kind(targets)}; {mend}"
        )
    return targets.reshape(len(targets), *(outputs.shape[1:] or [1]))


def _is_like(targets: Tensor, outputs: Tensor) -> bool:
    """A flat row is taken to hold the other's numbers in their order."""
    one, other = _axes(targets), _axes(outputs)
    fits = one == other or is_flat_form(one, other)
    return fits and targets.is_complex() == outputs.is_complex()


def _axes(rows: Tensor) -> list[int]:
    return long_axes(rows.shape[1:])


def _kind(rows: Tensor) -> str:
    return f"{'complex' if rows.is_complex() else 'real'} of shape {list(rows.shape[1:])}"
