"""An evaluation of the power task, in words and a table."""

from collections.abc import Sequence
from itertools import groupby

from advmimo.results.rows import Row, Summary
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings
from advmimo.tasks.stuck import with_stuck_column

_PRECODER_NAMES = {"mr": "MR", "mmmse": "M-MMSE"}
_BY_CELL_HEADER = "by cell\n%"
_HEADERS = (
    "attack",
    "eps",
    "metres",
    "broken\n%",
    "95%\ninterval",
    _BY_CELL_HEADER,
    "excess\nmW",
    "sum SE\nbit/s/Hz",
)
_VERDICT_HEADERS = (
    "eps",
    "metres",
    "broken\n%",
    "undecided\n%",
    "proven safe\n%",
    "safe by cell\n%",
)
_BASELINES = {
    "no attack": "clean_sum_se",
    "undefended": "undefended_sum_se",
    "optimum": "optimal_sum_se",
    "equal power": "equal_power_sum_se",
}


def summarise(settings: Settings, rows: Sequence[Row]) -> Summary:
    facts = rows[0]
    failed, examined = facts["clean_infeasible_drops"], facts["drops_examined"]
    above = [
        f"{_PRECODER_NAMES[settings.precoder]} precoding, {settings.cells} cells of "
        f"{settings.users} users, {settings.antennas} antennas, {MAX_POWER_MW:g} mW a cell.",
        f"With no attack, {failed:,} of {examined:,} drops were infeasible "
        f"({facts['clean_failure_rate']:.1%} of outputs).",
        f"The attacks are on {facts['samples']:,} drops that were feasible in every cell.",
    ]
    if facts["objective"] == "sum_se":
        above.append(
            "No output can be infeasible, so one perturbation for all cells aims at sum SE."
        )
    if settings.spoofed:
        above.append(f"Only users {', '.join(map(str, settings.spoofed))} are moved.")
    if settings.stay_in_cell:
        above.append("Users stay in their cells.")
    if "certified_rate" in facts:
        note = "The true share of outputs that can be broken lies between broken and 100 - safe."
        return Summary(above, _VERDICT_HEADERS, [list(map(_verdict, rows))], [note])
    sections = [list(map(_line, same)) for _, same in groupby(rows, lambda row: row["eps"])]
    blanks = [""] * (len(_HEADERS) - 2)
    sections.append(
        [[name, *blanks, f"{facts[key]:.2f}"] for name, key in _BASELINES.items() if key in facts]
    )
    below = [
        "An output is broken if it is made infeasible; excess is the mean over those.",
        f"Sum SE is over {facts['se_samples']:,} of the drops, with infeasible cells scaled back.",
    ]
    return with_stuck_column(Summary(above, _HEADERS, sections, below), rows, _BY_CELL_HEADER)


def _verdict(row: Row) -> list[str]:
    broken, safe = row["success_rate"], row["certified_rate"]
    shares = (f"{100 * share:.1f}" for share in (broken, max(1 - broken - safe, 0), safe))
    by_cell = " ".join(f"{100 * rate:3.0f}" for rate in row["certified_rate_by_cell"])
    return [f"{row['eps']:.3g}", f"{row['eps_metres']:.4g}", *shares, by_cell]


def _line(row: Row) -> list[str]:
    return [
        row["attack"],
        f"{row['eps']:.3g}",
        f"{row['eps_metres']:.4g}",
        f"{100 * row['success_rate']:.1f}",
        f"{100 * row['success_rate_low']:.1f}-{100 * row['success_rate_high']:.1f}",
        " ".join(f"{100 * rate:2.0f}" for rate in row["success_rate_by_cell"]),
        f"{row['excess_mw']:.1f}" if row["success_rate"] else "-",
        f"{row['sum_se']:.2f}",
    ]
