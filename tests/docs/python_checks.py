"""What each Python block must print, unless its page shows that.

A check is found by a piece of its block's code, so it follows the block from page to page. It gets
the block's variables, may assert on them, and returns the lines that `first_missing` looks for.
Where it can, it works them out by another route than the block's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import advmimo
from advmimo.experiments import AttackRun, run_attacks
from advmimo.tasks import power


@dataclass(frozen=True)
class Check:
    piece: str
    expected: Callable
    given: Callable
    """Makes the variables that a fragment leaves to its reader."""


CHECKS = []


def checks(piece, given=dict):
    def register(expected):
        CHECKS.append(Check(piece, expected, given))
        return expected

    return register


def about(value, slack):
    value, slack = float(value), float(slack)
    return f"{{{value - slack:f}..{value + slack:f}}}"


def _an_attack():
    return {
        "advmimo": advmimo,
        "torch": torch,
        "model": nn.Linear(6, 1),
        "x": torch.randn(50, 6),
        "objective": advmimo.objectives.SumAbove(0.0),
    }


def _least_leads(layer, x, labels, eps):
    """Of a linear classifier's right class over the best wrong one, within an L∞ budget."""
    scores, weights = layer(x), layer.weight[labels, None] - layer.weight
    leads = scores.gather(1, labels[:, None]) - scores - eps * weights.abs().sum(-1)
    return leads.scatter(1, labels[:, None], torch.inf).amin(1)


@checks("attacks.pgd(networks, x, over_budget")
def _(v):
    pairs = zip(v.networks, v.result.x_adv, strict=True)
    broken = [int((network(x_adv)[:, :5].sum(1) > 500).sum()) for network, x_adv in pairs]
    assert min(broken) > 400
    assert (v.result.x_adv - v.x).abs().max() <= 0.2 + 1e-6
    kernel = "loop" if advmimo.backends.instruction_sets() else "None"
    return f"tensor([{', '.join(about(count, 1) for count in broken)}]) {kernel}"


@checks("attacks.PGD(eps=0.2)(model", given=_an_attack)
def _(v):
    torch.testing.assert_close(v.result.x_adv, v.x + 0.2 * v.model.weight.sign())
    return ""


@checks("Threat(free=torch.arange", given=_an_attack)
def _(v):
    moves = 0.2 * v.model.weight.sign() * torch.tensor([1, 1, 0, 0, 0, 0])
    torch.testing.assert_close(v.result.x_adv, v.x + moves)
    return ""


@checks("rows broken on a new draw")
def _(v):
    values = v.model(v.result.x_adv)[:, 0]
    assert (v.model(v.x)[:, 0] < values).all()
    assert (values < v.best).all()
    return f"tensor({int((values > 1).sum())}) rows broken on a new draw"


@checks("FixedInputs(noise")
def _(v):
    most = (v.y + 0.1).sum(1) / (1 + v.noise)
    broken = int((most > 1).sum())
    return f"Result of 100 rows\n{broken} ({broken}.0%) 0 (0.0%) {about(most.mean(), 1e-3)}"


@checks("scenario.channels(users=")
def _(v):
    return "torch.Size([1, 2, 256, 64])"


@checks("(bound <= 500)")
def _(v):
    corners = v.x + torch.randn(50, *v.x.shape).sign() / power.INPUT_UNIT_M
    assert (v.network(corners)[..., :5].sum(-1) <= v.bound).all()
    return "tensor({0.9..0.99},"


@checks("certify.affine_bounds(")
def _(v):
    moves = 0.1 * nn.functional.normalize(torch.randn(10, 16)).view_as(v.x)
    outputs = v.model(v.x + moves).flatten(1)
    assert ((v.least <= outputs) & (outputs <= v.most)).all()
    return "torch.Size([10, 12, 16]) tensor(True)"


@checks("power.se_bounds(")
def _(v):
    powers = power.load_networks("model1", "mr")(v.x)[..., :5].double()
    powers = powers * (500 / powers.sum(-1, keepdim=True)).clamp(max=1)
    clean = power.spectral_efficiency(powers, v.gains).sum((1, 2)).tolist()
    floors = ", ".join(f"{{{se - 1:f}..{se:f}}}" for se in clean)
    return f"tensor([{floors}], dtype=torch.float64) torch.Size([4, 4, 5])"


@checks("(margin <= 0).sum()")
def _(v):
    found = advmimo.attacks.pgd(
        v.model, v.x, v.Margin(v.model(v.x).argmax(1)), eps=0.05, threat=v.threat
    )
    assert (found.value <= v.margin).all()
    return f"tensor({{1..{10 - int(found.broken)}}})"


@checks("verdict.undecided.sum()")
def _(v):
    broken = int((v.network(v.verdict.x_adv).argmax(1) != v.network(v.x).argmax(1)).sum())
    assert 0 < broken < 20
    return f"tensor({20 - broken}) tensor({broken}) tensor(0)"


@checks("signals.npz:SNR")
def _(v):
    return "(500,) [7 3]"


@checks("defenses.AdversarialTraining(attack).apply(plan)")
def _(v):
    return "Sequential( (0): Flatten\n(1): Linear(in_features=32, out_features=1, bias=True) )"


@checks("defenses.CertifiedTraining(")
def _(v):
    return "Sequential( (0): Linear(in_features=4\nReLU()\nout_features=2, bias=True) )"


@checks("train_model(BeamTask(), run)")
def _(v):
    return "'epsilon': {7.8..8}, 'delta': {0..0.00001},\n'steps': 5,"


@checks("print(found)")
def _(v):
    lines = ["On 500 test samples of 4 classes"]
    for level_db in (-30, -20):
        eps = 10 ** (level_db / 20) * v.x.square().mean(1, keepdim=True).sqrt()
        left = 100 * (_least_leads(v.model, v.x, v.labels, eps) > 0).double().mean()
        # No attack does better than the closed form, and PGD comes close.
        lines.append(f"pgd {{}} {level_db}.0 {{{left - 0.1:f}..{left + 3:f}}}")
    return "\n".join([*lines, "no attack 100.0"])


@checks("model=trained, data=data")
def _(v):
    return "On {70..130} test samples of 4 classes\npgd 0.0316 -30.0 {}\nno attack {30..100}"


@checks(
    '"fixed_keyword": "mask"',
    given=lambda: {"snr": torch.rand(50, 1), "mask": torch.ones(50, 4)},
)
def _(v):
    class Masked(nn.Module):
        def forward(self, x, snr, *, mask):
            return x * snr * mask

    x = torch.randn(50, 4)
    options = {"task": "classify", "attacks": ["fgsm"], "task_settings": v.task_settings}
    (row,) = run_attacks(AttackRun(model=Masked(), data=(x, x.argmax(1)), **options)).rows
    assert row["clean_accuracy"] == 1
    return ""


@checks("power.optimal_powers(drops")
def _(v):
    stored = power.load_test_drops().select(slice(3))
    sums = power.spectral_efficiency(stored.powers_mw("mmmse"), stored.gains("mmmse")).sum((1, 2))
    # The stored gains are from other draws of the channels.
    return f"tensor([{', '.join(about(each, 0.02 * each) for each in sums)}],"


@checks('["privacy"]["epsilon"]')
def _(v):
    return "{3.9..4}"


@checks("of the rows can be broken")
def _(v):
    broken = int((v.model(v.found.x_adv).square().mean(1) > 0.1).sum())
    # How much the search takes off the linear bound depends on the machine's speed.
    linear = advmimo.certify.upper_bound(v.model, v.x, v.objective, eps=0.1, time_limit_s=0)
    most = int((linear > 0.1).sum())
    assert 0 < broken <= most < len(v.x)
    return f"From {broken} to {{{broken}..{most}}} of the rows can be broken."


@checks("run_attacks(run).plot()")
def _(v):
    (axes,) = run_attacks(v.run).plot().axes
    assert "Accuracy" in axes.get_ylabel()
    assert axes.has_data()
    return ""


@checks("certify.smoothed_bound(")
def _(v):
    # The rounded sum is below 0 about where the sum is below -1/8; the budget moves it by 0.2 √2.
    normal = torch.distributions.Normal(0, 0.4 * 2**0.5)
    first, second = normal.cdf(-0.125 - v.x.sum(1) + 0.2 * 2**0.5).tolist()
    return f"tensor([{{{first:f}..0.02}}, {{{second:f}..0.3}}], dtype=torch.float64)"


@checks("threat.waveform(x, result.variable)")
def _(v):
    chance = int(v.result.broken)
    shape = "torch.Size([200, 64])"
    return f"tensor({{{chance + 1}..200}}) {shape} tensor({chance}) {shape}"
