"""Whether a classifier is right, as an objective."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor


@dataclass(frozen=True)
class IsRight:
    """1 where the first of the highest scores is the label's, and none is NaN; else 0."""

    labels: Tensor
    threshold: None = None
    on_logits: ClassVar[bool] = True

    def __call__(self, outputs: Tensor) -> Tensor:
        scores = outputs.flatten(1)
        is_right = scores.argmax(1) == self.labels.to(scores.device)
        return (is_right & ~scores.isnan().any(1)).float()

    def select(self, rows: Tensor | slice) -> Self:
        return replace(self, labels=self.labels[rows if isinstance(rows, slice) else rows.cpu()])
