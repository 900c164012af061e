"""`Margin` and `CrossEntropy`, and attacking a softmax on its logits."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo import InputError, Joint, attacks
from advmimo.attacks.testbed import Findings
from advmimo.backends.logits import Logits
from advmimo.defenses.adversary import Adversary
from advmimo.defenses.private_attacks import apart
from advmimo.graph.logits import without_softmax
from advmimo.graph.reading import graphs_of
from advmimo.objectives import CrossEntropy, Margin
from advmimo.results import metrics
from advmimo.tasks.simple import SimpleTask
from advmimo.tasks.simple_test_set import SimpleTestSet
from advmimo.training.plan import Attacker, Records
from tests.support import Headed, linear, mlp, seeded

AIMS = [Margin, CrossEntropy]


def margin(logits, labels):
    rows = zip(logits.tolist(), labels.tolist(), strict=True)
    return torch.tensor([max(row[:own] + row[own + 1 :]) - row[own] for row, own in rows])


def confident():
    """Class 0 leads by 1000 at x = 0, and class 1 draws level at x = (0.5, -0.5)."""
    layer = linear([[0.0, 0.0], [1000.0, -1000.0], [0.0, 0.0]])
    layer.bias.data = torch.tensor([1000.0, 0.0, -3000.0])
    return layer


@pytest.mark.parametrize("classes", [2, 11, 70])
def test_values_and_steps_match_torchs_own(path, classes):
    model, x, labels = mlp(6, 9, classes), 9 * torch.randn(50, 6), torch.randint(classes, (50,))
    for objective, expected in (
        (CrossEntropy(labels), lambda z: F.cross_entropy(z, labels, reduction="none")),
        (Margin(labels), lambda z: margin(z, labels)),
        (Margin(labels.numpy(), targeted=True), lambda z: -margin(z, labels)),
    ):
        result = path(attacks.fgsm, model, x, objective, eps=0.01)
        assert torch.allclose(result.value, expected(model(result.x_adv)), atol=1e-5)
        leaf = x.clone().requires_grad_()
        logits = model(leaf)
        if isinstance(objective, Margin):
            rivals = logits.scatter(1, labels[:, None], -math.inf).amax(1)
            value = (rivals - logits[range(50), labels]) * (-1 if objective.targeted else 1)
            assert torch.equal(result.success, result.value > 0)
        else:
            value = expected(logits)
        assert torch.equal(
            (result.x_adv - x).sign(), torch.autograd.grad(value.sum(), leaf)[0].sign()
        )


def test_cross_entropy_has_torchs_gradient_and_ignores_masked_classes():
    logits, labels = torch.randn(9, 5, dtype=torch.float64), torch.randint(4, (9,))
    logits[:, 4] = -math.inf
    logits.requires_grad_()
    ours, theirs = CrossEntropy(labels)(logits), F.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), logits) for v in (ours, theirs)))


def test_cross_entropy_is_accurate_and_has_a_direction_at_any_confidence(path):
    leads = torch.tensor([-1e4, -50, -1, 0, 1e-3, 5, 17, 30, 80, 200, 1e4])
    x = torch.stack([leads, 0 * leads, 0 * leads - 1], 1)
    case = linear(torch.eye(3)), x, CrossEntropy(0)
    exact = (x[:, 1:] - x[:, :1]).double().logsumexp(1).logaddexp(torch.zeros(()))
    value = path(attacks.pgd, *case, eps=0.0, steps=0).value
    assert torch.allclose(value.double(), exact, rtol=1e-5, atol=1e-37)
    result = path(attacks.fgsm, *case, eps=0.5)
    assert torch.allclose(result.x_adv - x, torch.tensor([-0.5, 0.5, 0.5]))


def test_a_tie_is_not_broken_and_an_overflow_is(path):
    model = linear([[0.0], [1.0], [-1.0]])
    assert not path(attacks.pgd, model, torch.zeros(1, 1), Margin(0), eps=0.0, steps=0).success
    assert path(attacks.fgsm, model, torch.zeros(1, 1), Margin(0), eps=1.0).x_adv == 1
    for place in range(3):
        model = nn.Sequential(linear([[1e30], [1e30]]), linear(torch.ones(3, 2)))
        model[1].weight.data[:] = torch.where(torch.arange(3)[:, None] == place, 0, -1)
        for objective in (Margin(1), Margin(1, targeted=True), CrossEntropy(1, threshold=1e9)):
            result = path(attacks.pgd, model, torch.full((1, 1), 1e30), objective, eps=0.0, steps=0)
            assert result.value.isnan()
            assert result.success


def test_a_joints_cross_entropies_add_up(path):
    bodies, x = [mlp(4, 3), mlp(4, 5, 3)], torch.randn(20, 4)
    joint = Joint([nn.Sequential(bodies[0], nn.Softmax(1)), bodies[1]])
    for labels in (torch.randint(3, (20, 2)), torch.randint(3, (20, 1))):
        result = path(attacks.pgd, joint, x, CrossEntropy(labels), eps=0.1, steps=2)
        logits = Joint(bodies)(result.x_adv).transpose(1, 2)
        expected = F.cross_entropy(logits, labels.expand(20, 2), reduction="none").sum(1)
        assert torch.allclose(result.value, expected, atol=1e-5)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("model", "make", "message"),
    [
        (mlp(2, 3), lambda: Margin([0, 1, 3, 0]), "a label is 3, but the model has 3 classes"),
        (mlp(2, 3), lambda: CrossEntropy([0, -1, 1, 0]), "from 0 up, not -1"),
        (mlp(2, 3), lambda: Margin([0, 0.5, 1, 1]), "class numbers, not 0.5"),
        (mlp(2, 3), lambda: Margin([0, math.nan, 1, 1]), "labels holds NaN"),
        (mlp(2, 3), lambda: Margin([True] * 4), "not bool"),
        (mlp(2, 3), lambda: Margin(["QPSK"] * 4), "labels must be an array of numbers"),
        (mlp(2, 3), lambda: Margin([0] * 5), "5 labels for 4 rows"),
        (mlp(2, 3), lambda: CrossEntropy(np.eye(3)[[0, 1, 2, 0]]), r"need \[4\].*one-hot"),
        (mlp(2, 1), lambda: Margin(0), "two classes or more"),
        (Joint([mlp(2, 3)] * 2), lambda: Margin([0] * 4), r"list\(joint\)"),
        (Joint([mlp(2, 3)] * 2), lambda: CrossEntropy([0] * 4), r"need \[4, 2\]"),
    ],
)
def test_bad_labels_are_refused(backend, model, make, message):
    with pytest.raises(InputError, match=message):
        attacks.pgd(model, torch.zeros(4, 2), make(), eps=0.1, backend=backend)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_labels_in_other_forms(backend):
    model, x = mlp(2, 3), torch.randn(4, 2)
    expected = margin(model(x), torch.full((4,), 2))
    for labels in (2, [2], np.full(4, 2.0), np.full((4, 1), 2, np.uint8)):
        for head in (nn.Identity(), nn.Unflatten(1, (1, 3)), nn.Unflatten(1, (3, 1))):
            case = nn.Sequential(model, head), x, Margin(labels)
            assert torch.allclose(attacks.pgd(*case, eps=0, backend=backend).value, expected)
    for aim in AIMS:
        assert attacks.pgd(model, x[:0], aim([]), eps=1, backend=backend).value.shape == (0,)


# Of outputs [n, 12]: a head, and what is left of it without the softmax; None if all of it.
HEADS = {
    "softmax": (lambda z: F.softmax(z, dim=-1), lambda z: z),
    "log_softmax": (lambda z: torch.log_softmax(z, 1), lambda z: z),
    "log of softmax": (lambda z: z.softmax(1).log(), lambda z: z),
    "exp of log_softmax": (lambda z: z.log_softmax(1).exp(), lambda z: z),
    "twice": (lambda z: z.softmax(1).log_softmax(1), lambda z: z),
    "reshaped": (lambda z: z.view(-1, 12, 1).softmax(1).reshape(-1, 12), lambda z: z),
    "permuted": (
        lambda z: z.view(-1, 3, 4).softmax(1).permute(0, 2, 1),
        lambda z: z.view(-1, 3, 4).permute(0, 2, 1),
    ),
    "last step": (lambda z: z.view(-1, 3, 4).softmax(2)[:, -1], lambda z: z[:, 8:]),
    "stacked": (
        lambda z: torch.stack([z.softmax(1), z.tanh()], 1),
        lambda z: torch.stack([z, z.tanh()], 1),
    ),
    "not over the classes": (lambda z: z.view(-1, 3, 4).softmax(1), None),
    "groups joined": (lambda z: z.view(-1, 3, 4).softmax(2).flatten(1), None),
    "side by side": (lambda z: torch.cat([z.softmax(1), z], 1), None),
    "a gate": (lambda z: z.softmax(1) * z, None),
    "exp of softmax": (lambda z: z.softmax(1).exp(), None),
}


@pytest.mark.parametrize("name", HEADS)
def test_graphs_and_other_models_have_the_same_logits(name):
    (head, rest), body, x = HEADS[name], mlp(5, 12), torch.randn(7, 5)
    model, expected = Headed(body, head), (rest or head)(body(x))
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            assert torch.equal(Logits(model)(x), expected)
    (graph,) = graphs_of(model, x.shape, x.device, x.dtype)
    values = [x]
    for node in without_softmax(graph).nodes:
        values.append(node.op.forward(*(values[source] for source in node.inputs)))
    assert torch.equal(values[-1], expected)
    assert (without_softmax(graph) is graph) == (rest is None)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_softmax_that_was_written_to_is_kept(mode):
    def masked(z):
        shares = z.softmax(1)
        shares[:, 0] = 0
        return shares

    x = torch.randn(4, 3)
    with mode():
        for model in (masked, lambda z: z.softmax(1).mul_(z), lambda z: z.softmax(0)):
            assert torch.equal(Logits(model)(x), model(x))


@pytest.mark.parametrize("aim", AIMS)
def test_a_saturated_softmax_is_attacked_on_its_logits(path, aim):
    model, x = nn.Sequential(confident(), nn.Softmax(1), nn.Flatten()), torch.zeros(2, 2)
    result = path(attacks.pgd, model, x, aim([0, 0]), eps=0.75, steps=4)
    assert result.value.tolist() == [500, 500]


def _scripted(model):
    script = torch.jit.script(model)
    return lambda x: script(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "hide",
    [
        lambda model: lambda x: model(x).double().cpu(),
        torch.jit.script,
        _scripted,
        lambda model: torch.jit.trace(model, torch.zeros(1, 2)),
        pytest.param(lambda model: torch.compile(model, backend="eager"), marks=pytest.mark.slow),
        pytest.param(
            lambda model: nn.Sequential(torch.compile(model, backend="aot_eager")),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_so_is_a_model_that_is_no_graph(hide):
    model = hide(nn.Sequential(confident(), nn.Softmax(1), nn.Unflatten(1, (1, 3))))
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            result = attacks.pgd(model, torch.zeros(1, 2), Margin(0), eps=0.75, steps=4)
        assert result.value.tolist() == [500]


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_every_attack_sees_the_logits(backend, norm):
    model, x = nn.Sequential(confident(), nn.Softmax(1)), torch.zeros(1, 2)
    least = 0.5 if norm == "linf" else math.sqrt(0.5)
    options = {"norm": norm, "backend": backend, "generator": seeded()}
    for aim in AIMS:
        for attack in (attacks.spsa, attacks.universal, attacks.mi_fgsm):
            result = attack(model, x, aim(0), eps=1.1 * least, **options)
            assert torch.allclose(result.value, aim(0)(model[0](result.x_adv)))
            assert model(result.x_adv).argmax() == 1
    found = attacks.min_eps(model, x, Margin(0), eps=1.0, **options)
    assert found.eps.item() == pytest.approx(least, rel=0.02)
    budgets = [0.95 * least, 1.05 * least]
    curve = attacks.success_curve(model, x, Margin(0), budgets=budgets, **options)
    assert curve.rates.tolist() == [0, 1]


@pytest.mark.parametrize("aim", AIMS)
def test_these_objectives_are_not_taken_for_discrete_steps(aim):
    calls, model = [], mlp(2, 3)
    model.register_forward_hook(lambda *_: calls.append(1))
    x = torch.zeros(1, 2)
    attacks.auto(model, x, aim(model(x).argmax(1)), eps=1e-3, restarts=0, samples=0)
    assert len(calls) < 50


def test_private_adversarial_training_sees_the_logits():
    model = Headed(confident(), lambda z: (z + 0 * z.cumsum(1)).softmax(1))
    attack, batch = attacks.FGSM(eps=0.5), Records(torch.zeros(3, 2), torch.zeros(3).long())

    def work(own, records, aim, guard):
        return records._replace(inputs=own.inputs(model, records, aim, seeded(), guard)[:, 0])

    for aim in AIMS:
        found = apart(work, Adversary([attack], Attacker(), 3), model, batch, aim)
        assert found.inputs.tolist() == [[0.5, -0.5]] * 3


@pytest.mark.parametrize("aim", AIMS)
def test_a_task_measures_the_value_that_attacks_see(aim):
    class Task(SimpleTask):
        name = "classes"

        def draw(self, count, generator):
            return Records(torch.zeros(count, 2), torch.zeros(count).long())

        def training_objective(self, targets):
            return aim(targets)

    model = nn.Sequential(confident(), nn.Softmax(1))
    test_set = SimpleTestSet(Task(), model, Task().draw(4, None))
    # Both saturate the softmax, so only the logits tell which is worse.
    candidates = [torch.tensor([[size, -size]] * 4) for size in (0.75, 1.0)]
    measured, x_adv = test_set.measure(Findings.of(candidates, test_set.threat))
    assert torch.equal(x_adv, candidates[1])
    assert measured[metrics.VALUE].value == 1000
