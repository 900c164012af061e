"""The rest of the library on a GPU, each part checked against torch or the CPU, and timed.

`bench/gpu.sh` runs this.
"""

import copy
import json
from functools import cache, partial

import pytest
import torch
from torch.nn import functional as F

import networks
import peers
from advmimo import attacks, certify
from advmimo.defenses import AdversarialTraining
from advmimo.experiments import TrainingRun, plan_for
from advmimo.objectives import CrossEntropy, Margin, SquaredError
from advmimo.tasks import beam, power
from advmimo.tasks.beam.networks import new_networks
from advmimo.training import Plan, Recipe, Records
from advmimo_cli.main import main
from on_gpu import DEVICE, REHEARSAL, captured, finished, needs_gpu
from timing import fastest, timed, training_seconds

pytestmark = needs_gpu
ROUNDS = 1 if REHEARSAL else 4
WARM_UP_STEPS = 10


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def race(*calls):
    """For each call, its result and its fewest seconds."""
    return fastest(*map(finished, calls), rounds=ROUNDS)


def rise(objective, model, x, x_adv):
    with torch.no_grad():
        return (objective(model(x_adv)) - objective(model(x))).mean().item()


@pytest.mark.parametrize(
    ("kind", "norm"), [(SquaredError, "l2"), (Margin, "linf"), (CrossEntropy, "linf")]
)
def test_objectives_on_the_whole_loop(record, kind, norm):
    """One base station's network, as a classifier of its 512 beams."""
    model = new_networks(1, 256, 512, False, torch.Generator())[0].requires_grad_(False).to(DEVICE)
    x = 0.2 * torch.randn(50 if REHEARSAL else 1000, 256, device=DEVICE)
    objective = kind(model(x.roll(1, 0)) if kind is SquaredError else model(x).argmax(1))
    attack = partial(attacks.pgd, model, x, objective, eps=0.1 if norm == "l2" else 0.01, norm=norm)
    (ours, our_s), (theirs, their_s) = race(
        *(partial(attack, backend=backend) for backend in ("native", "torch"))
    )
    assert (ours.backend, ours.kernel) == (DEVICE, "loop")
    reached, wanted = (rise(objective, model, x, each.x_adv) for each in (ours, theirs))
    assert reached == pytest.approx(wanted, rel=0.02)
    name = f"beam, 1 x {len(x):,}, {kind.__name__} in {norm}: against autograd"
    record(name, f"{their_s / our_s:.2f}x", "aim: 1x")


def test_beam_command(record, capsys):
    def run(device):
        options = ["--samples", "50" if REHEARSAL else "1000", "--device", device, "--json"]
        assert main(["attack", "--task", "beam", "--eps", "0.01", *options]) == 0
        return json.loads(capsys.readouterr().out)["rows"]

    expected = run("cpu")
    rows, seconds = timed(partial(run, DEVICE))
    for row, on_cpu in zip(rows, expected, strict=True):
        assert row["backend"] == DEVICE
        assert row["rate_ratio"] == pytest.approx(on_cpu["rate_ratio"], abs=0.02)
    record("beam: advmimo attack --eps 0.01, imports aside", f"{seconds:.1f} s", "aim: none")


def torch_pgd(model, x, objective, eps, steps):
    low, high, x_adv = x - eps, x + eps, x.clone()
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(objective(model(x_adv.requires_grad_())).sum(), x_adv)
        x_adv = x_adv.detach().add(gradient.sign(), alpha=2 * eps / steps).clamp_(low, high)
    return x_adv


@pytest.mark.parametrize("name", ["pooled Conv1d", "CsiNet"])
def test_convolutional_pgd(record, name):
    model, x, _ = networks.CASES[name]()
    model = model.eval().requires_grad_(False).to(DEVICE)
    x = x[: 4 if REHEARSAL else None].to(DEVICE)
    objective = SquaredError(x.flatten(1)) if name == "CsiNet" else CrossEntropy(model(x).argmax(1))

    def ours():
        return attacks.pgd(model, x, objective, eps=0.02).x_adv

    def theirs():
        return torch_pgd(model, x, objective, 0.02, steps=40)

    for how, form in (("eager", lambda call: call), ("both captured", captured)):
        (found, our_s), (expected, their_s) = race(form(ours), form(theirs))
        reached, wanted = (rise(objective, model, x, each) for each in (found, expected))
        assert reached == pytest.approx(wanted, rel=0.05)
        record(f"{name}: PGD-40 against torch, {how}", f"{their_s / our_s:.2f}x", "aim: 1x")


@cache
def beam_task():
    return beam.BeamTask()


def beam_plan(steps):
    recipe = {"steps": steps} | ({"batch_size": 32} if REHEARSAL else {})
    return plan_for(beam_task(), TrainingRun(recipe=recipe))[0]


def classifier_plan(steps):
    model, x, _ = networks.pooled_classifier()
    return Plan(
        network=model,
        records=Records(x, x[:, :, :8].mean(2).argmax(1)),
        recipe=Recipe(steps=steps, batch_size=32 if REHEARSAL else 256, learning_rate=3e-3),
        loss=partial(F.cross_entropy, reduction="none"),
        objective=CrossEntropy,
    )


def our_training(plan, attack):
    plan = AdversarialTraining(attack).apply(plan) if attack else plan
    return training_seconds(plan, WARM_UP_STEPS, device=DEVICE)


def torch_training(plan, attack):
    """The same views, loss and rates, in a loop written by hand."""
    network, records, recipe = plan.network.to(DEVICE), plan.records.to(DEVICE), plan.recipe
    optimiser = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], fused=True)

    def take(steps):
        for step in steps:
            rows = torch.randint(len(records.inputs), (recipe.batch_size,), device=DEVICE)
            x, targets = records.inputs[rows], records.targets[rows]
            if attack:
                case = network.eval(), x, plan.objective(targets), attack.eps, attack.steps
                x, targets = torch.cat([x, torch_pgd(*case)]), torch.cat([targets, targets])
            optimiser.zero_grad()
            plan.loss(network.train()(x), targets).mean().backward()
            optimiser.param_groups[0]["lr"] = recipe.rate_at(step)
            optimiser.step()

    finished(partial(take, range(WARM_UP_STEPS)))()
    return timed(finished(partial(take, range(WARM_UP_STEPS, recipe.steps))))[1]


@torch.no_grad()
def loss_of(plan):
    x, targets = plan.records.select(slice(1000)).to(DEVICE)
    return plan.loss(plan.network.to(DEVICE).eval()(x), targets).mean().item()


@pytest.mark.parametrize(
    ("name", "make", "attack"),
    [
        ("beam: plain", beam_plan, None),
        ("beam: PGD-3", beam_plan, attacks.PGD(eps=0.01, steps=3)),
        ("pooled Conv1d: PGD-10", classifier_plan, attacks.PGD(eps=0.02, steps=10)),
    ],
    ids=["beam-plain", "beam-adversarial", "convolutional-adversarial"],
)
def test_training(record, name, make, attack):
    steps = 30 if REHEARSAL else 110
    ours, theirs = make(steps), make(steps)
    theirs.network.load_state_dict(ours.network.state_dict())
    before = loss_of(ours)
    our_s, their_s = our_training(ours, attack), torch_training(theirs, attack)
    assert before - loss_of(ours) > (before - loss_of(theirs)) / 2 > 0
    measured = f"{their_s / our_s:.2f}x, {1000 * our_s / (steps - WARM_UP_STEPS):.1f} ms"
    record(f"{name} training against torch, and a step", measured, "aim: 1x")


def model1_case():
    system = power.System()
    positions = power.draw_positions(system, 500, torch.Generator().manual_seed(0))
    network, x = power.load_networks("model1")[0], power.to_inputs(positions, system)
    return network, x[: 20 if REHEARSAL else None], peers.OBJECTIVE, 2 / power.INPUT_UNIT_M


def classifier_case():
    model, x, _ = networks.pooled_classifier()
    x = x[: 2 if REHEARSAL else 50]
    return model.eval(), x, Margin(model(x).argmax(1)), 0.01


@pytest.mark.parametrize(
    ("name", "make"),
    [("Model 1", model1_case), ("pooled Conv1d", classifier_case)],
    ids=["dense", "convolutional"],
)
def test_certificate(record, monkeypatch, name, make):
    # With TF32 the bound rightly allows for more rounding than the CPU's.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x, objective, eps = make()
    case = copy.deepcopy(model).to(DEVICE), x.to(DEVICE), objective
    linear = partial(certify.upper_bound, eps=eps, time_limit_s=0)
    (bound, seconds), (expected, cpu_s) = race(
        partial(linear, *case, backend="torch"), partial(linear, model, x, objective)
    )
    clean = objective(model(x)).detach()
    reached, wanted = ((each.cpu() - clean).sum().item() for each in (bound, expected))
    assert reached == pytest.approx(wanted, rel=0.02)
    verdict = certify.verify(*case, eps=eps, time_limit_s=0.5 if REHEARSAL else 3)
    assert (verdict.value <= verdict.bound).all()
    assert verdict.safe.sum() >= (bound <= objective.threshold).sum()
    measured = f"{cpu_s / seconds:.2f}x, {int(verdict.undecided.sum())}"
    record(f"{name}, {len(x)} rows: bound against the CPU's, undecided", measured, "aim: none")
