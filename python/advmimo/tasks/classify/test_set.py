"""Scoring a classifier's choices."""

from functools import cached_property

import torch
from torch import Tensor, nn

from advmimo.attacks.testbed import Aim, Findings
from advmimo.backends.logits import OnLogits
from advmimo.errors import InputError
from advmimo.objectives import Margin
from advmimo.results.metrics import Measurements, Metric, plain
from advmimo.tasks.classify import measures
from advmimo.tasks.classify.correct import IsRight
from advmimo.tasks.classify.labels import LabelledData
from advmimo.tasks.classify.outputs import class_count, with_class_scores
from advmimo.tasks.classify.settings import BY_CLASS
from advmimo.tasks.classify.top_k import top_k_margins
from advmimo.tasks.expectation import Expectation
from advmimo.tasks.supervised.groups import Groups
from advmimo.tasks.supervised.outputs import outputs_of
from advmimo.tasks.supervised.test_set import ArrayTestSet, RowValues


class ClassifyTestSet(ArrayTestSet):
    data: LabelledData

    def aims(self, model: nn.Module) -> list[Aim]:
        k = self.data.settings.top_k
        further = top_k_margins(self.targets, k) if k < len(self.data.class_names) else []
        return [Aim(self._scoring(model), Margin(self.targets), further=further)]

    def scores(self, model: nn.Module, x: Tensor) -> dict[Metric, RowValues]:
        # Behind a softmax, the classes that are far behind all have a probability of 0.
        logits = outputs_of(OnLogits(self._scoring(model)), x, self.fixed).flatten(1)
        own, classes = logits.gather(1, self.targets[:, None]), torch.arange(logits.shape[1])
        # Of equal scores the first is chosen, and a NaN is never right.
        ahead = ~(logits <= own) | ((logits == own) & (classes < self.targets[:, None]))
        rank, k = ahead.sum(1), self.data.settings.top_k
        found = {measures.ACCURACY: RowValues(rank == 0)}
        return found | ({measures.top(k): RowValues(rank < k)} if k < len(classes) else {})

    def measure(self, findings: Findings) -> tuple[Measurements, Tensor]:
        found, x_adv = super().measure(findings)
        if not findings.ran_to_the_end:
            # A row that stops once it is wrong has its label second, however far it could fall.
            found.pop(measures.top(self.data.settings.top_k), None)
        if self.withholds:
            return found, x_adv
        share = int(self.targets.bincount().max()) / len(self.targets)
        return found | plain({measures.COMMONEST: share}), x_adv

    def certified(self, evidence: Tensor) -> Measurements:
        is_right = self.scores(self.model, self.x)[measures.ACCURACY].values
        return {measures.PROVEN: self.summary(RowValues(evidence[0].cpu() & is_right))}

    def expectation(self, model: nn.Module) -> Expectation:
        parts = [(self._scoring(model), IsRight(self.targets))]
        return Expectation(measures.ACCURACY, parts, 0.0, True, self.x)

    def groups(self, by: str) -> Groups:
        if by != BY_CLASS:
            return super().groups(by)
        present, of_row = self.targets.unique(return_inverse=True)
        return Groups([self.data.class_names[at] for at in present], of_row)

    def _scoring(self, model: nn.Module) -> nn.Module:
        if model not in self._scorings:
            count = class_count(outputs_of(model, self.x[:2], self.fixed))
            wanted = len(self.data.class_names)
            if count != wanted:
                raise InputError(f"one of the models has {count} classes, and the data {wanted}")
            x = self.data.inputs(self.data.probe).to(self.x.device)
            fixed = self.data.fixed_inputs(self.data.probe)
            self._scorings[model] = with_class_scores(model, x, fixed)
        return self._scorings[model]

    @cached_property
    def _scorings(self) -> dict[nn.Module, nn.Module]:
        return {}
