"""The objective whose threshold is the edge of the top k."""

from torch import Tensor

from advmimo.objectives import LabelObjective


class TopKMargin(LabelObjective):
    """The k-th best other logit less the label's: above 0, the label has left the top k."""

    def __init__(self, labels: Tensor, k: int) -> None:
        super().__init__(labels, 0.0)
        self.k = k

    def __call__(self, outputs: Tensor) -> Tensor:
        own, others = self._split(outputs)
        return (others.topk(self.k, 2).values[..., -1] - own)[:, 0]
