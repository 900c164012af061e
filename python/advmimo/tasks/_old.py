# type: ignore
"""The members of the old protocol, only until their last caller has moved."""

from typing import get_type_hints

import torch

from advmimo.results.metrics import flattened
from advmimo.tasks.protocol import AimedModel, Sampling

_TRAINING = {"training_recipe": "recipe", "training_objective": "objective"}
_TRAINING |= {"training_attack_steps": "attack_steps"}
_SOURCE = {"shipped_model": "shipped", "shipped_models": "shipped_names", "assemble": "assemble"}


class OldForm:
    def __init_subclass__(cls):
        cls.__annotations__ |= get_type_hints(cls.settings_type)

    def __getattr__(self, name):
        if name[0] == "_" or name == "settings":
            raise AttributeError(name)
        if name in _SOURCE:
            return getattr(self.model_source, _SOURCE[name])
        if name in ("to_input_units", "physical_eps"):
            return lambda *given: getattr(self.threat_model.unit, name)(
                *(*given, "linf")[: 2 + (name[0] == "t")]
            )
        if hasattr(self.settings, name):
            return getattr(self.settings, name)
        return getattr(self.training_setup, _TRAINING.get(name, name))

    def trial(self, model, surrogate, samples, seed, device, progress):
        sampling = Sampling(samples, seed, device, surrogate, progress)
        return OldTrial(self.test_set(model, sampling), model)


class OldTrial:
    def __init__(self, test_set, model):
        self._set, self.bounds, free = test_set, test_set.threat.bounds, test_set.threat.free
        self.movable = free and torch.tensor(free).double()
        self.objectives = [a[1] for a in test_set.aims(model)]

    def aims(self, model):
        return [AimedModel(self.target(m), o) for m, o in self._set.search_aims(model)]

    def __getattr__(self, name):
        return getattr(self._set, name)

    def target(self, model):
        return self._set.threat.targets(model)

    def metrics(self, candidates):
        found, x_adv = self._set.measure(candidates)
        return flattened(found), x_adv

    def certified(self, evidence):
        return flattened(self._set.certified(evidence))

    def utility(self, model):
        return flattened(self._set.utility(model))
