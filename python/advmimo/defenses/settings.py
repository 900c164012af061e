"""Defences by name, as the CLI takes them. Free of torch, so that `--help` is quick."""

from dataclasses import dataclass

from advmimo.errors import InputError, choose
from advmimo.settings import setting

DEFENSES = ("adversarial", "iterative", "dp", "projection", "back_off", "denoiser")
_ATTACKING = ("adversarial", "iterative", "denoiser")
# The defences that each setting belongs to.
USED_BY = {
    "eps": _ATTACKING,
    "attack": _ATTACKING,
    "attack_steps": _ATTACKING,
    "clean_target": ("adversarial", "iterative"),
    "rounds": ("iterative",),
    "privacy_eps": ("dp",),
    "privacy_delta": ("dp",),
    "back_off": ("back_off",),
}


@dataclass(frozen=True, kw_only=True)
class DefenseSettings:
    defense: list[str] | None = setting(None, f"{', '.join(DEFENSES)}. Repeatable.")
    eps: str | None = setting(None, "The training attack's budget; by default the task's.")
    attack: list[str] | None = setting(None, "The training attack; by default pgd. Repeatable.")
    attack_steps: int | None = setting(None, "Its steps; by default the task's.")
    clean_target: bool = setting(False, "Train attacked rows toward the clean prediction.")
    rounds: int | None = setting(None, "The most rounds of iterative training; by default 5.")
    privacy_eps: float | None = setting(None, "The ε of differential privacy.")
    privacy_delta: float | None = setting(None, "Its δ; by default 1e-5 or 1/(10N), if smaller.")
    back_off: float | None = setting(None, "The factor on every output, such as 0.97.")

    def __post_init__(self) -> None:
        for key in ("defense", "attack"):
            if isinstance(getattr(self, key), str):
                object.__setattr__(self, key, [getattr(self, key)])
        if self.eps is not None:
            object.__setattr__(self, "eps", str(self.eps))
        names = self.names
        # An option that is ignored would leave the user believing in a defence that is not there.
        for key, defenses in USED_BY.items():
            value = getattr(self, key)
            if value is not None and value is not False and not set(defenses) & set(names):
                raise InputError(
                    f"--{key.replace('_', '-')} needs --defense {' or '.join(defenses)}"
                )
        for name, key in (("dp", "privacy_eps"), ("back_off", "back_off")):
            if name in names and getattr(self, key) is None:
                raise InputError(f"--defense {name} needs --{key.replace('_', '-')}")

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(choose("defense", name, DEFENSES) for name in self.defense or ()))
