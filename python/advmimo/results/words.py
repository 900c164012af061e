"""Sentences that the terminal, the page and notebooks share."""

import decimal

from advmimo.results.rows import Row
from advmimo.results.schema import Schema
from advmimo.results.stored import Failure, Kind, PrivacyBudget, Setup


def title_of(setup: Setup, schema: Schema) -> str:
    if setup.kind is Kind.SWEEP:
        return setup.title or "A sweep"
    if setup.kind is Kind.AUDIT:
        return "An audit of privacy"
    picked = (setup.settings.get(each.key) for each in schema.labels if each.picks_model)
    default = f"the default {next(picked, None) or 'model'}"
    model = "the given model" if setup.models is None else ", ".join(setup.models) or default
    if setup.surrogates:
        return f"Black-box attacks on {model}, made on {', '.join(setup.surrogates)}"
    return f"{'White-box attacks on' if setup.kind is Kind.ATTACKS else 'Certificates for'} {model}"


def defense_lines(setup: Setup) -> list[str]:
    budget = f" ({budget_text(setup.privacy)})" if setup.privacy else ""
    return [f"Defences: {', '.join(setup.defenses)}{budget}."] if setup.defenses else []


def budget_text(budget: PrivacyBudget) -> str:
    """Rounded up, so that it never claims more than the accountant does."""
    upward = decimal.Context(prec=3, rounding=decimal.ROUND_CEILING)
    epsilon, delta = (float(upward.create_decimal(repr(each))) for each in budget)
    return f"ε = {epsilon:g}, δ = {delta:g}"


def privacy_text(account: Row) -> str:
    """States a privacy guarantee, rounded up so that it never claims too much.

    Args:
        account: A private checkpoint's `info["privacy"]`, which has `epsilon` and `delta`.

    Returns:
        Both as text, to three significant digits.

    Example:
        >>> from advmimo.report import privacy_text
        >>> privacy_text({"epsilon": 7.9912, "delta": 1e-5})
        'ε = 8, δ = 1e-05'
    """
    return budget_text(PrivacyBudget.read(account))


def failure_line(failure: Failure, schema: Schema) -> str:
    return f"{schema.point_text(failure.point)}: {' '.join(failure.error.split())}"


def path_text(backend: str | None, kernel: str | None, reason: str | None) -> str:
    why = f" ({reason})" if reason else ""
    if backend is None or kernel is None:
        return f"plain torch{why}"
    return f"the {backend.upper()} {'whole-loop' if kernel == 'loop' else kernel} kernel{why}"


def budget_note(setup: Setup) -> str:
    name = setup.settings.get("attacker_variable")
    whole = f"the L2 norm of {name or 'a whole input'}"
    each = f"each number of {name}" if name else "each input feature"
    limited = {"l2": whole, "l2 or linf": f"{whole} or {each}, by the attack's norm"}
    return f"eps limits {limited.get(str(setup.norm), each)}."
