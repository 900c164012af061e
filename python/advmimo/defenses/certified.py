"""Certified training: the loss of the worst outputs that a differentiable bound allows."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle

import torch
from torch import Tensor, nn

from advmimo.attacks.gradient_sign import FGSM
from advmimo.defenses.adversary import Prepared
from advmimo.defenses.certified_inputs import Reach
from advmimo.defenses.certified_losses import bounded_loss, is_on_logits
from advmimo.defenses.settings import BOUNDS, NOT_PRIVATE
from advmimo.errors import InputError, check_count, check_positive, choose
from advmimo.graph.core import Graph
from advmimo.graph.logits import without_softmax
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.reading import graphs_of
from advmimo.models.joint import Joint, Separate
from advmimo.runtime.seeding import global_generators_at, stream
from advmimo.threats.threat import Amount, Threat
from advmimo.threats.units import Norm
from advmimo.training.enclosure import Enclosure, OutputBounds
from advmimo.training.plan import Plan, Records, Step
from advmimo.training.propagation import enclose, zonotope_work

# Multiply-adds for a row of one network. Model 2 is just below it.
_MOST_ZONOTOPE_WORK = 2**26
_ZONOTOPE_ROWS, _INTERVAL_ROWS = 32, 64
_TRIAL_RECORDS = 8


@dataclass(frozen=True)
class CertifiedTraining:
    """Trains a network so that much more of its robustness can be proven.

    Each step bounds the outputs under every change within the budget, and adds the loss of the
    worst outputs that this bound allows. For a built-in objective that is

        loss(clean) + weight · asinh(loss(worst outputs within the bound))

    where asinh tames the huge losses of a bound that is still loose. The network so learns to keep
    the bound tight. Training itself proves nothing: `certify` makes the proof afterwards. Use it as
    `CertifiedTraining(eps=0.1).apply(plan)`.
    """

    eps: Amount | None = None
    """The budget to prove, in input units. With `norm` and `threat`, it is as an attack's."""
    norm: Norm | None = None
    """linf limits each feature, and l2 the whole change; by default the threat's own, or linf."""
    threat: Threat | None = None
    """What the attacker may do. Its map to the network's input must be affine, and not random."""
    bound: str = "auto"
    """zonotope follows how values move together, and is tighter. interval keeps only each value's
    range, and is quicker. auto takes the first, unless the network is too large for it."""
    weight: float = 1.0
    """The weight of the bound's loss, beside 1 for the plain one. With more, more can be proven,
    and the network does worse on clean inputs."""
    ramp: float = 0.5
    """The share of the steps over which the budget grows from 0 to `eps`."""
    rows: int | None = None
    """How many records of a batch are bounded; by default 32, or 64 with intervals."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "bound", choose("bound", self.bound, BOUNDS))
        object.__setattr__(self, "norm", self.attack.norm)
        check_positive("the bound's weight", self.weight)
        check_count("rows", 1 if self.rows is None else self.rows)
        if not 0 <= self.ramp <= 1:
            raise InputError(f"the ramp is a share of the steps, from 0 to 1, not {self.ramp}")

    @cached_property
    def attack(self) -> FGSM:
        """The budget and threat as an attack that is never run, for a task to hold to its own."""
        return FGSM(eps=self.eps, norm=self.norm, threat=self.threat)

    def apply(self, plan: Plan) -> Plan:
        """Adds the bound's loss to a training plan.

        Args:
            plan: The plan so far.

        Returns:
            A new plan, whose gradient includes that of the bound's loss.

        Raises:
            InputError: The plan is private, or its network or threat has no bound.
        """
        if plan.privacy is not None:
            raise InputError(NOT_PRIVATE)
        bounding = _Bounding(self, plan)
        return replace(
            plan, views=bounding.views, gradient=bounding.gradient, voids_privacy=NOT_PRIVATE
        )

    def share_at(self, step: int, steps: int) -> float:
        """How far the budget has grown. It starts gently, or a loose bound would wreck the network.

        Args:
            step: The step's number, from 0.
            steps: The number of steps of which `ramp` is a share.

        Returns:
            The share of `eps` that this step bounds, from 0 to 1.
        """
        done = min((step + 1) / max(self.ramp * steps, 1), 1)
        return done * done * (3 - 2 * done)


class _Bounding:
    """A plan's `views`, which notes the batch, and its `gradient`, which then bounds it."""

    def __init__(self, defense: CertifiedTraining, plan: Plan) -> None:
        self._defense, self._earlier = defense, plan
        self._prepared = Prepared([defense.attack])
        self._noted: tuple[Records, Step] | None = None
        device = next(plan.network.parameters(), plan.records.inputs).device
        rows = torch.arange(min(len(plan.records.inputs), _TRIAL_RECORDS), device=device)
        step = Step(0, rows, stream(0, "trial", device=device))
        # What has no bound is refused here, before any step.
        with torch.no_grad(), global_generators_at(0, device):
            batch = plan.augment(plan.records.select(rows.cpu()).to(device), step.generator)
            reach, batch = self._reach(plan, batch, step)
            reach.check(stream(0, "trial"))
            count = reach.generators()
            work = max(zonotope_work(graph, count) for graph in _graphs(plan, batch))
            is_small = work <= _MOST_ZONOTOPE_WORK
            self._zonotope = defense.bound == "zonotope" or (defense.bound == "auto" and is_small)
            self._losses(plan, reach, batch, 1)
        self._rows = defense.rows or (_ZONOTOPE_ROWS if self._zonotope else _INTERVAL_ROWS)

    def views(self, plan: Plan, batch: Records, step: Step) -> Records:
        self._noted = batch, step
        return self._earlier.views(plan, batch, step)

    def gradient(self, plan: Plan, views: Records) -> None:
        self._earlier.gradient(plan, views)
        assert self._noted is not None
        (batch, step), first = self._noted, slice(self._rows)
        reach, batch = self._reach(plan, batch.select(first), step._replace(rows=step.rows[first]))
        share = self._defense.share_at(step.number, plan.recipe.cycle_steps)
        loss = self._losses(plan, reach, batch, share).mean()
        torch.autograd.backward(self._defense.weight * loss)

    def _reach(self, plan: Plan, batch: Records, step: Step) -> tuple[Reach, Records]:
        places = plan.places(step.rows)
        adversary = self._prepared(plan, places, batch.inputs)
        if adversary.attacker.augment is not None:
            raw = plan.all_records.select(places).to(batch.inputs.device)
            adversary, batch = adversary.augmented(raw, step.generator)
        return Reach(adversary, plan.network, batch), batch

    def _losses(self, plan: Plan, reach: Reach, batch: Records, share: float) -> Tensor:
        graphs, inputs = _graphs(plan, batch), reach.enclosures(share, self._zonotope)

        def outputs(graph: Graph, x: Enclosure) -> Enclosure:
            return enclose(graph, x, zonotope=self._zonotope, in_training=plan.network.training)

        try:
            found = list(map(outputs, graphs, cycle(inputs)))
        except Unsupported as error:
            raise _refusal(error) from None
        bounds = OutputBounds(found, is_stacked=type(plan.network) in (Joint, Separate))
        return bounded_loss(plan, bounds, batch.targets)


def _graphs(plan: Plan, batch: Records) -> list[Graph]:
    """Read at each step, since a model may compute its weights from others."""
    network, x = plan.network, batch.inputs
    parts: list[nn.Module] = [network]
    if type(network) is Separate:
        parts, x = list(network), x[:, 0]
    try:
        graphs = [each for part in parts for each in graphs_of(part, x.shape, x.device, x.dtype)]
    except Unsupported as error:
        raise _refusal(error) from None
    return list(map(without_softmax, graphs)) if is_on_logits(plan, batch.targets) else graphs


def _refusal(error: Unsupported) -> InputError:
    return InputError(
        f"the network cannot be trained for a proof: {error}; --defense smoothing takes any model"
    )
