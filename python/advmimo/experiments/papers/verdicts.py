"""A paper's claims, tested on the results of its study."""

from advmimo.experiments.papers import beam_claims, power_claims
from advmimo.protocols import Row


def claims_of(results: Row) -> list[Row]:
    """Empty unless the results are those of `reproduce`."""
    tests = {"power": power_claims.power_claims, "beam": beam_claims.beam_claims}
    paper = results["settings"].get("paper")
    return [claim.tested() for claim in tests[paper](results["rows"])] if paper in tests else []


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
