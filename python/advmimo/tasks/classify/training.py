"""How a classifier trains, whether it gives logits, probabilities or a single score."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.errors import InputError
from advmimo.objectives import CrossEntropy, Margin, Objective, SquaredError
from advmimo.results.rows import Row
from advmimo.tasks.classify.labels import LabelledData
from advmimo.tasks.classify.outputs import class_count
from advmimo.tasks.protocol import Training
from advmimo.tasks.supervised import networks
from advmimo.tasks.supervised.training import Trainer
from advmimo.training import Records

_LEAST_PRIVATE_CLASS = 10
_LEAST_PROBABILITY = 1e-30
# Far beyond any score, so that the error against it grows only towards the wrong class.
_FAR = 1e3


class ClassifyTrainer(Trainer):
    data: LabelledData

    def new_network(self, generator: torch.Generator) -> nn.Module:
        settings, row = self.data.settings, self.sample_shape
        # A long signal can be scaled by its own power, which tells nothing of other records.
        by_itself = self.private and settings.input_scale is None and settings.iq != "complex"
        by_itself = by_itself and networks.is_convolutional(row, settings.network)
        scaling = None if by_itself else self.input_scaling()
        return networks.classifier(
            row, self._classes, settings.network, scaling, self.private, generator
        )

    def objective(self, targets: Tensor) -> Objective:
        return Margin(targets)

    def suited_to(self, network: nn.Module, training: Training) -> Training:
        outputs = self.trial_outputs(network)
        if (count := class_count(outputs)) != self._classes:
            mend = f"if they leave some out, give --classes {count}"
            raise InputError(
                f"the model has {count} classes, but the labels have {self._classes}; "
                + (mend if count > self._classes else "it needs an output for each")
            )
        is_single = outputs[0].numel() == 1
        is_probability = _ends_in_sigmoid(outputs) or (not is_single and _sums_to_one(outputs))
        logits = partial(_logits, is_probability=is_probability)

        def loss(outputs: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(logits(outputs), labels, reduction="none")

        return replace(
            training,
            loss=loss,
            attacked_loss=loss,
            objective=_towards_the_other if is_single else CrossEntropy,
            decide=lambda outputs: logits(outputs).argmax(1),
        )

    def facts(self, records: Records) -> Row:
        data, names = self.data, list(self.data.class_names)
        if not self.private or data.settings.class_list or data.is_one_hot:
            return {"classes": names}
        rarest = records.targets.bincount(minlength=len(names)).min()
        if data.settings.classes is None and rarest < _LEAST_PRIVATE_CLASS:
            raise InputError(
                "a class has so few records that the number of classes would give them away; "
                "name the classes from public knowledge, as --classes A,B,... or --classes N"
            )
        # Names are the records' own, unless they only count the outputs.
        counts = (list(map(str, range(first, first + len(names)))) for first in (0, 1))
        return {"classes": names} if names in counts else {}

    @property
    def _classes(self) -> int:
        if len(names := self.data.class_names) < 2:
            raise InputError(
                f"every label of {self.data.labels.name} is {names[0]}; nothing can be learnt"
            )
        return len(names)


def _logits(outputs: Tensor, is_probability: bool) -> Tensor:
    """`[n, classes]`."""
    scores = outputs.reshape(len(outputs), math.prod(outputs.shape[1:]))
    if scores.shape[1] == 1:
        scores = torch.cat([1 - scores if is_probability else torch.zeros_like(scores), scores], 1)
    return (scores + _LEAST_PROBABILITY).log() if is_probability else scores


def _towards_the_other(labels: Tensor) -> Objective:
    return SquaredError(_FAR * (2.0 * labels[:, None] - 1))


def _sums_to_one(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.flatten(1).sum(1) - 1).abs() < 1e-4).all())


def _ends_in_sigmoid(outputs: Tensor) -> bool:
    """By its history, since an untrained network's logits can lie between 0 and 1 too."""
    node = outputs.grad_fn
    while node is not None and any(move in node.name() for move in ("View", "queeze", "Select")):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")
