"""Studies whose axes are attackers: the one that is met, and the one that is trained against."""

from dataclasses import dataclass

import pytest
import torch

from advmimo import InputError
from advmimo.experiments import parse_study, run_sweep
from advmimo.io import load_checkpoint, save_checkpoint
from advmimo.settings import setting
from advmimo.threats import Baseband, Rayleigh, Threat
from tests.defenses.test_threats import Receiver


@dataclass(frozen=True, kw_only=True)
class Heard(Receiver):
    threat: str = setting("digital", "Or air.", threat=True, choices=("digital", "air"))
    fading: bool = setting(False, "In the air.", threat=True, needs=("threat", ["air"]))

    @property
    def threat_model(self):
        return Baseband(Rayleigh() if self.fading else ()) if self.threat == "air" else Threat()


HEAD = f'task = "{__name__}:Heard"\ntraining_steps = 2\nsamples = 8\nattack = "fgsm"\n'


def test_what_one_attacker_lacks_is_dropped_and_merged():
    study = parse_study(
        """
        task = "beam"
        defense = ["none", "adversarial"]
        training_threat = ["digital", "Over_the_air"]
        training_knowledge = "no_phase"
        threat = ["digital", "over_the_air"]
        knowledge = ["full", "no_phase"]
        perturbation = "separate"
        """
    )
    trained = [{}, {"threat": "digital"}, {"knowledge": "no_phase", "threat": "over_the_air"}]
    met = [{"perturbation": "separate", "threat": "digital"}]
    met += [{"knowledge": each, "threat": "over_the_air"} for each in ("full", "no_phase")]
    pairs = [(point.model.against, point.settings) for point in study.points]
    assert pairs == [(one, other) for one in trained for other in met]


@pytest.mark.parametrize(
    "lines",
    [
        'knowledge = "no_user"',
        'training_threat = "over_the_air"',
        'defense = "adversarial"\nthreat = "over_the_air"\ntraining_knowledge = "no_user"',
    ],
)
def test_what_every_attacker_lacks_is_refused(lines):
    with pytest.raises(InputError, match="applies to none"):
        parse_study(f'task = "beam"\n{lines}')


def test_each_model_is_trained_once_for_all_attackers(tmp_path):
    text = HEAD + 'defense = ["none", "adversarial"]\ntraining_threat = ["digital", "air"]\n'
    text += 'threat = ["digital", "air"]\nfading = true\neps = [0.2, "-20dB"]\n'
    results = run_sweep(parse_study(text), tmp_path, workers=1)
    rows = results["rows"]
    assert not results["failures"]
    met = [("digital", 0.2), ("air", 0.2), ("air", pytest.approx(0.1))]
    assert [(row["threat"], row["eps"]) for row in rows] == met * 3
    assert [row["training_threat"] for row in rows[::3]] == [None, "digital", "air"]
    assert [row["norm"] for row in rows[:3]] == ["linf", "l2", "l2"]
    assert [row["fading"] for row in rows[:3]] == [None, True, True]
    files = [tmp_path / row["checkpoint"] for row in rows[::3]]
    assert sorted(files) == sorted((tmp_path / "models").glob("*.safetensors"))
    infos = [load_checkpoint(file).info.get("trained_against") for file in files]
    assert infos == [None, None, {"threat": "air"}]
    assert run_sweep(parse_study(text), tmp_path, workers=1)["rows"] == rows


def test_a_file_is_fine_tuned_once_and_a_budget_that_suits_nobody_fails(tmp_path):
    network = Heard().new_network(torch.Generator(), False)
    save_checkpoint(tmp_path / "m.safetensors", network, input_shape=(2, 4))
    text = HEAD + 'model = "m.safetensors"\nfine_tune = true\nthreat = ["digital", "air"]\n'
    results = run_sweep(parse_study(text + 'eps = [1, "5m"]', tmp_path), tmp_path / "o", workers=1)
    assert len(results["rows"]) == len(results["failures"]) == 2
    assert len({row["checkpoint"] for row in results["rows"]}) == 1
