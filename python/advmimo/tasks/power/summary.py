"""An evaluation of the power task, in words and a table."""

from collections.abc import Sequence
from itertools import groupby

from advmimo.protocols import Row, Summary
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings

_PRECODER_NAMES = {"mr": "MR", "mmmse": "M-MMSE"}
_HEADERS = (
    "attack",
    "eps",
    "metres",
    "infeasible\n%",
    "95%\ninterval",
    "by cell\n%",
    "excess\nmW",
    "sum SE\nbit/s/Hz",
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
    sections = [list(map(_line, same)) for _, same in groupby(rows, lambda row: row["eps"])]
    blanks = [""] * (len(_HEADERS) - 2)
    sections.append(
        [[name, *blanks, f"{facts[key]:.2f}"] for name, key in _BASELINES.items() if key in facts]
    )
    below = [
        "eps is for each axis. Excess is the mean over the infeasible outputs.",
        f"Sum SE is over {facts['se_samples']:,} of the drops, with infeasible cells scaled back.",
    ]
    return Summary(above, _HEADERS, sections, below)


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
