"""DP-SGD: Poisson sampling, one clip for each record, and Gaussian noise."""

import secrets
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from advmimo.backends.gaussian import standard_normal
from advmimo.defenses.accounting import calibrate
from advmimo.defenses.clipping import GhostClipper
from advmimo.defenses.kernel_clipping import clipping_kernel
from advmimo.defenses.mixing import failures_of
from advmimo.defenses.per_record.alone import on_zeros
from advmimo.defenses.private_plan import check_plan, private_views
from advmimo.errors import InputError, check_positive
from advmimo.results.rows import Row
from advmimo.runtime.seeding import global_generators_at
from advmimo.training.plan import Plan, Records, Step, has_squared_error, record_losses, trainable

MAX_EPSILON = 100.0


@dataclass(frozen=True)
class DifferentialPrivacy:
    """Trains so that the weights reveal little of any one record, by DP-SGD.

    The guarantee is (ε, δ)-differential privacy over all trained weights. For any two sets of
    records D and D′ that differ by adding or removing one, and any set S of outcomes:

        P[weights from D in S] ≤ exp(ε) · P[weights from D′ in S] + δ

    Each step clips every record's gradient to the recipe's `clip_norm`, and adds as much Gaussian
    noise to their sum as ε and δ need. This protects the training data, and is no defence against a
    changed input. Use it as `train(DifferentialPrivacy(epsilon=8).apply(plan))`.
    """

    epsilon: float
    """The privacy budget ε, above 0 and at most 100. Less is more private, and costs more accuracy.
    It has nothing to do with an attack's `eps`."""
    delta: float | None = None
    """The slack δ in the guarantee; by default the smaller of 1e-5 and 1 / (10 N), for N
    records."""
    private: ClassVar[bool] = True
    """Tells a training run to apply this defence first, and to use the task's private recipe."""

    def __post_init__(self) -> None:
        check_positive("the privacy ε", self.epsilon)
        if self.epsilon > MAX_EPSILON:
            raise InputError(f"a privacy ε above {MAX_EPSILON:g} protects nothing")
        if self.delta is not None and not 1e-12 <= self.delta < 1:
            raise InputError(f"the privacy δ must be from 1e-12 to below 1, not {self.delta}")

    def apply(self, plan: Plan) -> Plan:
        """Makes a training plan private.

        `train` checks the finished plan, and refuses one for which the guarantee would be false.

        Args:
            plan: The plan so far, which must not be private already.

        Returns:
            A new plan, whose batches and gradients come from the private mechanism.
        """
        if plan.privacy is not None:
            raise InputError("differential privacy can be applied only once")
        return replace(plan, privacy=GaussianMechanism(self.epsilon, self.delta))


class GaussianMechanism:
    """Its randomness is AES in counter mode, keyed by the operating system and never stored."""

    def __init__(self, epsilon: float, delta: float | None) -> None:
        self._target_epsilon, self._target_delta = epsilon, delta
        self._clipper: GhostClipper | None = None

    def start(self, plan: Plan) -> Row:
        from randomgen import AESCounter

        if plan.voids_privacy:
            raise InputError(f"differential privacy would be void: {plan.voids_privacy}")
        records, recipe = len(plan.records.inputs), plan.recipe
        delta = self._target_delta or min(1e-5, 1 / (10 * records))
        if delta * records >= 1:
            raise InputError(f"a δ of {delta:g} allows one of {records:,} records to be published")
        check_plan(plan)
        self.sample_rate, self.clip_norm = min(recipe.batch_size / records, 1.0), recipe.clip_norm
        self.noise_multiplier, epsilon = calibrate(
            self._target_epsilon, delta, self.sample_rate, recipe.steps
        )
        self._sampling, self._noise = (
            np.random.Generator(AESCounter(key=secrets.randbits(128))) for _ in range(2)
        )
        self._clipper = None
        self._account: Row = {
            "epsilon": epsilon,
            "delta": delta,
            "accountant": "prv",
            "noise_multiplier": self.noise_multiplier,
            "sample_rate": self.sample_rate,
            "steps": recipe.steps,
            "clip_norm": self.clip_norm,
        }
        return self._account

    def adopts(self, account: Row) -> bool:
        """Any noise that spends 99% to 100% of the target is a calibration of the same run."""
        found = {name: account[name] for name in ("epsilon", "noise_multiplier")}
        least = 0.99 * self._account["epsilon"]
        if (
            account != self._account | found
            or not least <= found["epsilon"] <= self._target_epsilon
        ):
            return False
        self.noise_multiplier = found["noise_multiplier"]
        return True

    def sample(self, count: int) -> Tensor:
        """Each of `count` records with the accounted rate, independently; possibly none."""
        return torch.from_numpy(np.flatnonzero(self._sampling.random(count) < self.sample_rate))

    def noised(self, clipped_sum: Tensor) -> Tensor:
        if clipped_sum.is_complex():
            return torch.complex(self.noised(clipped_sum.real), self.noised(clipped_sum.imag))
        # Coarser noise would leave the sum's last digits bare.
        dtype = torch.float64 if clipped_sum.dtype == torch.float64 else torch.float32
        noise = standard_normal(self._noise, clipped_sum.numel(), dtype)
        shaped = noise.view(clipped_sum.shape).to(clipped_sum)
        return torch.add(clipped_sum, shaped, alpha=self.noise_multiplier * self.clip_norm)

    def views(self, plan: Plan, batch: Records, step: Step) -> Records:
        # From a known seed, one record more would shift the others' draws.
        secret = global_generators_at(secrets.randbits(63), batch.inputs.device)
        with failures_of("making a record's views"), secret:
            return private_views(plan, batch, step)

    def gradient(self, plan: Plan, views: Records) -> None:
        self._clipper = self._clipper or GhostClipper(plan.network)
        # The batch's real size would be a leak.
        expected_batch = self.sample_rate * len(plan.records.inputs)
        # Afresh, in case an attack has seeded it.
        with global_generators_at(secrets.randbits(63), views.inputs.device):
            sums = self._clipper.clipped_sum(plan, views, self.clip_norm)
            # Neither a network that the kernel takes nor squared error has any state to move.
            if not (has_squared_error(plan) and clipping_kernel(plan, views.inputs.flatten(0, 1))):
                on_zeros(lambda *zeros: record_losses(plan, Records(*zeros)), *views)
        for weight, clipped_sum in zip(trainable(plan.network), sums, strict=True):
            weight.grad = self.noised(clipped_sum).div_(expected_batch).to(weight.dtype)
