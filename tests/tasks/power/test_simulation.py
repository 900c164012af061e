"""Datasets: making, resuming, extending and reading them."""

import pytest
import torch

from advmimo import InputError
from advmimo.tasks import power
from advmimo.tasks.power import generation

SMALL = power.System(cells=2, users=2, antennas=4)


def simulate(drops, out=None, **options):
    return power.simulate(drops, out, system=SMALL, realisations=10, **options)


def assert_same(first, second):
    assert first.header() == second.header()
    torch.testing.assert_close(first.tensors, second.tensors, rtol=1e-5, atol=0)


def test_resumes_after_an_interrupt_without_repeating_work(tmp_path, monkeypatch):
    def interrupt(label, done, total):
        if done == 100:
            raise KeyboardInterrupt

    out = tmp_path / "drops.safetensors"
    with pytest.raises(KeyboardInterrupt):
        simulate(130, out, progress=interrupt)
    assert not out.exists()
    expected, shards, original = simulate(130), [], generation._simulate_shard
    monkeypatch.setattr(
        generation, "_simulate_shard", lambda *args: shards.append(args[1]) or original(*args)
    )
    simulate(130, out)
    assert shards == [range(100, 130)]
    assert_same(power.load_dataset(out), expected)
    assert list(tmp_path.iterdir()) == [out]


def test_extends_but_never_replaces_unasked(tmp_path):
    out = tmp_path / "drops.safetensors"
    simulate(7, out, keep_gains=True)
    simulate(60, out, keep_gains=True)
    assert_same(power.load_dataset(out), simulate(60, keep_gains=True))
    content = out.read_bytes()
    for drops, options in [
        (9, {"keep_gains": True}),
        (60, {}),
        (70, {"keep_gains": True, "seed": 1}),
    ]:
        with pytest.raises(InputError, match="--overwrite"):
            simulate(drops, out, **options)
    assert out.read_bytes() == content
    simulate(3, out, overwrite=True)
    assert len(power.load_dataset(out)) == 3


def test_stored_powers_are_the_optimum_of_the_stored_gains():
    dataset = simulate(5, keep_gains=True)
    for precoder in ("mr", "mmmse"):
        optimum = power.max_product_powers(dataset.gains(precoder).interference)
        assert torch.allclose(dataset.powers_mw(precoder).double(), optimum, rtol=1e-5)
    assert not torch.equal(dataset.positions_m, simulate(5, seed=1).positions_m)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors.pop("powers_mw_mr"), "'powers_mw_mr' is missing"),
        (lambda tensors: tensors["powers_mw_mr"][2].fill_(torch.nan), "not finite in drop 2"),
        (lambda tensors: tensors["powers_mw_mr"].resize_(2, 2, 2), "wrong shape"),
    ],
)
def test_inconsistent_dataset_is_refused(tmp_path, spoil, message):
    dataset = simulate(4)
    spoil(dataset.tensors)
    dataset.save(tmp_path / "bad.safetensors")
    with pytest.raises(InputError, match=rf"bad\.safetensors: .*{message}"):
        power.load_dataset(tmp_path / "bad.safetensors")


def test_shipped_drops_are_those_of_their_command():
    shipped = power.load_test_drops()
    remade = power.simulate(2, seed=shipped.seed, keep_gains=True)
    assert torch.equal(remade.positions_m, shipped.positions_m[:2])
    # Other processors may draw other normal numbers, so this allows for Monte Carlo error.
    assert torch.allclose(remade.powers_mw("mr"), shipped.powers_mw("mr")[:2], rtol=0.25)
