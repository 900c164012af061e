"""Defences by name, as a run takes them. Free of torch, so that `--help` is quick."""

from collections.abc import Sequence
from dataclasses import dataclass

from advmimo.errors import InputError
from advmimo.runtime.options import Specification, flag, option, options_of

DEFENSES = (
    *("adversarial", "iterative", "certified", "smoothing"),
    *("dp", "projection", "back_off", "denoiser"),
)
_ADVERSARIAL = ("adversarial", "iterative")
_SEARCHING = (*_ADVERSARIAL, "denoiser")
ATTACKING = (*_SEARCHING, "certified")
_ATTACKING = {"used_by": ATTACKING, "study_prefix": "training_"}
_NEEDED = {"dp": "privacy_eps", "back_off": "back_off", "smoothing": "noise"}
_OF_THE_SEARCH = _ATTACKING | {"used_by": _SEARCHING}
BOUNDS = ("auto", "zonotope", "interval")
NOT_PRIVATE = (
    "certified training adds a gradient that differential privacy does not clip; use --defense "
    "adversarial with dp"
)


@dataclass(frozen=True, kw_only=True)
class DefenseSettings(Specification):
    """Defences by name, with their options, as `advmimo train` takes them.

    An option that none of the named defences uses is refused, and not ignored.

    Example:
        >>> from advmimo.defenses import DefenseSettings
        >>> DefenseSettings(defense=["adversarial", "dp"], eps="5m", privacy_eps=8).names
        ['adversarial', 'dp']
    """

    defense: Sequence[str] = option(
        (), f"{', '.join(DEFENSES)}. Repeatable.", choices=DEFENSES, study_kind=str | None
    )
    eps: float | str | None = option(
        None, "The training attack's budget; by default the task's.", **_ATTACKING
    )
    norm: str | None = option(
        None, "Its norm; by default the threat's.", choices=("linf", "l2"), **_ATTACKING
    )
    attack: Sequence[str] = option(
        (),
        "The training attack; by default pgd. Repeatable.",
        study_kind=str | None,
        **_OF_THE_SEARCH,
    )
    attack_steps: int | None = option(None, "Its steps; by default the task's.", **_OF_THE_SEARCH)
    clean_target: bool = option(
        False, "Train attacked rows toward the clean prediction.", used_by=_ADVERSARIAL
    )
    rounds: int | None = option(
        None, "The most rounds of iterative training; by default 5.", used_by=("iterative",)
    )
    bound: str | None = option(
        None,
        "The bound to train against; by default zonotope, or interval for a large network.",
        choices=BOUNDS,
        used_by=("certified",),
    )
    bound_weight: float | None = option(
        None,
        "Its loss's weight; by default 1. More proves more, and costs more.",
        used_by=("certified",),
        positive=True,
    )
    privacy_eps: float | None = option(
        None, "The ε of differential privacy.", used_by=("dp",), positive=True
    )
    privacy_delta: float | None = option(
        None, "Its δ; by default 1e-5 or 1/(10N), if smaller.", used_by=("dp",)
    )
    back_off: float | None = option(
        None, "The factor on every output, such as 0.97.", used_by=("back_off",)
    )
    noise: float | str | None = option(
        None, "Smoothing's σ on each input feature, such as 0.2 or 20m.", used_by=("smoothing",)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.changes()
        # An option that is ignored would leave the user believing in a defence that is not there.
        for each in options_of(DefenseSettings):
            if each.used_by and each.name in given and not set(each.used_by) & set(self.defense):
                raise InputError(f"{flag(each.name)} needs --defense {' or '.join(each.used_by)}")
        for name, needed in _NEEDED.items():
            if name in self.defense and needed not in given:
                raise InputError(f"--defense {name} needs {flag(needed)}")
        if "certified" in self.defense:
            if "dp" in self.defense:
                raise InputError(NOT_PRIVATE)
            for name in sorted({"denoiser", "smoothing"} & set(self.defense)):
                raise InputError(
                    f"--defense certified would bound the network without its {name}; give one"
                )

    @property
    def names(self) -> list[str]:
        """The defences in the order given, each once."""
        return list(dict.fromkeys(self.defense))

    @property
    def attacks(self) -> bool:
        """Whether one of them trains against an attacker."""
        return any(name in ATTACKING for name in self.defense)
