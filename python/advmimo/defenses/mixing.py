"""Refusing a plan that needs the records of a batch to meet, by trying it on a few of them.

The guarantee does not rest on these trials, since a private step takes each record alone. But such
a plan would then train another function than the one that its author wrote.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from advmimo.defenses.per_record.alone import on_one
from advmimo.defenses.per_record.snapshot import Snapshot, unchanged
from advmimo.errors import AdvmimoError, InputError
from advmimo.runtime.seeding import global_generators_at, stream
from advmimo.training.plan import Loss, Records

TRIAL_RECORDS = 8
_ROUNDING = 1e-4
# Between batch sizes, sums are taken in another order, and an inverse can magnify the difference.
_ROUNDING_BETWEEN_SIZES = 1e-2
_NEARLY_ZERO = 1e-3

Stage = Callable[[Records, torch.Generator], Sequence[Tensor]]
"""A part of a step, from a batch to tensors with a row for each record."""


class Trials:
    """A batch, and the same with some of its records exchanged for others."""

    def __init__(self, records: Records) -> None:
        """From `2 * TRIAL_RECORDS` records."""
        self.batch = records.select(slice(TRIAL_RECORDS))
        inputs, targets = records.select(slice(TRIAL_RECORDS, None))
        self.others = Records(_shrunk(inputs), _shrunk(targets))
        self.unshrunk = Records(inputs, targets)
        self._places = torch.arange(TRIAL_RECORDS, device=inputs.device)

    def run(self, stage: Stage, batch: Records, seed: int = 0) -> Sequence[Tensor]:
        """With the same random numbers each time."""
        device = batch.inputs.device
        with global_generators_at(seed, device):
            copy = Records(batch.inputs.clone(), batch.targets.clone())
            return [each.detach() for each in stage(copy, stream(seed, "trial", device=device))]

    def is_repeatable(self, stage: Stage) -> bool:
        return not differ(self.run(stage, self.batch), self.run(stage, self.batch))

    def mixed_by(self, stage: Stage) -> tuple[Tensor, Records] | None:
        """Rows whose results change when the rest are exchanged, and the batch that shows it."""
        # By each bit of a row's place, so that every row stays while any other goes.
        halves = [(self._places >> bit) % 2 == side for bit in range(3) for side in (0, 1)]
        for seed, kept in enumerate(halves):
            before = self.run(stage, self.batch, seed)
            for others in (self.others, self.unshrunk):
                changed = Records(*map(partial(_rows_from, kept), self.batch, others))
                # Shrunk records may be no valid input.
                with suppress(Exception):
                    after = self.run(stage, changed, seed)
                    if differ([each[kept] for each in before], [each[kept] for each in after]):
                        return None if self._draws_by_value(stage) else (kept, changed)
                    break
        return None

    def _draws_by_value(self, stage: Stage) -> bool:
        """As RReLU and `torch.poisson` do: other rows then shift a row's draws, but do not mix."""

        def next_draws(batch: Records, generator: torch.Generator) -> list[Tensor]:
            with suppress(Exception):
                stage(batch, generator)
            return [torch.rand(1), torch.rand(1, generator=generator, device=generator.device)]

        repeated = (self.batch.select(row.expand(TRIAL_RECORDS)) for row in self._places)
        first, *rest = (self.run(next_draws, batch) for batch in repeated)
        return any(differ(first, each, 0) for each in rest)

    def minds_the_batch(self, stage: Stage) -> bool:
        """Whether a record gives something else alone, as under a division by the batch's size."""
        together = self.run(stage, self.batch)
        if differ(together, self.run(stage, self.batch, seed=1)):
            return False
        changed = 0
        for row, record in enumerate(zip(*self.batch, strict=True)):
            alone = on_one(lambda *parts: self.run(stage, Records(*parts)), *record)
            changed += differ([each[row] for each in together], alone, _ROUNDING_BETWEEN_SIZES)
        return changed >= TRIAL_RECORDS / 2


def differ(first: Sequence[Tensor], second: Sequence[Tensor], tolerance: float = _ROUNDING) -> bool:
    """By more than `tolerance` of a tensor's largest entry."""
    for a, b in zip(first, second, strict=True):
        if a.shape != b.shape:
            return True
        allowed = 0.0
        if a.numel() and (a.is_floating_point() or a.is_complex()):
            largest = float(a.abs().nan_to_num(0, 0).max())
            allowed = max(tolerance, 4 * torch.finfo(a.dtype).eps) * largest
        if not torch.allclose(a, b, rtol=0, atol=allowed, equal_nan=True):
            return True
    return False


def check_stage(name: str, stage: Stage, trials: Trials, holder: object) -> None:
    """`holder` is the user's object in which `stage` could keep something."""
    afresh = unchanged(holder)(stage)
    with failures_of(name):
        _check_rows(name, trials.run(afresh, trials.batch))
        if trials.is_repeatable(afresh):
            if trials.mixed_by(afresh):
                raise _mixes(name)
            _check_no_memory(name, stage, trials, holder)


def _check_no_memory(name: str, stage: Stage, trials: Trials, holder: object) -> None:
    def after(first: Records) -> Sequence[Tensor]:
        with unchanged(holder):
            trials.run(stage, first)
            return trials.run(stage, trials.batch)

    if differ(after(trials.batch), after(trials.unshrunk)):
        raise InputError(f"{name} remembers earlier batches, which voids differential privacy")


def check_loss(name: str, loss: Loss, trials: Trials) -> None:
    """The inputs of `trials` are the network's outputs."""

    def stage(batch: Records, generator: torch.Generator) -> list[Tensor]:
        return [loss(*batch)]

    with failures_of(name):
        afresh = unchanged(loss)(stage)
        (values,) = trials.run(afresh, trials.batch)
        if values.shape not in ((TRIAL_RECORDS,), (TRIAL_RECORDS, 1)):
            raise InputError(
                f"under differential privacy {name} must be per row, but {TRIAL_RECORDS} rows gave "
                f'{list(values.shape)}; use reduction="none", and average over all axes but the '
                "first"
            )
        _check_repeatable(name, afresh, trials)
        if trials.mixed_by(afresh) or trials.minds_the_batch(afresh):
            raise _mixes(name, "; a row's value must come from its own outputs and targets")
        _check_no_memory(name, stage, trials, loss)


def check_network(network: nn.Module, trials: Trials) -> None:
    """In both modes, since a training attack runs it in eval mode."""
    for name, module in network.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError(
                f"{_layer(name, module)} is TorchScript, where what it keeps of a record cannot be "
                "seen; give differential privacy the Python module"
            )
    for training in (True, False):
        with failures_of("the network"), unchanged(network):
            _open_gates(network.train(training))
            stage = partial(_outputs, network, Snapshot(network))
            _check_rows("the network", trials.run(stage, trials.batch))
            _check_repeatable("the network", stage, trials)
            if shown := trials.mixed_by(stage):
                raise _mixes(
                    _culprit(network, stage, trials, *shown),
                    "; normalise each record by itself, as LayerNorm does, and give recurrent and "
                    "attention layers batch_first=True",
                )
            if trials.minds_the_batch(stage):
                raise InputError(
                    "the network's output for a record depends on the batch's size or on the "
                    "record's place in it, which voids differential privacy"
                )
            _check_forgets(network, stage, trials)


def _outputs(
    network: nn.Module, start: Snapshot, batch: Records, generator: torch.Generator
) -> list[Tensor]:
    start.restore()
    outputs = network(batch.inputs)
    if not isinstance(outputs, Tensor):
        raise InputError(f"the network must give one tensor, not a {type(outputs).__name__}")
    return [outputs]


def _check_forgets(network: nn.Module, stage: Stage, trials: Trials) -> None:
    """What a forward leaves behind may be neither stored nor used again, if it came from data."""

    def after(first: Records) -> tuple[dict[str, Tensor], list[Tensor]]:
        trials.run(stage, first)
        state = {k: v.clone() for k, v in network.state_dict().items() if isinstance(v, Tensor)}
        mode = network.training
        later: list[Tensor] = []
        for training in (False, True):
            network.train(training)
            later += trials.run(lambda batch, _: [network(batch.inputs)], trials.batch)
        network.train(mode)
        return state, later

    state, later = after(trials.batch)
    try:
        other_state, other_later = after(trials.others)
    except Exception:
        other_state, other_later = after(trials.unshrunk)
    learnt = [
        name
        for name, value in state.items()
        if value.layout == torch.strided and differ([value], [other_state.get(name, value)], 0)
    ]
    if learnt or differ(later, other_later):
        raise InputError(
            f"the network's forward updates {repr(learnt[0]) if learnt else 'an attribute'} from "
            "its input, so records would pass the clip and void differential privacy; fix it "
            "beforehand from public figures, or make it a trained weight"
        )


def _culprit(
    network: nn.Module, stage: Stage, trials: Trials, kept: Tensor, changed: Records
) -> str:
    """The first module to return, in which the `kept` rows went in the same and came out not."""
    calls: list[tuple[str, list[Tensor], list[Tensor]]] = []

    def rows(values: object) -> list[Tensor]:
        parts = values if isinstance(values, tuple) else (values,)
        tensors = [each.detach() for each in parts if isinstance(each, Tensor)]
        return [each[kept] for each in tensors if each.shape[:1] == kept.shape]

    def note(name: str, module: nn.Module, inputs: object, outputs: object) -> None:
        calls.append((_layer(name, module), rows(inputs), rows(outputs)))

    def noted(batch: Records) -> list[tuple[str, list[Tensor], list[Tensor]]]:
        trials.run(stage, batch)
        calls.clear()
        with ExitStack() as hooks:
            for name, module in network.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
            trials.run(lambda rows, _: [network(rows.inputs)], batch)
        return calls.copy()

    for before, after in zip(noted(trials.batch), noted(changed), strict=False):
        alike = before[0] == after[0] and list(map(len, before)) == list(map(len, after))
        if alike and before[1] and not differ(before[1], after[1]) and differ(before[2], after[2]):
            return before[0]
    return "the network"


@torch.no_grad()
def _open_gates(network: nn.Module) -> None:
    """A weight that starts at 0 would hide the branch behind it."""
    generator = stream(0, "gates")
    for weight in network.parameters():
        if weight.requires_grad and (weight.is_floating_point() or weight.is_complex()):
            opened = 0.1 * torch.rand(weight.shape, generator=generator).to(weight)
            sign = torch.where(weight == 0, 1, weight.sgn())
            weight.data.copy_(torch.where(weight.abs() < _NEARLY_ZERO, sign * opened, weight))


def _shrunk(values: Tensor) -> Tensor:
    """So that even equal records differ, and stay within most inputs' ranges."""
    if not (values.is_floating_point() or values.is_complex()):
        return values
    shares = 0.1 + 0.8 * torch.rand(values.shape, generator=stream(0, "shrinking"))
    return values * shares.to(values)


def _rows_from(kept: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return torch.where(kept.view(-1, *[1] * (first.ndim - 1)), first, second)


def _check_rows(name: str, results: Sequence[Tensor]) -> None:
    for result in results:
        if result.shape[:1] != (TRIAL_RECORDS,):
            raise InputError(
                f"under differential privacy {name} must give a row for each record, but "
                f"{TRIAL_RECORDS} records gave {list(result.shape)}"
            )


def _check_repeatable(name: str, stage: Stage, trials: Trials) -> None:
    if not trials.is_repeatable(stage):
        raise InputError(
            f"{name} remembers earlier batches, or has a generator of its own, and either voids "
            "differential privacy; draw from a global generator, as torch.randn_like does"
        )


def _mixes(name: str, remedy: str = "") -> InputError:
    return InputError(
        f"{name} mixes the records of a batch, which voids differential privacy{remedy}"
    )


def _layer(name: str, module: nn.Module) -> str:
    return f"the {f'layer {name!r}' if name else 'network'} ({type(module).__name__})"


@contextmanager
def failures_of(name: str) -> Iterator[None]:
    try:
        yield
    except AdvmimoError:
        raise
    except Exception as error:
        raise InputError(f"{name} fails under differential privacy: {error}") from error
