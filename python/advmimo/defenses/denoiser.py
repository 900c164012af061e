"""A denoising autoencoder in front of a frozen network."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch
from torch import nn

from advmimo.attacks.protocol import Attack
from advmimo.defenses.adversary import Adversary, Prepared
from advmimo.graph.ops.base import OpModule
from advmimo.graph.ops.layout import Reshape
from advmimo.graph.weights import linear
from advmimo.models.joint import Separate, wrapped
from advmimo.models.state import copied
from advmimo.objectives import SquaredError
from advmimo.runtime.seeding import stream
from advmimo.training.plan import Plan, Records, Selection, squared_error


@dataclass(frozen=True)
class Denoiser:
    """Trains a network that cleans the input, in front of a trained one that stays as it is.

    The denoiser learns to give back the clean input, both from that input and from an attack on the
    bare `network`. An attacker who knows of it simply differentiates through it, and so does
    `advmimo attack`.
    """

    network: nn.Module = field(repr=False)
    """The trained network to protect. A frozen copy takes the place of the plan's network."""
    attack: Attack
    """The attack, with its budget, whose changes the denoiser learns to undo."""
    hidden_widths: tuple[int, ...] = (128, 128)
    """The hidden layers of the default denoiser, a dense network with ELU activations."""
    autoencoder: nn.Module | None = field(default=None, repr=False)
    """An untrained module from `[n, ...]` to the same shape, in place of the dense one."""

    def apply(self, plan: Plan) -> Plan:
        """Turns a plan for the network into one for its denoiser.

        Args:
            plan: Gives the records, the recipe and the attack's objective.

        Returns:
            A new plan, from which `train` gives the denoiser followed by `network`.
        """
        frozen = copied(self.network).requires_grad_(False).eval()
        like, power = plan.records.inputs, 1.0
        if self.autoencoder is None:
            network = self._dense(like.shape[1:]).to(like.dtype)
        else:
            # Raw signals can be so weak that Adam would take their errors for 0.
            network, power = copied(self.autoencoder), float(like.var(0, correction=0).mean()) or 1
        if type(frozen) is Separate:
            network = Separate(copied(network) for _ in frozen)

        def in_front(denoiser: nn.Module) -> nn.Module:
            if type(denoiser) is Separate and type(frozen) is Separate:
                return plan.wrap(Separate(map(wrapped, frozen, denoiser)))
            return plan.wrap(wrapped(frozen, before=denoiser))

        bare, all_records = replace(plan, network=frozen), plan.all_records
        prepared = Prepared([self.attack])
        Adversary.against(bare, [self.attack])  # Refuses what does not fit, before any step.
        places = plan.places(torch.arange(len(plan.records.inputs)))

        def augment(batch: Records, generator: torch.Generator) -> Records:
            device, rows = batch.inputs.device, batch.targets.cpu()
            raw, half = all_records.select(rows).to(device), slice(len(rows) // 2)
            clean, targets = plan.augment(raw, generator)
            own = prepared(bare, rows[half], clean)
            attacked = Records(clean[half], targets[half])
            if own.attacker.augment is not None:
                own, attacked = own.augmented(raw.select(half), generator)
                clean = torch.cat([attacked.inputs, clean[half.stop :]])
            inputs = clean.clone()
            inputs[half] = own.inputs(frozen.to(device), attacked, plan.objective, generator)[:, 0]
            return Records(inputs, clean)

        return replace(
            plan,
            network=network,
            # A record's target is its place, by which `augment` finds what the attacker has of it.
            records=Records(plan.records.inputs, places),
            taken_from=Selection(all_records, places),
            # Further attacks meet the denoiser, and not the task's network.
            attacker=lambda: replace(plan.attacker(), data=(), augment=None, meet=None),
            loss=lambda outputs, clean: squared_error(outputs, clean) / power,
            attacked_loss=None,
            objective=SquaredError,
            decide=None,
            augment=augment,
            wrap=in_front,
            voids_privacy="a private denoiser leaves the data of the network behind it unprotected",
        )

    def _dense(self, row: torch.Size) -> nn.Module:
        generator, width, layers = stream(0, "denoiser"), row.numel(), []
        for before, after in pairwise((width, *self.hidden_widths, width)):
            weight = torch.randn(after, before, generator=generator, dtype=torch.float32)
            layers += [linear(weight / math.sqrt(before)).module(), nn.ELU()]
        dense = nn.Sequential(*layers[:-1]).eval()
        flat, back = (OpModule(Reshape(shape)) for shape in ((width,), tuple(row)))
        return dense if len(row) == 1 else nn.Sequential(flat, dense, back).eval()
