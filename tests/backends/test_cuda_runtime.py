"""What only a real GPU can show: streams, graphs, waits, and the rest of the library on it."""

import json

import pytest
import torch

from advmimo import InputError, attacks
from advmimo.experiments import TrainingRun, train_model
from advmimo.io import load_model
from advmimo.objectives import ChoiceCost, SumAbove
from advmimo.tasks import power
from advmimo.threats import Threat
from advmimo_cli.main import main
from tests.support import Foreign, mlp, seeded

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["loop", "step"])
def run(request):
    """An attack on the GPU, through one of the kernels."""
    models = [mlp(40, 64, 32, 6).cuda(), mlp(40, 300, 6).cuda()]
    objectives = [SumAbove(0.1, slice(0, 5)), ChoiceCost(torch.rand(1, 6).cuda(), 0.5)]
    if request.param == "step":
        objectives = list(map(Foreign, objectives))

    def attack(x):
        options = {"eps": 0.2, "bounds": (-50, 50), "early_stop": True}
        result = attacks.mi_fgsm(models, x, objectives, **options)
        assert (result.backend, result.kernel) == ("cuda", request.param)
        return result

    attack(torch.zeros(500, 40, device="cuda"))
    return attack


def assert_same(result, expected):
    for name in ("x_adv", "value", "success", "broken"):
        torch.testing.assert_close(getattr(result, name), getattr(expected, name))


def test_runs_on_the_current_stream(run):
    x, stream = torch.randn(500, 40, device="cuda"), torch.cuda.Stream()
    expected = run(x)
    torch.cuda.synchronize()
    # A launch on the default stream would be stuck behind this, and leave its result unwritten.
    torch.cuda._sleep(2_000_000_000)
    with torch.cuda.stream(stream):
        early = run(x).x_adv.clone()
    torch.cuda.synchronize()
    assert torch.equal(early, expected.x_adv)


def test_a_captured_graph_follows_its_input(run):
    x, graph, warm_up = (
        torch.randn(500, 40, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        run(x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = run(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_same(captured, run(x))


def test_a_schedule_on_the_host_is_captured():
    model, x = mlp(40, 64, 6).cuda(), torch.randn(500, 40, device="cuda")
    options = {"eps": 0.2, "threat": Threat(norm="l2", fixed_norm=True), "steps": 5}
    expected, graph = attacks.pgd(model, x, SumAbove(0.1), **options), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = attacks.pgd(model, x, SumAbove(0.1), **options)
    graph.replay()
    assert captured.kernel == "loop"
    assert_same(captured, expected)


def test_nan_is_found(run):
    x = torch.randn(500, 40, device="cuda")
    x[499, 39] = torch.nan
    with pytest.raises(InputError, match="x holds NaN"):
        run(x)


def test_the_host_does_not_wait_for_the_whole_loop():
    model, x = mlp(40, 300, 6).cuda(), torch.randn(500, 40, device="cuda")
    assert attacks.pgd(model, x, SumAbove(0.0), eps=0.1, steps=50_000).kernel == "loop"
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_the_step_kernel_waits_only_before_its_first_step():
    model, x = mlp(40, 6).cuda(), torch.randn(500, 40, device="cuda")

    def forbid_waits(inputs):
        torch.cuda.set_sync_debug_mode("error")
        return model(inputs)

    try:
        result = attacks.mi_fgsm(forbid_waits, x, SumAbove(0.0), eps=0.1, early_stop=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.kernel == "step"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device():
    model, x = mlp(6, 8, 2), torch.randn(9, 6)
    expected = attacks.pgd(model, x, SumAbove(0.0), eps=0.1).x_adv
    result = attacks.pgd(model.to("cuda:1"), x.to("cuda:1"), SumAbove(0.0), eps=0.1)
    assert (result.kernel, result.x_adv.device.index, torch.cuda.current_device()) == ("loop", 1, 0)
    assert torch.allclose(result.x_adv.cpu(), expected)


@pytest.mark.parametrize("precoder", ["mr", "mmmse"])
def test_simulator_agrees_with_the_cpu(precoder):
    positions = power.draw_positions(power.System(), 2, seeded())
    on_gpu = power.optimal_powers(positions.cuda(), precoder, 2000)
    assert on_gpu.is_cuda
    assert torch.allclose(on_gpu.cpu(), power.optimal_powers(positions, precoder, 2000), rtol=0.06)


def test_training(tmp_path):
    task = power.PowerTask(arch="model1", precoder="mmmse", cells=2, users=2, antennas=4)
    run = TrainingRun(samples=400, recipe={"steps": 500, "batch_size": 128}, device="cuda")
    train_model(task, run, tmp_path / "m.safetensors")
    unseen = power.simulate(100, system=task.settings.system, seed=1)
    optimum, x = (
        unseen.powers_mw("mmmse"),
        power.to_inputs(unseen.positions_m, task.settings.system),
    )
    outputs = load_model(tmp_path / "m.safetensors")(x)[..., :2]
    assert (outputs - optimum).square().mean() < 0.5 * optimum.var()


def test_command_gives_the_cpus_rates(capsys):
    rows = {}
    for device in ("cpu", "cuda"):
        assert main(["attack", "--device", device, "--json"]) == 0
        rows[device] = json.loads(capsys.readouterr().out)["rows"]
    for on_cpu, on_gpu in zip(rows["cpu"], rows["cuda"], strict=True):
        assert (on_gpu["backend"], on_gpu["kernel"]) == ("cuda", "loop")
        assert on_gpu["success_rate"] == pytest.approx(on_cpu["success_rate"], abs=0.01)
