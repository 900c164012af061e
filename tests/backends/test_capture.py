"""Which attacks a CUDA graph can capture: on a pretended GPU, and on a real one if there is one."""

import inspect
from functools import partial

import pytest
import torch
from torch import nn

from advmimo import InputError, attacks, backends
from advmimo.attacks.black_box import FixedSPSA
from advmimo.objectives import ChoiceCost, CrossEntropy, Margin, SquaredError, SumAbove
from advmimo.threats import Threat, Through
from tests.pretend_gpu import CaptureError, PretendGpu
from tests.support import Foreign, Headed, mlp

ROWS, WIDTH = 24, 5
CAPTURED = {
    "fgsm": attacks.fgsm,
    "random_sign": attacks.random_sign,
    "pgd": partial(attacks.pgd, steps=3, random_start=True),
    "mi_fgsm": partial(attacks.mi_fgsm, steps=3),
    "universal": partial(attacks.universal, steps=3),
    "spsa": partial(attacks.spsa, steps=3, pairs=1),
}
AUTO = partial(attacks.auto, restarts=1, steps=2, samples=3)
REFUSED = {
    "min_eps": attacks.min_eps,
    "success_curve": partial(attacks.success_curve, budgets=[0.5, 1.0]),
}


class RealGpu:
    def __init__(self):
        self.generator = torch.Generator("cuda")

    def capture(self, call):
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(self.generator)
        with torch.cuda.graph(graph):
            return call(), graph.replay


@pytest.fixture(params=["pretended", "cuda"])
def gpu(request):
    if request.param == "cuda":
        if not backends.available()[-1].available:
            pytest.skip("needs a GPU")
        with torch.cuda.stream(torch.cuda.Stream()):  # As torch asks of a graph's warm-up.
            yield RealGpu()
    else:
        request.getfixturevalue("needs_kernels")
        with PretendGpu().active(with_kernels=True) as pretended:
            pretended.generator = torch.Generator("cuda")
            yield pretended


@pytest.fixture
def pretended():
    with PretendGpu().active() as gpu:
        yield gpu


def rows(width=WIDTH):
    return torch.randn(ROWS, width).cuda()


def network():
    return mlp(WIDTH, 8, 3).cuda()


def assert_replays(gpu, attack, model, objective, width=WIDTH, **options):
    """A replay on other rows gives what a call on those gives."""
    x, generator = rows(width), gpu.generator
    call = partial(attack, model, x, objective, generator=generator, **{"eps": 0.5} | options)
    first = call()
    captured, replay = gpu.capture(call)
    x.copy_(rows(width))
    generator.manual_seed(1)
    replay()
    generator.manual_seed(1)
    expected = call()
    assert not torch.equal(expected.x_adv, first.x_adv)
    for name, value in vars(expected).items():
        if isinstance(value, torch.Tensor):
            assert torch.allclose(getattr(captured, name), value, atol=1e-5), name
    return captured


def test_every_attack_is_captured_or_refused():
    functions = {name for name, _ in inspect.getmembers(attacks, inspect.isfunction)}
    assert functions == {*CAPTURED, "auto", *REFUSED}


@pytest.mark.parametrize("name", CAPTURED)
@pytest.mark.parametrize("kernel", ["loop", "step", None])
def test_a_replay_follows_its_input(gpu, name, kernel):
    objective = SquaredError(torch.randn(ROWS, 3).cuda())
    backend = "native" if kernel and name != "spsa" else "torch"
    objective = Foreign(objective) if kernel == "step" else objective
    found = assert_replays(gpu, CAPTURED[name], network(), objective, backend=backend)
    assert found.kernel == (None if name == "spsa" else kernel)


def _array_limits():
    limits = {"eps": torch.rand(1, WIDTH).cuda(), "bounds": (-9, torch.full((WIDTH,), 9).cuda())}
    return [network(), network()], SumAbove(9.0, [0, 2]), limits


def _through():
    channels = torch.randn(ROWS, WIDTH, 2).cuda()
    threat = Through(lambda x, u, h: x + (h @ u[..., None])[..., 0], size=(2,), data=channels)
    return network(), SumAbove(9.0), {"threat": threat, "norm": "l2"}


def _labels():
    return torch.randint(3, (ROWS,)).cuda()


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.norm = nn.Conv1d(1, 2, 3, padding=1), nn.BatchNorm1d(2)

    def forward(self, x):
        return (x[:, None] + 2 * self.norm(self.convolve(x[:, None])).tanh()).flatten(1)


# Thresholds are out of reach, or of a callable: a row that spsa drops shifts the others' probes.
CASES = {
    "array limits": _array_limits,
    "through a channel": _through,
    "power": lambda: (network(), SumAbove(9.0), {"threat": Threat(norm="l2", fixed_norm=True)}),
    "classifier": lambda: (network().append(nn.Softmax(1)), CrossEntropy(_labels()), {}),
    "convolutional": lambda: (Convolutional().cuda(), SumAbove(9.0), {}),
    "margin": lambda: (network(), _WholeBatch(Margin(_labels())), {}),
    "rounding": lambda: (Headed(network(), torch.round), SumAbove(9.0), {}),
    "flat": lambda: (Headed(network(), lambda y: (y - 9).relu()), SumAbove(9.0), {}),
}


class _WholeBatch:
    def __init__(self, objective):
        self._objective, self.threshold = objective, objective.threshold

    def __call__(self, outputs):
        return self._objective(outputs)


@pytest.mark.parametrize(
    "name", ["pgd", *(pytest.param(each, marks=pytest.mark.slow) for each in ("universal", "spsa"))]
)
@pytest.mark.parametrize("case", CASES)
def test_other_models_and_threats(gpu, name, case):
    model, objective, options = CASES[case]()
    assert_replays(gpu, CAPTURED[name], model, objective, **options)


def test_early_stop(gpu):
    attack = partial(attacks.pgd, steps=3, early_stop=True)
    assert 0 < assert_replays(gpu, attack, network(), Foreign(Margin(_labels()))).broken < ROWS


def test_spsa_stops_counting_for_a_broken_row(gpu):
    def attack(*case, **options):
        return FixedSPSA(steps=4, pairs=2, **options)(*case)

    found = assert_replays(gpu, attack, network(), Margin(_labels()))
    assert len(found.queries.unique()) > 2


def faded():
    def fading(x, generator):
        return torch.rand(len(x), 1, generator=generator, device=x.device)

    return Through(lambda x, u, _, gain: x + gain * u, size=(WIDTH,), draw=fading, draws=2)


@pytest.mark.parametrize("name", ["pgd", "universal"])
def test_a_random_threat_draws_anew_at_each_replay(gpu, name):
    options = {"eps": 0.5, "threat": faded(), "generator": gpu.generator}
    model, x, objective = network(), rows(), SumAbove(9.0)
    call = partial(CAPTURED[name], model, x, objective, **options)
    call()
    found, replay = gpu.capture(call)
    replay()
    first = found.x_adv.clone()
    replay()
    assert not torch.equal(found.x_adv, first)
    assert torch.allclose(found.value, objective(model(found.x_adv)), atol=1e-5)
    assert found.value.mean() > objective(model(x)).mean()


@pytest.mark.parametrize("case", ["sum", "choice", "grid"])
def test_auto_on_the_whole_loop(gpu, case):
    objective = ChoiceCost(torch.rand(ROWS, 3).cuda()) if case == "choice" else SumAbove(0.3)
    width = 3 if case == "grid" else WIDTH
    model = mlp(width, 8, 3).cuda()
    found = assert_replays(gpu, AUTO, model, objective, width=width, backend="native")
    assert found.kernel == "loop"


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
class TestRefusals:
    def refused(self, gpu, attack, message, x=None, objective=None, **options):
        case = network(), rows() if x is None else x, objective or SumAbove(0.0)
        with pytest.raises(InputError, match=message):
            gpu.capture(lambda: attack(*case, **options))

    @pytest.mark.parametrize("name", REFUSED)
    def test_searches_over_budgets(self, gpu, name):
        self.refused(gpu, REFUSED[name], f"cannot capture {name}", threat=Threat(eps=0.5))

    def test_auto_off_the_whole_loop(self, gpu):
        objective = Foreign(SumAbove(0.0))
        self.refused(gpu, AUTO, "only on the whole-loop kernel", objective=objective, eps=0.5)

    def test_spsa_under_a_random_threat(self, gpu):
        options = {"eps": 0.5, "threat": faded(), "generator": gpu.generator}
        self.refused(gpu, attacks.spsa, "share their draws", **options)

    @pytest.mark.parametrize("name", ["random_sign", "pgd", "spsa", "auto"])
    def test_a_generator_on_the_host(self, gpu, name):
        attack = CAPTURED.get(name, AUTO)
        self.refused(gpu, attack, "give a CUDA generator", eps=0.5, generator=torch.Generator())

    def test_arrays_on_the_host(self, gpu):
        self.refused(gpu, attacks.fgsm, "x must be a tensor", x=rows().cpu().numpy(), eps=0.5)
        self.refused(gpu, attacks.fgsm, "eps must be a number or", eps=torch.ones(WIDTH))


@pytest.mark.parametrize("name", ["pgd", "mi_fgsm", "universal"])
def test_outside_a_graph_no_step_waits(pretended, name):
    case, counts = (network(), rows(), SumAbove(0.0)), []
    for steps in (1, 3):
        pretended.waits.clear()
        CAPTURED[name](*case, eps=0.5, steps=steps)
        counts.append(len(pretended.waits))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    "waits",
    [
        lambda x: bool(x.any()),
        lambda x: float(x.sum()),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 2]],
        lambda x: x.cpu(),
        lambda x: x.new_tensor(1.0),
        lambda x: torch.ones(1).to(x),
    ],
)
def test_the_pretended_gpu_notices_a_wait(pretended, waits):
    x = rows()
    with pytest.raises(CaptureError):
        pretended.capture(lambda: waits(x))


def test_the_pretended_gpu_keeps_devices_apart(pretended):
    with pytest.raises(RuntimeError, match="both"):
        rows() + torch.ones(WIDTH)
    with pytest.raises(RuntimeError, match="generator on cpu"):
        torch.rand(1, device="cuda", generator=torch.Generator())
