"""Checkpoints of modules with a `forward` of their own."""

import random
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

from advmimo import InputError, Joint, attacks
from advmimo.defenses import BackOff, Denoiser, Projection
from advmimo.defenses.outputs import unwrapped
from advmimo.io import load_model, loading_advice, save_checkpoint
from advmimo.io.checkpoints import FORMAT, check_storable
from advmimo.models.origin import classes_stood_in_for
from advmimo.training import Plan, Recipe, Records, train
from tests import own_models as own
from tests.support import mlp, seeded

X = torch.randn(9, 8, generator=seeded())


@pytest.fixture
def file(tmp_path):
    return tmp_path / "m.safetensors"


def trained(model, x=X):
    """After three steps, which the same seed makes the same."""
    records = Records(x, torch.ones_like(model.eval()(x)))
    recipe = Recipe(steps=3, batch_size=9, learning_rate=0.02, optimiser="sgd")
    return train(Plan(network=model, records=records, recipe=recipe))


@pytest.mark.parametrize("kind", [own.Convolutional, own.Repeated, own.Recurrent])
def test_a_graph_loads_with_no_class_and_trains_as_its_module_does(file, kind):
    model = trained(kind())
    save_checkpoint(file, model, input_shape=[8])
    loaded = load_model(file)
    assert not isinstance(loaded, kind)
    assert not classes_stood_in_for(loaded)
    before = model(X)
    torch.testing.assert_close(loaded(X), before)
    torch.testing.assert_close(trained(loaded)(X), trained(model)(X))
    assert not torch.allclose(model(X), before, atol=1e-3)
    assert torch.equal(load_model(file, kind)(X), before)


@pytest.mark.parametrize("kind", [own.Tied, own.Noisy])
def test_a_graph_that_trains_otherwise_knows_its_class(file, kind):
    save_checkpoint(file, model := kind().eval())
    torch.testing.assert_close(load_model(file)(X), model(X))
    assert classes_stood_in_for(load_model(file)) == [f"tests.own_models:{kind.__name__}"]
    assert torch.equal(trained(load_model(file, kind))(X), trained(model)(X))


def test_the_first_dense_layer_is_not_taken_for_an_input_that_has_more_axes(file):
    class Pooled(nn.Linear):
        def forward(self, x):
            return super().forward(x).softmax(1).flatten(1)[:, -2:]

    model, x = Pooled(8, 4), torch.randn(5, 6, 8)
    save_checkpoint(file, model)
    assert "no input_shape" in loading_advice(file)
    assert torch.equal(load_model(file, lambda: Pooled(8, 4))(x), model(x))


def test_a_module_that_minds_the_batchs_size_is_no_graph(file):
    class Moody(nn.Linear):
        def forward(self, x):
            return super().forward(x if len(x) < 50 else -x)

    save_checkpoint(file, Moody(8, 2))
    assert "the batch's size" in loading_advice(file)


def with_hook():
    model = mlp(8, 2)
    model.register_forward_hook(lambda module, inputs, outputs: outputs.clamp(max=0.1))
    return model


@pytest.mark.parametrize("make", [own.Spectral, own.normalised, with_hook])
def test_what_is_no_graph_is_stored_as_weights(file, make):
    model = trained(make())
    next(model.parameters()).requires_grad_(False)
    save_checkpoint(file, model, input_shape=[8])
    with pytest.raises(InputError, match=f"--model-class .*:{type(model).__name__}, where a"):
        load_model(file)
    loaded = load_model(file, make)
    assert torch.equal(loaded(X), model(X))
    assert torch.equal(trained(loaded)(X), trained(model)(X))


def test_defences_stay_round_the_weights(file):
    x, make = X.view(9, 2, 4), lambda: nn.Sequential(nn.Flatten(), own.Spectral())
    bare = make().eval()
    plan = Plan(network=bare, records=Records(x, bare(x).detach()), recipe=Recipe(steps=2))
    denoised = train(Denoiser(bare, attacks.FGSM(eps=0.1), (4,)).apply(plan))
    model = defended = Projection(2, 0.1).wrap(BackOff(0.5).wrap(denoised))
    for _ in range(2):
        save_checkpoint(file, model)
        model = load_model(file, make)
        assert torch.equal(model(x), defended(x))
    assert torch.equal(unwrapped(model, 2)(x), denoised(x))


def test_each_network_finds_its_own_class_and_shares_what_it_did(file):
    model = Joint([own.Edited(), mlp(8, 2), own.Spectral(), own.Spectral()]).eval()
    model[3].head = model[1][0] = model[0].head
    save_checkpoint(file, model, input_shape=[8])
    assert loading_advice(file).count("--model-class") == 2
    loaded = load_model(file, [own.Spectral, "tests.own_models:Edited"])
    assert list(map(type, loaded)) == list(map(type, model))
    assert torch.equal(trained(loaded)(X), trained(model)(X))


def test_another_class_is_refused_though_the_weights_fit(file):
    save_checkpoint(file, own.Spectral(), input_shape=[8])
    with pytest.raises(InputError, match="a new Edited gives other outputs"):
        load_model(file, own.Edited)
    with pytest.raises(InputError, match="fit no --model-class"):
        load_model(file, own.Recurrent)


def test_the_class_that_a_file_names_is_never_imported(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bystander.py").write_text("")
    save_checkpoint(file, own.Spectral())
    with FORMAT.read(file) as (header, tensors):
        header["networks"][0]["module"]["class"] = "bystander:Net"
    FORMAT.write(file, header, tensors)
    with pytest.raises(InputError, match="--model-class bystander:Net"):
        load_model(file)
    save_checkpoint(file, load_model(file, own.Spectral))
    assert "bystander" not in {*sys.modules}
    assert "bystander" not in loading_advice(file)


def test_what_could_not_be_loaded_again_is_known_beforehand():
    class Shuffled(own.Spectral):
        def __init__(self):
            super().__init__()
            self.order = random.sample(range(8), 8)

        def forward(self, x):
            return super().forward(x[:, self.order])

    class Noted(own.Spectral):
        def get_extra_state(self):
            return {"epoch": 3}

    random.seed(0)
    with pytest.raises(InputError, match="keep what is random in tensors"):
        check_storable(Shuffled(), [8], [Shuffled])
    with pytest.raises(InputError, match="cannot hold '_extra_state'"):
        check_storable(Noted(), [8])


def test_equal_weights_are_stored_once_and_loaded_apart(file):
    first, second = mlp(4, 3), mlp(4, 3)
    second.load_state_dict(first.state_dict())
    save_checkpoint(file, Joint([first, second]))
    assert len(safetensors.torch.load_file(file)) == 2
    first, second = load_model(file)
    first[0].weight.data.zero_()
    assert second[0].weight.any()


def layer(op, **arguments):
    return {"op": op, "arguments": arguments, "tensors": {}, "trainable": {}}


@pytest.mark.parametrize(
    "change",
    [
        {"tensors": {"filter": "gone"}},
        {"numbers": {"steps": "many"}},
        {"after": [{"op": "os.system"}]},
        {"probe": {"inputs": "0.probe.inputs"}},
        {"before": 3},
        {"after": [layer("pad", sides=[2**20, 2**20])]},
        {"after": [layer("reshape", shape=[2**20, 2**20])]},
    ],
)
def test_a_damaged_entry_is_named(file, change):
    save_checkpoint(file, own.Spectral(), input_shape=[8])
    with FORMAT.read(file) as (header, tensors):
        header["networks"][0]["module"] |= change
    FORMAT.write(file, header, tensors)
    with pytest.raises(InputError, match=r"m\.safetensors: "):
        load_model(file, own.Spectral)
