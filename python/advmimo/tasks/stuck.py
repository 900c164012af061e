"""Showing the inputs that an attack could not move apart from those that withstood it."""

from collections.abc import Sequence

from advmimo.results.rows import Row, Summary


def with_stuck_column(summary: Summary, rows: Sequence[Row], instead_of: str = "") -> Summary:
    """Where any are stuck. The summary's table has a line for each of `rows`, and then others.

    In a table that fills 80 columns, the one with the header `instead_of` makes room.
    """
    if not any(row.get("stuck_rate") for row in rows):
        return summary
    summary = without_column(summary, instead_of) if instead_of else summary
    cells = (f"{100 * row['stuck_rate']:.1f}" if "stuck_rate" in row else "" for row in rows)
    sections = [[[*line, next(cells, "")] for line in section] for section in summary.sections]
    return summary._replace(headers=[*summary.headers, "stuck\n%"], sections=sections)


def without_column(summary: Summary, header: str) -> Summary:
    place = summary.headers.index(header)

    def others(cells: Sequence[str]) -> list[str]:
        return [*cells[:place], *cells[place + 1 :]]

    sections = [list(map(others, section)) for section in summary.sections]
    return summary._replace(headers=others(summary.headers), sections=sections)
