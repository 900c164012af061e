"""A paper's claims, tested on the results of its study."""

from collections.abc import Iterable

from advmimo.experiments.papers import beam_claims, power_claims
from advmimo.experiments.papers.claims import Claim
from advmimo.results.rows import Row


def claims_of(results: Row) -> list[Row]:
    """Empty unless the results are those of `reproduce`."""
    paper, rows = results["settings"].get("paper"), results["rows"]
    claims: Iterable[Claim] = ()
    if paper == "power":
        claims = power_claims.power_claims(rows)
    elif paper == "beam":
        claims = beam_claims.beam_claims(rows, results.get("failures", ()))
    return [claim.tested() for claim in claims]


def rules_of(results: Row) -> str:
    """How the verdicts were reached, in a paragraph."""
    if results["settings"]["paper"] == "power":
        return power_claims.RULES
    spread = beam_claims.seed_spread(results["rows"])
    if spread is None:
        return f"{beam_claims.RULES} The intervals leave out the chance in training."
    return (
        f"{beam_claims.RULES} The intervals leave out the chance in training: where there are "
        f"several seeds, two of them differ by at most {100 * spread:.1f} points."
    )
