"""Inputs and targets that come as arrays, with no rays behind them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.tables import Numbers, as_rows, read_arrays
from advmimo.tasks.beam.settings import Settings

_INPUTS, _TARGETS = ("inputs", "DL_input"), ("targets", "DL_output")


def read_pairs(paths: Sequence[str], settings: Settings) -> tuple[Tensor, Tensor]:
    """Inputs `[n, d]` and targets `[n, bs, beam]`, from one file with both or from one for each.

    Complex inputs become all real parts, then all imaginary parts.
    """
    found = [read_arrays(Path(path), (*_INPUTS, *_TARGETS)).arrays for path in paths]
    named = {name: array for arrays in found for name, array in arrays.items()}
    pair = [
        next((named[name] for name in names if name in named), None)
        for names in (_INPUTS, _TARGETS)
    ]
    if [len(arrays) for arrays in found] == [1, 1] and (pair[0] is None or pair[1] is None):
        pair = [next(iter(arrays.values())) for arrays in found]
    inputs, targets = pair
    if inputs is None or targets is None:
        raise InputError(
            "give --data twice, inputs then targets, or one file with `inputs` and `targets`; "
            'in a study, a pair is [["x.npy", "y.npy"]]'
        )
    targets = targets.reshape(len(targets), -1) if targets.ndim == 3 else targets
    inputs, targets = _oriented(np.atleast_2d(inputs), np.atleast_2d(targets), settings)
    if inputs.dtype.kind == "c":
        inputs = np.concatenate([inputs.real, inputs.imag], 1)
    if targets.dtype.kind == "c" or targets.min() < 0 or not 0.5 < targets.max() <= 1.001:
        raise InputError(
            "the targets must be each beam's gain or rate over the best's, from 0 to 1"
        )
    rms = float(np.sqrt(np.square(inputs, dtype=np.float64).mean()))
    if not 1e-4 < rms < 100:
        raise InputError(f"the inputs' RMS is {rms:.2g}; divide them by one scale, to about 0.1")
    x, y = (
        torch.from_numpy(np.ascontiguousarray(array, np.float32)) for array in (inputs, targets)
    )
    return x, y.unflatten(1, (-1, settings.beams))


def _oriented(inputs: Numbers, targets: Numbers, settings: Settings) -> tuple[Numbers, Numbers]:
    fitting = {
        way: (x.shape[1], y.shape[1])
        for way, x, y in (("rows", inputs, targets), ("columns", inputs.T, targets.T))
        if len(x) == len(y)
        and y.shape[1] % settings.beams == 0
        and settings.samples_in in ("auto", way)
    }
    if len(fitting) != 1:
        remedy = (
            "say --samples-in rows or columns"
            if fitting
            else f"each sample needs {settings.beams} targets a base station"
        )
        raise InputError(
            f"the inputs are {list(inputs.shape)} and the targets {list(targets.shape)}; {remedy}"
        )
    ((way, widths),) = fitting.items()
    return as_rows(inputs, "the input", widths[0], way), as_rows(
        targets, "the target", widths[1], way
    )
