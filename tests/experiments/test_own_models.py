"""Training, defending and sweeping models that the user wrote, through the commands."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from advmimo import Joint, attacks
from advmimo.defenses import AdversarialTraining, DifferentialPrivacy, IterativeTraining
from advmimo.experiments import TrainingRun, parse_study, plan_for, run_sweep, train_model
from advmimo.io import load_checkpoint, load_model, save_checkpoint
from advmimo.io.checkpoints import FORMAT
from advmimo.results.metrics import Metric
from advmimo.results.reporting import Reporting
from advmimo.tasks import SimpleTask, power
from advmimo.training import Step, trainer
from tests import own_models as own
from tests.support import mlp, seeded

OWN, HERE = "tests.own_models:", f"{__name__}:"
SUMS = f"--task {OWN}Sums"
SHORT = "--steps 2 --batch-size 16"
DROPS = f"--data {power.shipped.FOLDER / 'test_drops.safetensors'} --samples 64"
BEAM = "--task beam --rows 1-4 --antennas-y 2 --antennas-z 1 --used-subcarriers 4"
X = torch.randn(9, 8, generator=seeded())


def spectral_cell():
    return own.Spectral(40, 5)


def dense_cell():
    return mlp(40, 8, 6)


def spectral_station():
    return own.Spectral(16, 4)


class WithSpectrum(nn.Module):
    """A shipped network, with no sum and with something that no graph has."""

    def __init__(self):
        super().__init__()
        self.body = power.load_networks("model1")[0]

    def forward(self, x):
        return self.body(torch.fft.ifft(torch.fft.fft(x)).real)[:, :5]


@pytest.fixture
def mixed_cells(run):
    """Options for a different kind of file or network in each cell."""
    networks, files = power.load_networks("model1"), ""
    for cell, network in enumerate(networks):
        network[0].bias.data += 1e-4 * cell
        if cell == 1:
            torch.save(nn.ModuleDict({"body": network}).state_dict(), name := "1.pt")
        else:
            save_checkpoint(name := f"{cell}.safetensors", network)
        files += f"--model {name} "
    return files + f"--model-class {HERE}WithSpectrum"


@pytest.mark.parametrize(
    ("kind", "defenses"),
    [
        *((kind, []) for kind in ("Spectral", "lazy", "normalised", "Convolutional")),
        ("Tied", [IterativeTraining(attacks.PGD(eps=0.5, steps=1, random_start=True), rounds=2)]),
    ],
)
def test_a_resumed_run_is_exact_for_any_module(tmp_path, monkeypatch, kind, defenses):
    monkeypatch.setattr(trainer, "_SAVE_EVERY_S", 0)
    task, out = own.Sums(kind=kind), tmp_path / "m.safetensors"
    run, seen = (
        TrainingRun(samples=30, recipe={"steps": 14, "batch_size": 8}, defenses=defenses),
        [],
    )

    def interrupt(label, done, total):
        seen.append(done)
        if seen == [0, 10]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_model(task, run, out, progress=interrupt)
    train_model(task, run, out, progress=interrupt)
    assert seen == [0, 10, 10, 14]
    assert torch.equal(load_model(out, OWN + kind)(X), train_model(task, run).model(X))


def test_a_tasks_own_module_takes_every_step_with_no_class(run):
    assert f"--model-class {OWN}Spectral" in run(f"train {SUMS} {SHORT} --out 0.safetensors")
    steps = [f"--fine-tune --defense adversarial {SHORT}", f"--defense denoiser {SHORT}"]
    for at, step in enumerate([*steps, "--defense projection"]):
        run(f"train {SUMS} --model {at}.safetensors {step} --out {at + 1}.safetensors")
    first, tuned, last = (load_model(f"{at}.safetensors", own.Spectral) for at in (0, 1, 3))
    assert not torch.equal(tuned.filter, first.filter)
    assert torch.equal(last[0][1].filter, tuned.filter)
    assert last(100 * X).sum(1).max() <= 1


def test_a_class_alone_is_the_architecture_to_train(run):
    run(f"train {SUMS} --model-class {OWN}Edited {SHORT} --out m.safetensors")
    attack = f"attack {SUMS} --attack fgsm --samples 9"
    assert f"--model-class {OWN}Edited" in run(f"{attack} --model m.safetensors", 1)
    assert "give --model" in run(f"{attack} --model-class {OWN}Edited", 1)
    (row,) = run(f"{attack} --model m.safetensors --model-class {OWN}Edited --json")["rows"]
    assert row["value"] > row["clean_value"]


@dataclass(frozen=True, kw_only=True)
class WithNoNetwork(own.Sums):
    new_network = SimpleTask.new_network


def test_a_task_needs_no_network_of_its_own_and_names_one_that_does_not_fit(run):
    task, job = f"--task {HERE}WithNoNetwork", f"--defense denoiser {SHORT} --out d.safetensors"
    for inputs, outputs in (7, 2), (8, 3), (8, 2):
        save_checkpoint(f"{inputs}{outputs}.safetensors", mlp(inputs, outputs))
    assert "has no new_network" in run(f"train {task} --out d.safetensors", 1)
    assert "rows of shape [8]" in run(f"attack {task} --model 72.safetensors", 1)
    assert "rows of shape [8]" in run(
        f"train {task} --model-class {HERE}dense_cell --out d.safetensors", 1
    )
    assert "outputs of shape [3]" in run(f"train {task} --model 83.safetensors {job}", 1)
    run(f"train {task} --model 82.safetensors {job}")
    assert "Denoiser" in run(f"attack {task} --model d.safetensors --attack fgsm --samples 4")


class Keeping(own.Spectral):
    def forward(self, x):
        self.seen, self.total = x.detach().clone(), float(x.detach().sum())
        return super().forward(x)


@pytest.mark.slow
def test_a_private_checkpoint_keeps_no_record_in_an_attribute(tmp_path):
    pytest.importorskip("opacus")
    robust, recipe = AdversarialTraining(attacks.FGSM(eps=0.1)), {"steps": 2, "batch_size": 8}
    for is_private in False, True:
        defenses = [robust] + [DifferentialPrivacy(8)] * is_private
        run = TrainingRun(samples=30, model_class=Keeping, recipe=recipe, defenses=defenses)
        train_model(own.Sums(), run, out := tmp_path / f"{is_private}.safetensors")
        with FORMAT.read(out) as (header, tensors):
            module = header["networks"][0]["module"]
        assert bool(tensors[module["tensors"]["seen"]].any()) is not is_private
        assert bool(module["numbers"]["total"]) is not is_private


def test_from_scratch_keeps_nothing_that_was_learnt():
    def start(model):
        run = TrainingRun(start_from=model, from_scratch=True, samples=9)
        return plan_for(own.Sums(), run)[0]

    models = [nn.Sequential(nn.BatchNorm1d(8), mlp(8, 3, 2)) for _ in range(2)]
    models[0](X)
    one, other = map(start, models)
    torch.testing.assert_close(one.network.state_dict(), other.network.state_dict())
    assert (one.voids_privacy, one.recipe.steps) == (None, 1000)


@pytest.mark.slow
def test_privacy_for_a_model_file(run):
    pytest.importorskip("opacus")
    private = f"{SUMS} {SHORT} --samples 99 --defense dp --privacy-eps 8"
    for name in ("grouped", "Convolutional", "Repeated"):
        save_checkpoint(f"{name}.safetensors", getattr(own, name)(), input_shape=[8])
    train = f"train {private} --out m.safetensors --model"
    assert "--from-scratch" in run(f"{train} grouped.safetensors --fine-tune", 1)
    assert "mixes the records" in run(f"{train} Convolutional.safetensors --from-scratch", 1)
    assert "its first training's data" in run(f"{train} Repeated.safetensors --from-scratch", 1)
    assert "differentially private" in run(f"{train} grouped.safetensors --from-scratch")
    result = run(f"audit {private} --model-class {OWN}Recurrent --json")
    assert "Recurrent" in result["settings"]["command"]


@pytest.mark.parametrize("job", ["--fine-tune --defense adversarial", "--defense denoiser"])
def test_each_cell_keeps_a_network_of_its_own(run, mixed_cells, job):
    run(f"train {mixed_cells} {DROPS} {job} {SHORT} --learning-rate 1e-2 --out m.safetensors")
    model, shipped = load_model("m.safetensors", WithSpectrum), power.load_networks("model1")
    kinds = [any(type(part) is WithSpectrum for part in each.modules()) for each in model]
    assert kinds == [False, True, False, False]
    x = torch.randn(50, 40) / 2
    if "denoiser" in job:
        assert not torch.equal(model[0][0].weight, model[2][0].weight)
        assert torch.equal(model[3][-3].weight, shipped[3][-3].weight)
    else:
        change = (model(x) - shipped(x)).abs().mean((0, 2))
        assert ((change > 0.03) & (change < 2)).all()


def test_each_cell_is_attacked_alone_and_learns_its_own_powers():
    task = power.PowerTask(data=power.shipped.FOLDER / "test_drops.safetensors")
    networks, attack = power.load_networks("model1"), attacks.FGSM(eps=0.1)
    run = TrainingRun(samples=40, start_from=networks, defenses=[AdversarialTraining(attack)])
    assert type(plan_for(task, run)[0].network) is nn.Sequential
    networks[2][0].bias.data += 1e-3
    plan, _ = plan_for(task, run)
    batch = plan.augment(plan.records, seeded())
    assert plan.loss(plan.network(batch.inputs), batch.targets).mean() < 0.1
    found = plan.views(plan, batch, Step(0, torch.arange(40), seeded())).inputs[:, 1]
    expected = attack(list(networks), batch.inputs[:, 0], plan.objective(None)).x_adv
    # A training attack in 16 bits may take the other sign of a gradient near 0.
    assert (found.transpose(0, 1) != expected).float().mean() < 0.005


@pytest.mark.parametrize("last", [nn.Identity, nn.Sigmoid, lambda: nn.Softmax(1)])
def test_a_new_network_starts_near_equal_power(last):
    task = power.PowerTask(data=power.shipped.FOLDER / "test_drops.safetensors")
    run = TrainingRun(samples=40, model_class=lambda: nn.Sequential(mlp(40, 8, 5), last()))
    plan, _ = plan_for(task, run)
    assert plan.network(plan.records.inputs).sum(1).mean().item() == pytest.approx(500, rel=0.2)


def test_output_defences_go_on_a_mix_of_cells(run, mixed_cells):
    run(f"train {mixed_cells} --defense back-off --back-off 0.9 --out m.safetensors")
    attack = "attack --model m.safetensors --attack fgsm --samples 9 --json"
    (row,) = run(f"{attack} --model-class {HERE}WithSpectrum")["rows"]
    assert row["clean_sum_se"] < row["undefended_sum_se"]


def test_classes_for_cells_and_base_stations(run):
    classes = [f"--model-class {HERE}{name}_cell" for name in ("spectral", "dense")]
    train = f"train {DROPS} {SHORT} --out m.safetensors --overwrite"
    assert "each of the 4 cells, not 2" in run(f"{train} {' '.join(classes)}", 1)
    run(f"{train} {' '.join(classes * 2)}")
    assert load_model("m.safetensors", spectral_cell)(torch.zeros(3, 40)).shape == (3, 4, 6)
    run(f"{train} {classes[0]}")
    assert load_model("m.safetensors", spectral_cell)(torch.zeros(3, 40)).shape == (3, 4, 5)
    assert "the data's rows give 16" in run(f"train {BEAM} {classes[0]} --out b.safetensors", 1)
    run(f"train {BEAM} --model-class {HERE}spectral_station {SHORT} --out b.safetensors")
    model = load_model("b.safetensors", spectral_station)
    assert isinstance(model, Joint)
    assert not torch.equal(model[0].window, model[1].window)


def test_a_sweep_trains_and_loads_each_class(tmp_path):
    study = f"""
    task = "{OWN}Sums"
    model_class = ["none", "{OWN}Edited", "{OWN}Repeated"]
    training_steps = 2
    attack = "fgsm"
    samples = 9
    """
    results = run_sweep(parse_study(study), tmp_path, workers=1)
    assert not results["failures"]
    for row, kind in zip(results["rows"], (own.Spectral, own.Edited, own.Repeated), strict=True):
        assert type(load_checkpoint(tmp_path / row["checkpoint"], kind).model) is kind


CLOSE = Metric("close", "Close", "%", scale=100)


@dataclass(frozen=True, kw_only=True)
class Counted(own.Sums):
    reporting = Reporting(metrics=[CLOSE])

    def row_metrics(self, outputs, targets):
        return {CLOSE: torch.arange(len(outputs)) < 6}


def test_a_share_has_wilsons_interval(run):
    save_checkpoint("m.safetensors", mlp(8, 2))
    command = f"attack --task {HERE}Counted --model m.safetensors --attack fgsm --samples 8 --json"
    (row,) = run(command)["rows"]
    assert [row["close_low"], row["close_high"]] == pytest.approx([0.4093, 0.9285], abs=1e-4)
