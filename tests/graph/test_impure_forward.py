"""A forward that can differ from its trace is neither certified nor run on the loop kernel."""

import argparse
import functools
import itertools
import logging
import math
import os
import random
import signal
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo import InputError, Joint, attacks, certify
from advmimo.objectives import SumAbove
from tests.support import mlp, share_close

SUM = SumAbove(0.0)
CALLS = 0
LOG = logging.getLogger(__name__)


@dataclass
class Settings:
    gain: float = 2.0

    @property
    def amplitude(self):
        return math.sqrt(self.gain)

    @property
    def fading(self):
        return random.gauss(1, 0.1)


class Numbered(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc0, self.fc1, self.activation = nn.Linear(6, 6), nn.Linear(6, 6), "relu"

    def forward(self, x):
        for index in range(2):
            x = getattr(F, self.activation)(getattr(self, f"fc{index}")(x))
        return x


class Receiver(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.settings = function, Settings()
        self.fc1, self.fc2, self.drop = nn.Linear(6, 6), nn.Linear(6, 2), nn.Dropout(0.5)
        self.blocks = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])
        self.by_name = nn.ModuleDict({"first": nn.Linear(6, 6), "bend": nn.Tanh()})
        self.python_rng, self.numpy_rng = random.Random(0), np.random.default_rng(0)
        self.old_rng, self.torch_rng = np.random.RandomState(0), torch.Generator()
        self.channel = SimpleNamespace(sources=[np.random.default_rng(1)], snr_db=10)
        self.draw = functools.partial(random.uniform, 0.5, 1.5)
        self.gains, self.table = itertools.cycle([1.0, 2.0]), np.array([1.0, 2.0])
        self.history, self.calls = [], 0
        self.arguments = argparse.Namespace(gain=2.0, out=Path("runs"))
        self.options = {"gain": 0.5, "out": Path("runs"), "rng": self.numpy_rng}
        self.register_buffer("count", torch.ones(()))

    def forward(self, x):
        return self.fc2(self.function(self, x))


def counted(m, x):
    m.calls += 1
    return x * m.calls


def counted_globally(m, x):
    global CALLS
    CALLS += 1
    return x if CALLS < 10**6 else -x


def counted_in_a_closure():
    calls = 0

    def function(m, x):
        nonlocal calls
        calls += 1
        return x * calls

    return function


def counted_in_a_default(m, x, seen=[]):  # noqa: B006
    seen.append(1)
    return x * len(seen)


def decaying_array(m, x):
    table = m.table
    table *= 0.9
    return x * float(table[0])


def imported_late(m, x):
    from random import random as draw

    return x * draw()


def refusal_swallowed(m, x):
    try:
        gain = random.random()
    except Exception:
        gain = 1.0
    return x * gain


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        x = m.fc1(x)
    return x.float()


def stored_through_an_alias(m, x):
    options = m.options
    options["gain"] = options["gain"] / 2
    return x * options["gain"]


def stored_in_own_dict(m, x):
    own = m.__dict__
    own["calls"] = own["calls"] + 1
    return x * m.calls


def stored_inside_a_local(m, x):
    held = [m.table]
    held[0][0] = held[0][0] / 2
    return x * float(m.table[0])


def appended_to_either(m, x):
    own, kept = [], m.history
    (kept if x.dim() == 2 else own).append(1)
    return x * len(kept)


IMPURE = {
    "alias": stored_through_an_alias,
    "own dict": stored_in_own_dict,
    "inside a local": stored_inside_a_local,
    "either list": appended_to_either,
    "through the class": lambda m, x: list.append(m.history, 1) or x / len(m.history),
    "random": lambda m, x: x * random.uniform(0.5, 1.5),
    "rare branch": lambda m, x: -x if random.random() < 1e-9 else x,
    "own Random": lambda m, x: x * m.python_rng.random(),
    "system's entropy": lambda m, x: x * (os.urandom(1)[0] + 1),
    "numpy": lambda m, x: x * np.random.uniform(0.5, 1.5),
    "numpy Generator": lambda m, x: x * m.numpy_rng.rayleigh(),
    "numpy RandomState": lambda m, x: x * m.old_rng.rand(),
    "fresh Generator": lambda m, x: x * np.random.default_rng().random(),
    "nested Generator": lambda m, x: x * m.channel.sources[0].random(),
    "by getattr": lambda m, x: x * getattr(m, "numpy" + "_rng"[:]).random(),
    "partial": lambda m, x: x * m.draw(),
    "property": lambda m, x: x * m.settings.fading,
    "imported late": imported_late,
    "refusal swallowed": refusal_swallowed,
    "torch": lambda m, x: x * torch.rand((), generator=m.torch_rng).item(),
    "torch distribution": lambda m, x: x + torch.distributions.Normal(0.0, 1.0).sample(),
    "functional dropout": lambda m, x: F.dropout(x, 0.5),
    "new dropout": lambda m, x: nn.Dropout(0.5)(x),
    "dropout switched on": lambda m, x: m.drop.train()(x),
    "clock": lambda m, x: x * (1 + time.time() % 1),
    "counter": counted,
    "global counter": counted_globally,
    "closure": counted_in_a_closure(),
    "default": counted_in_a_default,
    "buffer": lambda m, x: x * m.count.add_(1).clone(),
    "iterator": lambda m, x: x * next(m.gains),
    "history": lambda m, x: m.history.append(x) or x / len(m.history),
    "array": decaying_array,
    "grad mode": lambda m, x: x if torch.is_grad_enabled() else 2 * x,
    "autocast": under_autocast,
}


@pytest.mark.parametrize("name", IMPURE)
def test_random_or_stateful_forward_is_refused_and_attacked_through_torch(name):
    model, x = Receiver(IMPURE[name]), torch.randn(4, 6)
    with pytest.raises(InputError, match="its Receiver is not supported here; it"):
        certify.upper_bound(model, x, SUM, eps=0.1)
    with pytest.raises(InputError):
        certify.possible_choices(nn.Sequential(model), x, eps=0.1)
    assert (model.calls, model.history, model.table[0], model.count) == (0, [], 1, 1)
    result = attacks.fgsm(model, x, SUM, eps=0.1)
    assert result.kernel != "loop"
    assert result.value.isfinite().all()


def test_refusal_names_the_source_and_draws_nothing():
    state, tracer = random.getstate(), sys.gettrace()
    with pytest.raises(InputError, match=r"uses random\.uniform.*line \d+ of <lambda>"):
        certify.upper_bound(Receiver(IMPURE["random"]), torch.randn(4, 6), SUM, eps=0.1)
    assert (random.getstate(), sys.gettrace()) == (state, tracer)


def test_random_forward_is_refused_at_a_debuggers_prompt():
    kernels, previous = [], sys.gettrace()

    def prompt(frame, event, argument):
        model, x = Receiver(IMPURE["random"]), torch.randn(4, 6)
        kernels.append(attacks.fgsm(model, x, SUM, eps=0.1).kernel)
        with pytest.raises(InputError, match=r"uses random\.uniform"):
            certify.upper_bound(model, x, SUM, eps=0.1)

    sys.settrace(prompt)
    try:
        (lambda: None)()
        assert sys.gettrace() is prompt
    finally:
        sys.settrace(previous)
    assert len(kernels) == 1
    assert "loop" not in kernels


def test_signal_that_arrives_during_the_trace_is_handled(monkeypatch):
    seen = []
    # torch's own code, which is not watched, stands for any instant of the trace.
    interrupt = functools.partial(signal.raise_signal, signal.SIGINT)
    monkeypatch.setattr(nn.Identity, "extra_repr", interrupt)
    model = Receiver(lambda m, x: repr(nn.Identity()) and x)
    previous = signal.signal(signal.SIGINT, lambda number, frame: seen.append(number))
    try:
        assert certify.upper_bound(model, torch.randn(4, 6), SUM, eps=0.0).isfinite().all()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert seen


def noise_in_training(m, x):
    if m.training:
        m.calls += 1
        x = x * np.random.uniform(0.5, 1.5)
    return x


def through_lists(m, x):
    results, total = [x], 0
    for index, block in enumerate(m.blocks):
        results.append(block(results[-1]).relu())
        total += index
    for _, layer in m.by_name.items():
        results += [layer(results[-1])]
    return results.pop() * sum(gain for gain in [total, 2])


def through_items(m, x):
    shape, named, results = list(x.shape), {}, [x, None]
    shape[-1] = -1
    for index in range(1):
        results[index + 1] = m.blocks[index](results[index])
        named[f"layer {index}"] = results[index + 1].reshape(shape)
    results.append(named["layer 0"] * len(m.channel.sources) * m.options["gain"])
    return results.pop()


def talkative(m, x):
    assert x.dim() == 2, f"bad shape {x.shape}"
    if x.shape[-1] != 6:
        raise ValueError("bad width")
    LOG.debug("shape %s", x.shape)
    with warnings.catch_warnings(action="ignore"):
        warnings.warn("old", stacklevel=1)
    print(end="")
    return x


@functools.cache
def amplitude(snr_db):
    return 10 ** (snr_db / 20)


PURE = {
    "noise in training": noise_in_training,
    "through lists": through_lists,
    "through items": through_items,
    "type check": lambda m, x: F.relu(x) if isinstance(x, torch.Tensor) and x.dim() == 2 else x,
    "talkative": talkative,
    "math": lambda m, x: x / math.sqrt(x.size(1)) * np.sqrt(np.pi) * float(np.prod(x.shape[1:])),
    "settings": lambda m, x: x * m.settings.amplitude / amplitude(m.channel.snr_db),
    "table": lambda m, x: x * m.table[1] / m.table.max().item(),
    "skipped in training": lambda m, x: x if m.training and random.random() < 0.1 else m.fc1(x),
    "command line": lambda m, x: x * m.arguments.gain * m.options["gain"],
    "new layer": lambda m, x: nn.LeakyReLU(0.1)(m.drop(m.fc1(x))),
    "reduce": lambda m, x: functools.reduce(lambda h, block: block(h), m.blocks[:1], x),
    "reshaped": lambda m, x: x.view(len(x), 2, 3).reshape(x.shape[0], -1),
    "no dropout": lambda m, x: F.dropout(x, 0.0),
}


@pytest.mark.parametrize("name", [*PURE, "layers by name"])
def test_ordinary_python_in_a_forward_is_still_certified(name, needs_kernels):
    model, x = Receiver(PURE[name]) if name in PURE else Numbered(), torch.randn(20, 6)
    found = attacks.pgd(model, x, SUM, eps=1e-3, steps=5)
    bound = certify.upper_bound(model, x, SUM, eps=1e-3, time_limit_s=0)
    assert found.kernel == "loop"
    assert share_close(found.value, SUM(model.eval()(found.x_adv))) == 1
    assert (found.value <= bound).all()
    assert share_close(bound.float(), found.value, 5e-3) == 1
    assert certify.upper_bound(model, x[:0], SUM, eps=1e-3).shape == (0,)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x / len(x),
        lambda m, x: x * 2 if x.shape[0] == 1 else x,
        lambda m, x: x - x.mean(0) if x.size(0) > 5000 else x,
        lambda m, x: x * (x.shape[0] % 2 + 1),
    ],
)
@pytest.mark.parametrize("rows", [1, 8])
def test_forward_that_depends_on_the_batch_size_is_not_certified(function, rows):
    with pytest.raises(InputError, match="depends on the batch's size"):
        certify.upper_bound(Receiver(function), torch.randn(rows, 6), SUM, eps=0.1)


def test_dropout_is_certified_as_off_unless_it_is_kept_on():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.Linear(6, 2)), torch.randn(4, 6)
    bound = functools.partial(certify.upper_bound, model, x, SUM, eps=0.1, time_limit_s=0)
    in_training = bound()
    model.eval()
    assert torch.equal(in_training, bound())
    model[1].train()
    with pytest.raises(InputError, match="its dropout 1 is on"):
        bound()
    model.train()[1].train = lambda mode=True: None
    with pytest.raises(InputError, match="a method that was replaced"):
        bound()
    assert attacks.fgsm(model, x, SUM, eps=0.1).kernel != "loop"


def test_standard_layer_with_a_patched_class_is_followed(monkeypatch):
    model, x = mlp(6, 4, 2), torch.randn(4, 6)
    monkeypatch.setattr(nn.ELU, "forward", lambda self, z: 100 * z.tanh())
    bound = certify.upper_bound(model, x, SUM, eps=0.0)
    assert share_close(bound.float(), SUM(model(x)), 1e-3) == 1


@pytest.mark.parametrize(
    "writer", [Receiver(lambda m, x: x.mul_(3)), nn.Sequential(nn.ReLU(True), nn.Linear(6, 2))]
)
def test_joint_whose_network_writes_over_its_input_is_bounded(needs_kernels, writer):
    model, x = Joint([writer, mlp(6, 4, 2)]), torch.randn(4, 6)
    bound = certify.upper_bound(model, x, SUM, eps=0.0)
    assert share_close(bound.float(), SUM(model(x.clone()))) == 1


def test_hook_is_refused():
    model = mlp(6, 4, 2)
    model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(InputError, match="its Linear has a hook"):
        certify.upper_bound(model, torch.randn(4, 6), SUM, eps=0.1)
