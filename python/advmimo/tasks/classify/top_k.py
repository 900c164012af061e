"""The objectives whose threshold is the edge of the top k."""

import torch
from torch import Tensor

from advmimo.objectives import LabelObjective


class TopKMargin(LabelObjective):
    """The k-th best other logit less the label's: above 0, the label has left the top k.

    Its gradient is that of the mean of the `steering` places among the best others, from 0.
    """

    def __init__(self, labels: Tensor, k: int, steering: slice) -> None:
        super().__init__(labels, 0.0)
        self.k, self.steering = k, steering

    def __call__(self, outputs: Tensor) -> Tensor:
        own, others = self._split(outputs)
        leads = others[:, 0].topk(self.k, 1).values - own
        steered = leads[:, self.steering].mean(1)
        with torch.no_grad():
            value, level = leads[:, -1].clone(), steered.clone()
        return value + (steered - level).nan_to_num(0)


def top_k_margins(labels: Tensor, k: int) -> list[TopKMargin]:
    """To try in turn. The k-th logit's own gradient stalls where it changes places with another,
    so first comes the path of an attack on the first choice, and then that of all k."""
    return [TopKMargin(labels, k, places) for places in (slice(1), slice(k), slice(k - 1, k))]
