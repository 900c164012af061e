"""An evaluation of the beam task, in words and a table."""

from collections.abc import Sequence
from itertools import groupby

from advmimo.results.rows import Row, Summary
from advmimo.tasks.beam.users import Users
from advmimo.tasks.stuck import with_stuck_column, without_column

_MSE_HEADER = "MSE\n× 1000"
_TOP3_HEADER = "top-3\n%"
_HEADERS = (
    "attack",
    "eps",
    "dB to\nsignal",
    "dB to\nnoise",
    _MSE_HEADER,
    "top-1\n%",
    _TOP3_HEADER,
    "rate",
    "% of\ngenie",
    "eff.\nrate",
)
_FLOOR_HEADERS = (
    *_HEADERS[1:4],
    "clean",
    "attacked",
    "proven\nfloor",
    "beams proven\nfixed, %",
    "beams left,\nmedian",
)
_SPLITS = {"area": "two held-out strips", "all": "all users"}


def summarise(users: Users, rows: Sequence[Row]) -> Summary:
    facts, settings, rays = rows[0], users.settings, users.scenario.rays
    split = _SPLITS.get(settings.split, "a random fifth")
    above = [
        f"{users.scenario.name}: {rays.carrier_hz / 1e9:g} GHz, {settings.beams} beams, base "
        f"station{'s' * (users.stations > 1)} {', '.join(map(str, rays.base_stations))}.",
        f"{facts['users_without_path']:,} of {facts['users']:,} users left out: no path.",
        f"The attacks are on {facts['samples']:,} test users, from {split}.",
    ]
    if "rate_floor" in facts:
        note = "Rates are in % of the genie's. The worst case lies between floor and attacked."
        floors = Summary(above, _FLOOR_HEADERS, [list(map(_floor, rows))], [note])
        return with_stuck_column(floors, rows)
    sections = [
        [[row["attack"], *_budget(row), *_figures(row, "")] for row in same]
        for _, same in groupby(rows, lambda row: row["eps"])
    ]
    genie = f"{facts['genie_rate']:.2f}"
    constant = [
        _mse(facts["constant_mse"]),
        f"{100 * facts['constant_top1']:.1f}",
        "",
        f"{facts['constant_rate']:.2f}",
        f"{100 * facts['constant_rate_ratio']:.1f}",
        f"{facts['constant_rate']:.2f}",
    ]
    baselines = {
        "no attack": _figures(facts, "clean_"),
        **({"undefended": _figures(facts, "undefended_")} if "undefended_rate" in facts else {}),
        "genie": ["", "", "", genie, "100.0", genie],
        "exhaustive": ["", "", "", genie, "100.0", f"{facts['exhaustive_effective_rate']:.2f}"],
        "constant beam": constant,
    }
    sections.append([[name, "", "", "", *figures] for name, figures in baselines.items()])
    below = [
        f"Rates are in bit/s/Hz; effective ones allow for pilots at {settings.speed_mph:g} mph.",
        "Each attack has several aims; a user is scored by the worst.",
    ]
    return _finished(Summary(above, _HEADERS, sections, below), rows, _TOP3_HEADER)


def summarise_arrays(rows: Sequence[Row]) -> Summary:
    facts = rows[0]

    def figures(row: Row, prefix: str) -> list[str]:
        shares = [
            row.get(prefix + key) for key in ("top1", "top3", "gain_ratio", "gain_floor_ratio")
        ]
        texts = ["" if share is None else f"{100 * share:.1f}" for share in shares]
        return [_mse(row[prefix + "mse"]), *texts[: 3 + ("gain_floor_ratio" in facts)]]

    named = {"no attack": "clean_", "undefended": "undefended_", "constant beam": "constant_"}
    sections = [
        [[row["attack"], *_budget(row)[:2], *figures(row, "")] for row in rows],
        [
            [name, "", "", *figures(facts, key)]
            for name, key in named.items()
            if key + "mse" in facts
        ],
    ]
    headers = [*_HEADERS[:3], *_HEADERS[4:7], "gain, %\nof best", "proven\nfloor"]
    above = [f"The attacks are on {facts['samples']:,} test users."]
    below = ["Arrays hold no channels, so the chosen beams' targets stand in for the rate."]
    return _finished(Summary(above, headers[: len(sections[0][0])], sections, below), rows)


def _finished(summary: Summary, rows: Sequence[Row], spare_header: str = "") -> Summary:
    if rows[0]["mse"] is not None:
        return with_stuck_column(summary, rows, spare_header)
    below = [*summary.below, "The outputs only rank the beams, so they have no MSE."]
    return with_stuck_column(without_column(summary, _MSE_HEADER)._replace(below=below), rows)


def _mse(value: float | None) -> str:
    if value is None:
        return ""
    return f"{1000 * value:.2f}" if value < 1 else f"{1000 * value:.2g}"


def _floor(row: Row) -> list[str]:
    keys = ("clean_rate_ratio", "rate_ratio", "rate_floor_ratio", "certified_rate")
    return [
        *_budget(row),
        *(f"{100 * row[key]:.1f}" for key in keys),
        f"{row['possible_beams']:.0f}",
    ]


def _budget(row: Row) -> list[str]:
    levels = (row["eps_db"], row["eps_noise_db"])
    return [f"{row['eps']:.3g}", *("-" if level is None else f"{level:.1f}" for level in levels)]


def _figures(row: Row, prefix: str) -> list[str]:
    def of(key: str) -> float:
        return float(row[prefix + key])

    return [
        _mse(row[prefix + "mse"]),
        f"{100 * of('top1'):.1f}",
        f"{100 * of('top3'):.1f}",
        f"{of('rate'):.2f}",
        f"{100 * of('rate_ratio'):.1f}",
        f"{of('effective_rate'):.2f}",
    ]
