"""A user's classifier and arrays, against closed forms: a linear model's margins are exact."""

import csv
import re
import warnings

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from safetensors.numpy import load_file
from torch import nn

from advmimo import attacks
from advmimo.errors import InputError, InputWarning
from advmimo.experiments import TrainingRun, evaluate, train_model
from advmimo.experiments.sweeps.study import parse_study
from advmimo.io import save_checkpoint
from advmimo.objectives import Margin
from advmimo.tasks.classify import ClassifyTask
from advmimo.tasks.protocol import Sampling

NAMES = np.array(["8psk", "bpsk", "fm", "qpsk"])
ROWS, LENGTH = 120, 6
RNG = np.random.default_rng(0)
CENTRES = RNG.normal(size=(4, 2, LENGTH))
LABELS = np.arange(ROWS) // 30  # Sorted, as RadioML's are.
SNR = np.arange(ROWS) % 3 * 10
# Rows of very different powers.
X = np.float32(
    (CENTRES[LABELS] + RNG.normal(size=(ROWS, 2, LENGTH))) * 10 ** (SNR / 10)[:, None, None]
)


def linear(weight=CENTRES):
    layer = nn.Linear(weight[0].size, len(weight), bias=False)
    layer.weight.data = torch.tensor(weight, dtype=torch.float32).flatten(1)
    return layer


def classifier(*head):
    return nn.Sequential(nn.Flatten(), linear(), *head)


def survivors(budgets, dual):
    """Bool `[rows]`: no rival gains its lag within each row's budget, by the dual norm."""
    leads = CENTRES.reshape(4, -1)[LABELS][:, None] - CENTRES.reshape(4, -1)
    lags = np.einsum("ncd,nd->nc", leads, X.reshape(ROWS, -1))
    return (lags >= np.reshape(budgets, (-1, 1)) * np.linalg.norm(leads, dual, axis=2)).all(1)


RIGHT = survivors(0, 1)
RMS = np.sqrt(np.mean(np.square(X, dtype=float), (1, 2)))


@pytest.fixture
def attack(run):
    """The command, on `classifier()` and a file with X and its labels in every form."""
    np.savez("set.npz", X=X, y=LABELS, snr=SNR, names=NAMES[LABELS], hot=np.eye(4)[LABELS])
    save_checkpoint("model.safetensors", classifier(nn.Softmax(1)), {}, input_shape=(2, LENGTH))

    def command(more="--json", labels="set.npz:y", x="set.npz:X", verb="attack", status=0):
        line = f"{verb} --task classify --model model.safetensors --data {x} --data {labels}"
        attacks = " --attack fgsm" * (verb == "attack" and "--attack" not in more)
        return run(f"{line}{attacks} {more}", status)

    return command


def scored(model, x, labels, **settings):
    np.savez("live.npz", x=x, y=labels)
    task = ClassifyTask(data=["live.npz:x", "live.npz:y"], **settings)
    return evaluate(task, model, [("pgd", attacks.PGD(eps=0.5, steps=5))]).rows[0]


@pytest.mark.parametrize(
    ("options", "budgets", "dual"),
    [
        ("--eps 2", 2, 1),
        ("--eps -12dB", RMS * 10**-0.6, 1),
        ("--eps -12dB --norm l2", RMS * 10**-0.6 * (2 * LENGTH) ** 0.5, 2),
    ],
)
def test_the_accuracy_is_the_exact_one(attack, options, budgets, dual):
    (row,) = attack(f"{options} --attack auto --by snr --json")["rows"]
    left = survivors(budgets, dual)
    assert 0.1 < left.mean() < RIGHT.mean() - 0.1
    assert (row["accuracy"], row["clean_accuracy"]) == pytest.approx((left.mean(), RIGHT.mean()))
    assert row["accuracy_low"] < row["accuracy"] < row["accuracy_high"]
    assert (row["grouping_by_group"], row["samples_by_group"]) == ([0, 10, 20], [40] * 3)
    assert row["accuracy_by_group"] == pytest.approx([left[s == SNR].mean() for s in (0, 10, 20)])
    assert row.get("eps_db") == (-12 if "dB" in options else None)
    assert row["noise_accuracy"] > row["accuracy"]
    assert row["accuracy"] < row["top3"] < row["clean_top3"]


@pytest.mark.parametrize("search", ["--attack auto", "--attack pgd --early-stop"])
def test_a_search_that_stops_at_a_wrong_class_presses_on_for_top_k(attack, search):
    options = "--top-k 2 --eps -12dB --json"
    (plain,) = attack(f"{options} --attack pgd")["rows"]
    (row,) = attack(f"{options} {search} --save found.safetensors")["rows"]
    saved = load_file("found.safetensors")
    scores = saved["x_adv"][0].reshape(ROWS, -1) @ CENTRES.reshape(4, -1).T
    ranks = (np.argsort(-scores) == saved["target"][:, None]).argmax(1)
    assert (row["accuracy"], row["top2"]) == pytest.approx((np.mean(ranks < 1), np.mean(ranks < 2)))
    assert row["top2"] < plain["top2"]
    moved = np.abs(saved["x_adv"][0] - saved["x"]).max((1, 2))
    assert (moved <= 10**-0.6 * RMS[saved["row"]] * (1 + 1e-5)).all()


def test_top_k_is_not_trapped_between_its_neighbours():
    """Classes in a row, as beams are: the third best is now on one side, now on the other."""
    model, places = nn.Linear(1, 21), torch.arange(21.0)
    model.weight.data, model.bias.data = 2 * places[:, None], -(places**2)
    x = np.linspace(8, 12, 40, dtype=np.float32)[:, None]
    task = ClassifyTask(data=(x, x.round()), first_label=0)
    assert evaluate(task, model, [("auto", attacks.Auto(eps=3))]).rows[0]["top3"] == 0


def test_json_says_what_eps_is_a_multiple_of(attack):
    assert attack("--eps -20dB --json")["settings"]["eps_unit"] == "each sample's RMS"
    assert "eps_unit" not in attack("--eps 0.1 --json")["settings"]


class OwnAttack:
    def __init__(self, eps):
        self.eps = eps

    def __call__(self, model, x, objective):
        return attacks.fgsm(model, x, objective, eps=self.eps)


def test_an_attack_of_ones_own_or_with_bounds_takes_a_bare_budget():
    task = ClassifyTask(data=(X, LABELS))
    tried = [OwnAttack(2.0), attacks.FGSM(eps=2.0, bounds=(-1e6, 1e6)), attacks.FGSM(eps=2.0)]
    rows = evaluate(task, classifier(), [("each", each) for each in tried]).rows
    assert len({(row["accuracy"], row["top3"]) for row in rows}) == 1


def test_a_budget_in_db_never_turns_into_input_units():
    task, x, aim = ClassifyTask(data=(X, LABELS)), torch.from_numpy(X), Margin(LABELS)
    half = task.threat_model.parse("-20dB") / 2
    found = attacks.fgsm(classifier(), x, aim, eps=half, threat=task.threat_model)
    np.testing.assert_allclose((found.x_adv - x).abs().amax((1, 2)), 0.05 * RMS, rtol=1e-4)
    with pytest.raises(InputError, match=r"threat=task.threat_model"):
        attacks.fgsm(classifier(), x, aim, eps=2 * half)
    with pytest.raises(InputError, match=r"step_size .* bare number"):
        attacks.pgd(classifier(), x, aim, eps=half, step_size=half / 4, threat=task.threat_model)
    with pytest.raises(InputError, match="needs a built-in attack"):
        evaluate(task, classifier(), [("own", half, OwnAttack(half))])


def test_a_certificate_meets_the_exact_accuracy(attack):
    (row,) = attack("--eps -12dB --json", verb="certify")["rows"]
    exact = survivors(RMS * 10**-0.6, 1).mean()
    assert (row["certified_rate"], row["accuracy"]) == pytest.approx((exact, exact))
    assert exact < row["top3"] < row["clean_top3"]


def test_one_search_answers_for_smaller_budgets_in_db(attack):
    rows = attack("--eps -18dB --eps -12dB --attack min_eps --json")["rows"]
    exact = [survivors(RMS * 10 ** (db / 20), 1).mean() for db in (-18, -12)]
    assert [row["accuracy"] for row in rows] == pytest.approx(exact, abs=0.02)


def test_top_k_counts_the_rank_of_the_label(attack):
    scores = X.reshape(ROWS, -1) @ CENTRES.reshape(4, -1).T
    among = (np.argsort(-scores)[:, :2] == LABELS[:, None]).any(1)
    (row,) = attack("--top-k 2 --eps 0 --json")["rows"]
    assert (row["top2"], row["clean_top2"]) == pytest.approx((among.mean(), among.mean()))


def test_labels_in_any_form_give_one_result(attack):
    scipy.io.savemat("set.mat", {"X": X.transpose(1, 2, 0), "y": LABELS + 1.0})
    with h5py.File("set.h5", "w") as file:
        file["iq"], file["y"] = X[:, 0] + 1j * X[:, 1], np.array([2, 4, 16, 64])[LABELS]
    np.save("backwards.npy", NAMES[::-1][LABELS])
    results = [
        attack(),
        attack(labels="set.npz:names"),
        attack(labels="set.npz:hot"),
        attack(x="set.mat:X", labels="set.mat:y"),
        attack("--classes 2,4,16,64 --json", x="set.h5:iq", labels="set.h5:y"),
        attack("--classes qpsk,fm,bpsk,8psk --json", labels="backwards.npy"),
    ]
    assert all(each["rows"] == results[0]["rows"] for each in results)


@pytest.mark.parametrize("first", [0, 1])
def test_the_model_tells_where_labels_start_if_their_range_does_not(attack, first):
    middle = (LABELS == 1) | (LABELS == 2) if not first else LABELS < 3
    np.savez("some.npz", X=X[middle], y=LABELS[middle] + first)
    found = attack(x="some.npz:X", labels="some.npz:y")
    assert found["settings"]["first_label"] == first
    assert found["rows"][0]["clean_accuracy"] == pytest.approx(RIGHT[middle].mean())


@pytest.mark.parametrize(
    ("x", "labels", "options", "message"),
    [
        (X, LABELS + 5, "", "4 classes, 0 to 3 or 1 to 4.*from 5 to 8.*--first-label 5"),
        (X, LABELS * 2, "", "from 0 to 6.*--classes"),
        (X, np.arange(ROWS), "", "120 values"),
        (X, np.arange(ROWS) % 3 + 1, "", "--first-label 0 or --first-label 1"),
        (X, LABELS + 1, "--first-label 0", "labels 0, 1, 2, 3, but .* also has 4; see --first-l"),
        (X, LABELS / 2, "", "sample 31 .* 0.5.*--task regress"),
        (X, NAMES[::-1][LABELS], "", "sorted order.*--classes.*qpsk,fm,bpsk,8psk"),
        (X, NAMES[LABELS // 2], "", "4 classes, but .* 2 names.*--classes"),
        (X, LABELS, "--classes a,b,c", "4 classes, but --classes has 3"),
        (X, np.eye(5)[LABELS], "", "4 classes, but .* 5 numbers"),
        (X, np.eye(4)[LABELS] / 2, "", "not one-hot"),
        (X, LABELS[1:], "", "120 samples.*\\[119\\]"),
        (X.transpose(0, 2, 1), LABELS, "", r"shape \[2, 6\], but .* \[6, 2\].*--iq first"),
        (X.swapaxes(1, 2).reshape(ROWS, -1), LABELS, "", r"order \[6, 2\].*--shape 2,6"),
        (X[..., 1:], LABELS, "", r"\[2, 6\], but .* \[2, 5\].*FILE:NAME"),
        (X, LABELS, "--shape 3,5", "15 numbers, but an input has 12"),
        (np.where(SNR[:, None, None], X, np.nan), LABELS, "", "holds NaN"),
        (X, LABELS, "--eps -20dB --eps 0.1", "dB"),
        (X, LABELS, "--threat rayleigh --time-axis 5", "give --time-axis 1"),
        (X, LABELS, "--eps 1m", "unit"),
        (X, LABELS, "--eps -20", "write -20dB"),
        (X, LABELS, "--by snr", "snr"),
    ],
)
def test_a_misfit_is_named_with_its_remedy(attack, x, labels, options, message):
    np.savez("odd.npz", X=x, y=labels)
    error = attack(options, "odd.npz:y", "odd.npz:X", status=1)
    assert re.search(message, " ".join(error.split()))


def test_flat_samples_take_the_shape_that_the_file_states(attack, run):
    np.save("flat.npy", X.reshape(ROWS, -1))
    found = attack(x="flat.npy")
    assert (found["rows"], found["settings"]["shape"]) == (attack()["rows"], "2,6")
    assert "set.npz:NAME; it has X, y" in run("attack --task classify --data set.npz", 1)


def test_the_default_network_is_not_set_beside_another_architecture():
    task = ClassifyTask(data=(X, LABELS), split="random")
    default = task.training_setup.new_network(torch.Generator(), False)
    assert task.model_source.has_default_beside(default)
    assert not task.model_source.has_default_beside(classifier())


class Stranger(nn.Module):
    """One output, with no axis, and so sure that its sigmoid rounds to 0 or 1."""

    def __init__(self, head):
        super().__init__()
        self.dense, self.head = linear(50 * (CENTRES[1:2] - CENTRES[:1])), head

    def forward(self, x):
        return self.head(self.dense(x.flatten(1))).squeeze()


@pytest.mark.parametrize("head", [nn.Identity(), torch.sigmoid])
def test_a_single_output_stands_for_two_classes(run, head):
    x, labels = X[:60], LABELS[:60]
    weight = (CENTRES[1] - CENTRES[0]).ravel()
    leads = x.reshape(60, -1) @ weight * (2 * labels - 1)
    row = scored(Stranger(head), x, labels)
    assert row["clean_accuracy"] == pytest.approx(np.mean(leads > 0))
    assert row["accuracy"] == pytest.approx(np.mean(leads > 0.5 * np.abs(weight).sum()))
    assert row["accuracy"] < row["clean_accuracy"]


class OfComplex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(CENTRES[:, 0] - 1j * CENTRES[:, 1]).cfloat().T)

    def forward(self, x):
        return (x @ self.weight).real


def test_complex_samples_take_the_one_layout_that_fits(run):
    signals, expected = X[:, 0] + 1j * X[:, 1], scored(classifier(), X, LABELS)["accuracy"]
    assert scored(OfComplex(), signals, LABELS)["accuracy"] == expected
    assert scored(linear(), signals, LABELS, iq="stacked")["accuracy"] == expected
    turned = linear(CENTRES.transpose(0, 2, 1))
    assert scored(turned, signals, LABELS, iq="interleaved")["accuracy"] == expected
    for model in linear(), turned, classifier():
        assert scored(model, signals, LABELS)["accuracy"] == expected
    with pytest.raises(InputError, match="--iq stacked or --iq interleaved"):
        scored(linear(0 * CENTRES), signals, LABELS)


def test_a_study_takes_inputs_and_labels_as_a_flat_pair():
    flat, nested = (
        parse_study(f'task = "classify"\ndata = {data}') for data in (["x", "y"], [["x", "y"]])
    )
    assert flat.points == nested.points


def test_what_is_no_array_and_no_score_is_named():
    with pytest.raises(InputError, match="or an array, not a TensorDataset"):
        ClassifyTask(data=torch.utils.data.TensorDataset(torch.ones(3)))
    with pytest.raises(InputError, match=r"^the model's output is of type tuple"):
        ClassifyTask(data=(X, LABELS)).fitted_to(nn.LSTM(LENGTH, 4), ())


METRES = np.random.default_rng(1).uniform(0, 100, (ROWS, 2))
DEGREES = np.add(METRES / 111_000, [33.42, -111.93])


def attack_on_positions(x, **settings):
    task = ClassifyTask(data=(x, LABELS), **settings)
    evaluate(task, linear(np.ones((4, 2))), [("fgsm", attacks.FGSM(eps=1e-6))])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (DEGREES, r"input 1 varies by only 0.0002\d about 33.42, .* steps of 3.8e-06"),
        (
            np.add(METRES, [0, 3.7e6]),
            r"input 2 varies by only \d\d about 3.7e\+06, .* steps of 0.25",
        ),
    ],
)
def test_raw_coordinates_are_warned_of(x, message):
    with pytest.warns(InputWarning, match=message):
        attack_on_positions(x)
    with pytest.warns(InputWarning, match=message):
        train_model(ClassifyTask(data=(x, LABELS)), TrainingRun(recipe={"steps": 1}))


def test_metres_constants_and_a_stated_offset_are_not_warned_of():
    with warnings.catch_warnings(action="error", category=InputWarning):
        attack_on_positions(METRES)
        attack_on_positions(np.add(METRES * [1, 0], [0, 28e9]))
        attack_on_positions(METRES / 1e6 + 0.5)
        attack_on_positions(DEGREES, offset=0)


def test_rows_are_drawn_from_the_whole_of_a_sorted_file(attack):
    def drawn(**settings):
        task = ClassifyTask(data=["set.npz:X", "set.npz:y"], **settings)
        return task.test_set(classifier(), Sampling(30)).rows.tolist()

    assert set(LABELS[drawn()]) == {0, 1, 2, 3}
    assert drawn(take="first") == list(range(30))


def test_a_transmitter_does_less_the_less_it_knows(attack):
    known, turned = (
        attack(f"--threat {threat} --eps -6dB --attack pgd --steps 10 --json")["rows"][0]
        for threat in ("synchronous", "rayleigh --taps-db 0,-3")
    )
    exact = survivors(RMS * 10**-0.3 * (2 * LENGTH) ** 0.5, 2).mean()
    assert exact <= known["accuracy"] < exact + 0.1
    assert known["accuracy"] + 0.2 < turned["accuracy"]
    assert known["accuracy"] + 0.2 < known["noise_accuracy"]


def test_the_screen_has_noise_and_groups_within_80_columns(attack):
    budgets = " ".join(f"--eps {db}dB" for db in (-30, -20, -12, -6))
    lines = attack(f"{budgets} --by class", labels="set.npz:names").splitlines()
    assert max(map(len, lines)) <= 80
    assert sum(line.startswith("noise ") for line in lines) == 4
    (fm,) = (line.split() for line in lines if line.startswith("fm "))
    assert fm[1:3] == ["30", f"{100 * RIGHT[LABELS == 2].mean():.1f}"]
    assert "no better" not in " ".join(lines)
    np.save("shifted.npy", np.eye(4)[(LABELS + 1) % 4])
    assert "no better than always" in attack("", labels="shifted.npy")


@pytest.mark.slow
def test_a_report_draws_the_groups_and_names_the_noise(attack, tmp_path):
    attack("--eps -20dB --eps -12dB --by snr --report out --save found.safetensors")
    assert "With noise of the same size" in (tmp_path / "out/report.html").read_text()
    assert (tmp_path / "out/figures/accuracy_by_group.png").exists()
    with (tmp_path / "out/results.csv").open() as file:
        assert next(csv.DictReader(file))["samples_by_group_3"] == "40"
    saved = load_file("found.safetensors")
    assert np.array_equal(saved["x"], X[saved["row"]])
    moved = np.abs(saved["x_adv"][0] - saved["x"]).max((1, 2))
    np.testing.assert_allclose(moved, 0.1 * RMS[saved["row"]], rtol=1e-4)


@pytest.mark.slow
def test_the_drone_network_meets_a_grid_search(run, reference_data):
    folder = reference_data / "networks/drone"
    table = folder / "scenario23_pos_beam_test.csv"
    rows = run(
        f"attack --task classify --model {folder}/2-layer_nn_beam_pred --samples 100 --take first "
        "--model-class tests.io.test_state_dicts:Drone "
        f"--data {table}:unit2_pos --data {table}:unit1_beam "
        "--eps 0.001 --eps 0.003 --eps 0.01 --eps 0.03 --attack auto --json"
    )["rows"]
    assert [row["accuracy"] for row in rows] == [0.5, 0.46, 0.24, 0.03]
    assert rows[0]["clean_accuracy"] == 0.54
