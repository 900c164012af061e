# type: ignore
"""The members of the old protocol, only until their last caller has moved."""

from typing import get_type_hints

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
        if hasattr(self.settings, name):
            return getattr(self.settings, name)
        return getattr(self.training_setup, _TRAINING.get(name, name))

    def trial(self, model, surrogate, samples, seed, device, progress):
        sampling = Sampling(samples, seed, device, surrogate, progress)
        return OldTrial(self.test_set(model, sampling), model)


class OldTrial:
    def __init__(self, test_set, model):
        self._set, self.metrics, self._model = test_set, test_set.measure, model
        self.objectives = [a[1] for a in test_set.aims(model)]

    def aims(self, model):
        return [AimedModel(*each) for each in self._set.search_aims(model)]

    def __getattr__(self, name):
        return getattr(self._set, name)

    def target(self, model):
        return self._set.aims(model)[0].model
