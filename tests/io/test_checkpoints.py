"""Checkpoints, sound and damaged."""

import math
import os
import pickle
import random

import pytest
import safetensors.torch
import torch
from torch import nn

from advmimo import InputError, Joint
from advmimo.io import load_checkpoint, load_model, save_checkpoint
from advmimo.io.checkpoints import FORMAT
from advmimo.io.container import Format
from tests.io.keras.written import write_keras
from tests.support import mlp


def every_layer():
    network = nn.Sequential(
        *(nn.Linear(4, 6), nn.BatchNorm1d(6, eps=0.1), nn.ELU(0.7), nn.Dropout(0.2), nn.ReLU()),
        *(nn.Linear(6, 3, bias=False), nn.LeakyReLU(0.3), nn.Tanh(), nn.Sigmoid()),
        nn.BatchNorm1d(3, affine=False, track_running_stats=False),
    )
    network(torch.randn(20, 4))
    return network


@pytest.mark.parametrize("make", [every_layer, lambda: Joint([every_layer(), mlp(4, 3)])])
def test_checkpoint_round_trip(tmp_path, make):
    model, x = make(), torch.randn(9, 4)
    save_checkpoint(tmp_path / "m.safetensors", model, {"note": "é"})
    state = torch.get_rng_state()
    checkpoint = load_checkpoint(tmp_path / "m.safetensors")
    assert torch.equal(torch.get_rng_state(), state)
    assert checkpoint.info == {"note": "é"}
    assert repr(checkpoint.model) == repr(model)
    assert not any(module.training for module in checkpoint.model.modules())
    assert torch.equal(checkpoint.model(x), model.eval()(x))


def test_a_loaded_model_trains_as_the_saved_one_does(tmp_path):
    model, x = nn.Sequential(every_layer(), nn.Sequential(nn.Linear(3, 2))), torch.randn(9, 4)
    model[0][0].bias.requires_grad_(False)
    model[1].requires_grad_(False)
    save_checkpoint(tmp_path / "m.safetensors", model)
    loaded = load_model(tmp_path / "m.safetensors")
    assert [type(layer) for layer in loaded] == [*map(type, model[0]), nn.Linear]
    for network in (model, loaded):
        torch.manual_seed(0)
        network.train()(x).square().sum().backward()
        torch.optim.SGD(network.parameters(), 0.1).step()
    states = (list(network.state_dict().values()) for network in (loaded, model))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def rewritten(path, change):
    """A checkpoint of `mlp(4, 6, 3)`, after `change(graph, tensors)`."""
    save_checkpoint(path, mlp(4, 6, 3))
    with FORMAT.read(path) as (header, tensors):
        change(header["networks"][0], tensors)
    FORMAT.write(path, header, tensors)
    return path


def node(index, **changes):
    return lambda graph, tensors: graph["nodes"][index].update(changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (node(1, inputs=[2]), r"node 1 reads \[2\], not all made before it"),
        (node(0, inputs=[3]), "not all made before it"),
        (node(2, inputs=[99]), "not all made before it"),
        *((node(1, inputs=bad), "no list of values") for bad in ([-1], [], [0.5], "x")),
        (node(1, inputs=[0, 1]), "node 1 gives 2 inputs to elu"),
        (node(2, inputs=[0]), "a layer of 4 outputs feeds one of 6 inputs"),
        (node(1, op="os.system"), "unknown op 'os.system'"),
        (node(1, arguments={"alpha": "big"}), "the alpha of a elu layer cannot be 'big'"),
        (node(1, arguments={"alpha": math.nan}), "NaN"),
        (node(1, arguments={}, tensors={"alpha": "0.0.bias"}), "cannot be a tensor"),
        (node(1, arguments={"inplace": True}), "damaged.*inplace"),
        (node(0, tensors={"weight": "gone"}), "'gone' is missing"),
        (node(0, tensors={"weight": "0.0.weight", "bias": "0.2.bias"}), r"bias of shape \[3\]"),
        (lambda graph, tensors: graph.update(input_shape=[5]), "5 outputs feeds one of 4"),
        (lambda graph, tensors: graph.update(input_shape=[-1, 4]), "no shape of an input"),
        (lambda graph, tensors: tensors["0.2.weight"].fill_(math.inf), "weight .* infinity"),
        (lambda graph, tensors: graph.update(nodes=graph["nodes"] * 4000), "12,000 layers"),
    ],
)
def test_a_bad_graph_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=f"m.safetensors: .*{message}"):
        load_model(rewritten(tmp_path / "m.safetensors", change))


def test_a_graph_that_is_no_chain_is_stored_with_its_wiring(tmp_path):
    path, x = rewritten(tmp_path / "m.safetensors", node(2, inputs=[1])), torch.randn(9, 4)
    model = load_model(path)
    first, _, last = model.layers
    save_checkpoint(path, nn.Sequential(nn.Tanh(), model, nn.ReLU()))
    assert torch.equal(load_model(path)(x), last(first(x.tanh())).relu())


def test_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "m.safetensors"
    save_checkpoint(path, mlp(4, 3))
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_checkpoint(path, mlp(4, 5))
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_other_kinds_and_newer_versions_are_named(tmp_path):
    path, w = tmp_path / "m.safetensors", {"w": torch.ones(1)}
    for write, message in [
        (lambda: Format("checkpoint", 3).write(path, {}, w), "version 3; upgrade advmimo"),
        (lambda: Format("power dataset", 1).write(path, {}, w), "holds a power dataset"),
        (lambda: safetensors.torch.save_file(w, path), "--model-class"),
    ]:
        write()
        with pytest.raises(InputError, match=message):
            load_model(path)


@pytest.mark.parametrize("name", ["m.pt", "m.safetensors", "m.h5"])
def test_pickles_are_never_run(tmp_path, name):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match=name):
        load_model(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_truncated_or_corrupted_files_never_give_a_traceback(tmp_path):
    checkpoint, rng = tmp_path / "m.safetensors", random.Random(0)
    save_checkpoint(checkpoint, every_layer())
    for path in (checkpoint, write_keras(tmp_path / "m.h5")):
        content = path.read_bytes()
        for length in (0, 5, 100, len(content) // 2, len(content) - 1):
            path.write_bytes(content[:length])
            with pytest.raises(InputError, match=f"{path.name}: damaged"):
                load_model(path)
    save_checkpoint(checkpoint, every_layer())
    content, refused = checkpoint.read_bytes(), 0
    for _ in range(300):
        changed = bytearray(content)
        changed[rng.randrange(len(changed))] = rng.choice(b'019"{[,a')
        checkpoint.write_bytes(changed)
        try:
            model = load_model(checkpoint)
        except InputError:
            refused += 1
        else:
            assert model(torch.zeros(2, 4)).shape == (2, 3)
    assert refused > 100


def test_parameters_that_share_memory_can_be_saved(tmp_path):
    model = mlp(4, 4, 4)
    model[2].weight.data = model[0].weight.data
    save_checkpoint(tmp_path / "m.safetensors", model)
    assert torch.equal(load_model(tmp_path / "m.safetensors")[2].weight, model[0].weight)
