"""The ACAS Xu instances of the reference data, as calls of `certify.verify`."""

import csv

import torch
from torch import nn

from advmimo import certify
from advmimo.io import load_model
from advmimo.objectives import Margin, SumAbove


def verdicts(folder):
    """(network, property, verdict) for each instance."""
    return list(csv.reader((folder / "verdicts.csv").read_text().splitlines()))[1:]


def decide(folder, network, number, time_limit_s):
    """ "holds", "violated" or "undecided"."""
    lines = csv.reader((folder / "boxes.csv").read_text().splitlines())
    low, high = (
        torch.tensor([list(map(float, line[2:]))], dtype=torch.float64)
        for line in lines
        if line[0] == number
    )
    model = load_model(folder / f"{network}.onnx")
    if number in "34":
        # Output 0 must never be the smallest.
        model = nn.Sequential(model, nn.Linear(5, 5, bias=False))
        model[1].weight.data = -torch.eye(5)
    objective = SumAbove(3.991125645861615, 0) if number == "1" else Margin(0, targeted=True)
    middle, limits = ((low + high) / 2).float(), {"eps": high - low, "bounds": (low, high)}
    found = certify.verify(model, middle, objective, **limits, time_limit_s=time_limit_s)
    return "holds" if found.safe else "violated" if found.broken else "undecided"
