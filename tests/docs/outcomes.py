"""What must hold of any command's table and files, whatever its options are."""

import csv
from pathlib import Path

from advmimo.experiments import load_results
from advmimo.io import load_checkpoint
from advmimo.tasks import beam, power
from tests.docs.shrinking import DROPS

# The keys of which a table shows the first that it has: its scale, digits and sign as a harm.
_MAIN_FIGURES = {
    "sum_se_floor": (1, 2, -1),
    "success_rate": (100, 1, 1),
    "rate_ratio": (100, 1, -1),
    "power_lost_db": (1, 2, 1),
    "accuracy": (100, 1, -1),
    "nmse_db": (1, 2, 1),
}
_PROVEN_BELOW = {"sum_se_floor": "sum_se", "expected_rate_ratio_floor": "rate_ratio"}
_DEFENCES = {
    "adversarial": "AdversarialTraining",
    "certified": "CertifiedTraining",
    "dp": "DifferentialPrivacy",
    "smoothing": "Smoothing",
}


def check(outcome):
    _CHECKS[outcome.words[1]](outcome)


def _evaluation(outcome):
    rows, lines = outcome.rows, [line.split() for line in outcome.printed.splitlines()]
    assert len({row["eps"] for row in rows}) == max(len(outcome.values("--eps")), 1)
    key = next(key for key in _MAIN_FIGURES if rows[0].get(key) is not None)
    scale, digits, sign = _MAIN_FIGURES[key]
    for row in rows:
        cells = {f"{row['eps']:.3g}", f"{scale * row[key]:.{digits}f}"}
        cells |= {row["attack"]} if outcome.words[1] == "attack" else set()
        assert any(cells <= set(line) for line in lines), f"no line has {cells}"
        assert row.get("success_rate", 0) + row.get("certified_rate", 0) <= 1 + 1e-9
        assert all(
            row[floor] <= row[found] for floor, found in _PROVEN_BELOW.items() if floor in row
        )
    harms = {(row["attack"], row["eps"]): sign * row[key] for row in rows}
    for (attack, eps), harm in harms.items():
        if attack in ("pgd", "auto"):
            assert harm >= harms.get(("random_sign", eps), harm)
    for out in outcome.values("--report"):
        stored = _report(out)["rows"]
        assert [row[key] for row in stored] == [row[key] for row in rows]


def _report(out):
    """Checks a report's files against each other, and gives its results."""
    page, folder = Path(out, "report.html"), Path(out)
    if folder.suffix == ".html":
        page, folder = folder, Path(f"{folder.stem}_files")
    results = load_results(folder)
    with (folder / "results.csv").open(encoding="utf-8-sig") as table:
        assert len(list(csv.DictReader(table))) == len(results["rows"])
    figures = {file.stem for file in folder.glob("figures/*.png")}
    assert figures == {file.stem for file in folder.glob("figures/*.pdf")}
    assert 0 < len(figures) == page.read_text("utf-8").count("<img")
    return results


def _sweep(outcome):
    results = _report(outcome.values("--out")[-1])
    assert not results["failures"]
    if outcome.words[1] == "reproduce":
        assert {claim["verdict"] for claim in results["claims"]} - {"not run"}


def _checkpoint(outcome):
    info = load_checkpoint(outcome.values("--out")[-1]).info
    assert [info["task"]] == (outcome.values("--task") or ["power"])
    defences = {each.partition("(")[0] for each in info["defenses"]}
    assert defences == {_DEFENCES[name] for name in outcome.values("--defense")}
    assert info["fine_tuned"] == ("--fine-tune" in outcome.words)
    assert bool(info["privacy"]) == ("--privacy-eps" in outcome.words)


def _dataset(outcome):
    drops = power.load_dataset(outcome.values("--out")[-1])
    assert len(drops) == DROPS
    assert drops.has_gains == ("--keep-gains" in outcome.words)
    assert (drops.powers_mw("mr").sum(-1) <= 500.01).all()


def _scenario(outcome):
    rays = beam.load_scenario(outcome.values("--out")[-1]).rays
    assert f"holds {len(rays.users)} users" in outcome.printed


_CHECKS = {
    "attack": _evaluation,
    "certify": _evaluation,
    "train": _checkpoint,
    "simulate": _dataset,
    "trace": _scenario,
    "sweep": _sweep,
    "reproduce": _sweep,
    "report": lambda outcome: _report(outcome.words[2]),
    "info": lambda outcome: None,  # it has no table of results, and writes no file
}
