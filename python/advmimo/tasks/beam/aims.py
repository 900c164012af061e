"""What attacks on a beam model maximise, whatever the scale of its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from advmimo.attacks.output_scale import scaled_module
from advmimo.attacks.testbed import Aim
from advmimo.models.joint import Joint, members
from advmimo.models.origin import origin_of, was_trained_here
from advmimo.objectives import ChoiceCost, SquaredError
from advmimo.tasks.beam.outputs import OutputFit

# On scores whose spread is 1. A soft choice can reach a far beam, and a sharp one a near rival.
_SCORE_FACTORS = (0.3, 1.0, 3.0)
# A position has few ways to go, and a soft choice can pass over the nearest border between beams.
_POSITION_FACTOR = 20.0


@dataclass(frozen=True, kw_only=True)
class Aims:
    targets: Tensor
    gains: Tensor
    """Both are `[user, bs, beam]`, of the users who are attacked."""
    reference: tuple[Tensor, Tensor]
    """The inputs and targets on which outputs are judged."""
    per_network: bool
    on_positions: bool
    _fitted: dict[nn.Module, list[OutputFit]] = field(default_factory=dict)

    def harms(self, model: nn.Module) -> list[Aim]:
        """The paper's MSE, and the share of the genie's received power that is lost."""
        return [self._aim(model, SquaredError, self.targets), self._lost_power(model)]

    def to_search(self, model: nn.Module) -> list[Aim]:
        """The `harms`, on outputs brought to a scale that suits them.

        Outputs that are no estimates of the targets, such as logits, have no one such scale.
        """
        fits = self._fits(model)
        sharp = [self._on_scores(fits, _POSITION_FACTOR)] if self.on_positions else []
        lines = [fit.to_targets for fit in fits if fit.to_targets is not None]
        on_target = len(lines) == len(fits) and all(fit.is_on_target for fit in fits)
        if on_target and was_trained_here(origin_of(model)):
            return [*self.harms(model), *sharp]
        aims = self.harms(model)[:1] if self.has_mse(model) and not on_target else []
        if len(lines) < len(fits):
            return [*aims, *(self._on_scores(fits, each) for each in _SCORE_FACTORS), *sharp]
        slopes, offsets = zip(*lines, strict=True)
        gains = Joint(map(self._scaled, members(model), slopes))
        targets = self.targets - self.targets.new_tensor(offsets)[:, None]
        return [*aims, self._aim(gains, SquaredError, targets), self._lost_power(gains), *sharp]

    def has_mse(self, model: nn.Module) -> bool:
        return was_trained_here(origin_of(model)) or all(fit.has_mse for fit in self._fits(model))

    def _aim(self, model: nn.Module, kind: type[SquaredError | ChoiceCost], data: Tensor) -> Aim:
        return Aim(model, [kind(own) for own in data.unbind(1)] if self.per_network else kind(data))

    def _lost_power(self, model: nn.Module) -> Aim:
        best_total = self.gains.amax(-1, keepdim=True).sum(1, keepdim=True)
        return self._aim(model, ChoiceCost, -self.gains / best_total)

    def _on_scores(self, fits: Sequence[OutputFit], factor: float) -> Aim:
        return self._lost_power(Joint(self._scaled(f.scores, factor / f.spread) for f in fits))

    def _scaled(self, network: nn.Module, factor: float) -> nn.Module:
        return scaled_module(network, factor, device=self.targets.device)

    def _fits(self, model: nn.Module) -> list[OutputFit]:
        if model not in self._fitted:
            x, targets = self.reference
            pairs = zip(members(model), targets.unbind(1), strict=True)
            self._fitted[model] = [OutputFit(network, x, own) for network, own in pairs]
        return self._fitted[model]
