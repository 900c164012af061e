"""Writes this version's sample of each stored format. Run it once for a release; keep them all."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import advmimo
from advmimo import Joint, attacks
from advmimo.experiments import AttackRun, evaluate, parse_study, run_attacks, run_sweep
from advmimo.experiments.results import save_results
from advmimo.io import load_checkpoint, save_checkpoint
from advmimo.io.rays import save_rays
from advmimo.models.layers import Affine, SumLimit
from advmimo.objectives import SquaredError
from advmimo.results import Metric, Reporting
from advmimo.tasks import SimpleTask, beam, power
from advmimo.training import Plan, Recipe, Records, train, trainer

STUDY = """task = "power"
arch = "model1"
samples = 3
attack = ["fgsm", "pgd"]
eps = "20m"
"""


def small_plan():
    x = torch.linspace(-1, 1, 24).view(8, 3).sin()
    network = nn.Linear(3, 1)
    nn.init.zeros_(network.weight), nn.init.zeros_(network.bias)
    recipe = Recipe(steps=20, batch_size=4, learning_rate=0.05)
    return Plan(network=network, records=Records(x, x[:, :1] + 1), recipe=recipe)


def checkpoint(folder):
    def network():
        norm = nn.BatchNorm1d(4)
        norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
        activations = [nn.ELU(0.5), nn.LeakyReLU(0.1), nn.Tanh(), nn.Sigmoid(), nn.ReLU()]
        middle = [norm, nn.LayerNorm(4), *activations, nn.Dropout(0.1)]
        scale = Affine(3)
        for values in scale.buffers():
            values.uniform_(0.5, 2)
        return nn.Sequential(scale, nn.Linear(3, 4), *middle, nn.Linear(4, 3), SumLimit(2, 0.1))

    path = folder / "checkpoint.safetensors"
    model = Joint([network(), network()]).eval()
    save_checkpoint(path, model, {"task": "none", "seed": 7})
    x = torch.randn(4, 3)
    return {"x": x.tolist(), "outputs": model(x).tolist(), "info": load_checkpoint(path).info}


class Branched(nn.Module):
    """Stored as a graph: a convolution that is used twice, a branch, pooling and logits."""

    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Conv1d(2, 2, 3, padding=1), nn.Linear(8, 3)

    def forward(self, x):
        x = x + self.mix(nn.functional.silu(self.mix(x)))
        return self.head(nn.functional.max_pool1d(x, 2).flatten(1))


class Deciding(Branched):
    """Stored as weights, since its path depends on its input."""

    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def modules(folder):
    x, models = torch.randn(4, 2, 8), {"graph": Branched().eval(), "weights": Deciding().eval()}
    for name, model in models.items():
        save_checkpoint(folder / f"{name}.safetensors", model, input_shape=(2, 8))
    return {"x": x.tolist()} | {name: model(x).tolist() for name, model in models.items()}


def dataset(folder):
    system = power.System(cells=2, users=2, antennas=4)
    made = power.simulate(2, folder / "dataset.safetensors", system=system, keep_gains=True)
    return {"header": made.header(), "tensors": {k: v.tolist() for k, v in made.tensors.items()}}


def scenario(folder):
    whole = beam.load_scenario("street", rows=(1, 1), paths=2).rays
    few = {"paths": whole.paths.of_users(slice(3)), "users": range(3)}
    few["user_positions_m"] = whole.user_positions_m[:3]
    rays = type(whole)(**vars(whole) | few)
    save_rays(folder / "scenario.safetensors", rays, 3)
    channels = beam.Scenario("", rays).channels(antennas_y=2, antennas_z=2, used_subcarriers=2)
    return {
        "channels": torch.view_as_real(channels).tolist(),
        "users": rays.user_positions_m.tolist(),
    }


def training_state(folder):
    def interrupt(label, done, total):
        if done == 10:
            raise KeyboardInterrupt

    trainer._SAVE_EVERY_S = 0
    try:
        train(small_plan(), state_file=folder / "state.safetensors", progress=interrupt)
    except KeyboardInterrupt:
        return train(small_plan()).weight.tolist()


def results(folder, scratch):
    run = AttackRun(task_settings={"arch": "model1"}, attacks=["pgd"], samples=2)
    evaluation = run_attacks(run, keep_inputs=True)
    evaluation.save_inputs(folder / "inputs.safetensors")
    save_results(folder / "attack.json", evaluation.as_json())
    (folder / "study.toml").write_text(STUDY)
    command = {"command": "advmimo sweep study.toml --out study.out"}
    swept = run_sweep(parse_study(STUDY), scratch, workers=1, settings=command)
    save_results(folder / "sweep.json", swept)
    return {
        "x_adv": evaluation.inputs["x_adv"][0, 0, 0].tolist(),
        "attack": [row["sum_se"] for row in evaluation.rows],
        "sweep": [row["sum_se"] for row in swept["rows"]],
    }


ERROR = Metric("error_m", "Position error", "m", digits=3)


@dataclass(frozen=True, kw_only=True)
class Ranging(SimpleTask):
    """Its results hold the metric that it declares."""

    name = "ranging"
    reporting = Reporting(metrics=[ERROR])

    def draw(self, count, generator):
        x = torch.randn(count, 3, generator=generator)
        return Records(x, x[:, :1])

    def training_objective(self, targets):
        return SquaredError(targets)

    def row_metrics(self, outputs, targets):
        return {ERROR: (outputs - targets).norm(dim=1)}


def own_results(folder):
    found = evaluate(Ranging(), nn.Linear(3, 1), [("pgd", attacks.PGD(eps=0.1))], samples=4)
    save_results(folder / "own_task.json", found.as_json())
    return found.rows[0][ERROR.key]


if __name__ == "__main__":
    from tempfile import TemporaryDirectory

    torch.manual_seed(0)
    here = Path(__file__).parent / advmimo.__version__
    here.mkdir()
    makers = checkpoint, modules, dataset, scenario, training_state, own_results
    expected = {make.__name__: make(here) for make in makers}
    with TemporaryDirectory() as temporary:
        expected["results"] = results(here, temporary)
    (here / "expected.json").write_text(json.dumps(expected) + "\n")
