"""The settings that both tasks have. Free of torch, so that `--help` is quick."""

import math
import re
from dataclasses import dataclass

from advmimo.errors import InputError, check_positive
from advmimo.settings import as_paths, setting, settle_choices, with_live_arrays

DIGITAL = "digital"
WAVEFORMS = ("synchronous", "unknown_phase", "asynchronous", "rayleigh")
IQ_LAYOUTS = ("first", "last", "stacked", "interleaved", "complex")


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    data: list[str] | None = setting(
        None,
        "Inputs, then labels or targets: each FILE, FILE:NAME or FILE:COLUMNS.",
        binding=False,
        data=True,
    )
    samples_in: str = setting(
        "auto",
        "The arrays' axis of samples: rows (the first) or columns (the last).",
        binding=False,
        choices=("auto", "rows", "columns"),
    )
    iq: str | None = setting(
        None,
        "How the model takes I and Q: on the first or last axis, stacked, interleaved or complex.",
        choices=IQ_LAYOUTS,
    )
    shape: str | None = setting(None, "Reshapes each input, such as 2,32,32.")
    fixed_input: list[str] | None = setting(
        None,
        "A further input of the model, which no attack moves: a row a sample. Repeatable.",
        stored=False,
        path=True,
    )
    fixed_keyword: list[str] | None = setting(
        None, "The model's keyword for each of the last fixed inputs. Repeatable.", stored=False
    )
    offset: float | None = setting(
        None, "The input value that means no signal, for dB: 0.5 for CsiNet.", binding=False
    )
    by: str | None = setting(
        None,
        "Also give the results for each value of this column, variable or FILE:NAME.",
        stored=False,
        scoring=True,
        column=True,
    )
    take: str = setting(
        "random",
        "Which test rows: random ones from the whole file, or the first.",
        stored=False,
        scoring=True,
        choices=("random", "first"),
    )
    split: str = setting(
        "auto",
        "Test rows: random (a held-out fifth), all, or auto (all, unless trained on this data).",
        binding=False,
        choices=("auto", "random", "all"),
    )
    split_by: str | None = setting(
        None,
        "Hold out whole groups, by this column, variable or FILE:NAME.",
        binding=False,
        column=True,
    )
    network: str = setting(
        "auto",
        "The network to train with no --model: dense, convolutional, or auto by the shape.",
        binding=False,
        choices=("auto", "dense", "convolutional"),
        picks_model=True,
    )
    input_scale: float | None = setting(
        None,
        "Its inputs' typical size. By default the records', which dp may not use.",
        binding=False,
        picks_model=True,
    )
    threat: str = setting(
        DIGITAL,
        f"digital changes the input; a transmitter is {', '.join(WAVEFORMS)}.",
        threat=True,
        choices=(DIGITAL, *WAVEFORMS),
    )
    taps_db: str = setting(
        "0",
        "For rayleigh: the power of each tap, such as 0,-3,-6.",
        threat=True,
        needs=("threat", ["rayleigh"]),
    )
    time_axis: int | None = setting(
        None,
        "For a transmitter: the axis of time in an input of several antennas, from 0.",
        threat=True,
        needs=("threat", WAVEFORMS),
    )

    def __post_init__(self) -> None:
        settle_choices(self)
        for name, value in with_live_arrays(self, vars(self)).items():
            object.__setattr__(self, name, value)
        for name in ("data", "fixed_input", "fixed_keyword"):
            object.__setattr__(self, name, as_paths(getattr(self, name)))
        keywords = self.fixed_keyword or ()
        if not len(set(keywords)) == len(keywords) <= len(self.fixed_input or ()):
            raise InputError("each --fixed-keyword needs a name and a --fixed-input of its own")
        if self.offset is not None and not math.isfinite(self.offset):
            raise InputError(f"--offset must be a finite number, not {self.offset}")
        if self.input_scale is not None:
            check_positive("--input-scale", self.input_scale)
        if self.shape is not None and not re.fullmatch(r"[1-9]\d*([,x] ?[1-9]\d*)*", self.shape):
            raise InputError(f"write --shape like 2,32,32, not {self.shape!r}")
        if self.threat != DIGITAL and self.offset:
            raise InputError("a transmitter adds to I and Q about 0, so it takes no --offset")
        if self.threat != "rayleigh" and self.tap_powers_db != [0]:
            raise InputError("--taps-db is for --threat rayleigh")
        if self.threat == DIGITAL and self.time_axis is not None:
            raise InputError(f"--time-axis is for --threat {', '.join(WAVEFORMS)}")

    @property
    def further_columns(self) -> list[str]:
        """The sources that are read beside the data: `by`, `split_by` and each `fixed_input`."""
        named = (self.by, self.split_by, *(self.fixed_input or ()))
        return [each for each in named if each is not None]

    @property
    def row_shape(self) -> tuple[int, ...] | None:
        """`shape` as numbers, if it is given."""
        return None if self.shape is None else tuple(map(int, re.split("[,x]", self.shape)))

    @property
    def tap_powers_db(self) -> list[float]:
        """`taps_db` as numbers: the mean power of each tap of the attacker's channel, in dB."""
        try:
            return list(map(float, self.taps_db.split(",")))
        except ValueError:
            raise InputError(f"write --taps-db like 0,-3,-6, not {self.taps_db!r}") from None
