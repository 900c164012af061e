"""The linear bound on convolutional networks: its cost, and how far it lies above an attack."""

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import attacks, certify
from advmimo.io import load_model
from advmimo.objectives import Margin
from tests.outside import reference_data
from timing import timed

ROWS, EPS = 4, 0.02


def vt_cnn2():
    """O'Shea's classifier of modulations, at its full size, with untrained weights."""
    torch.manual_seed(0)
    first = nn.Conv2d(1, 256, (1, 3), padding=(0, 2)), nn.ReLU()
    second = nn.Conv2d(256, 80, (2, 3), padding=(0, 2)), nn.ReLU()
    dense = nn.Flatten(), nn.Linear(10560, 256), nn.ReLU(), nn.Linear(256, 11)
    return nn.Sequential(*first, *second, *dense), torch.randn(ROWS, 1, 2, 128)


def published(name):
    folder = reference_data("networks")
    x = np.load(folder / "expected.npz")[f"onnx/{name}.onnx:x"]
    return load_model(folder / f"onnx/{name}.onnx"), torch.from_numpy(x).float()


@pytest.mark.parametrize("name", ["Convnet_avgpool", "cifar_base_kw", "VT-CNN2"])
def test_linear_bound(record, name):
    model, x = vt_cnn2() if name == "VT-CNN2" else published(name)
    margin = Margin(model(x).argmax(1))
    bound, seconds = timed(lambda: certify.upper_bound(model, x, margin, eps=EPS, time_limit_s=0))
    clean, found = (attacks.pgd(model, x, margin, eps=eps).value for eps in (0.0, EPS))
    assert (found <= bound).all()
    ratio = (bound - clean).sum() / (found - clean).sum()
    measured = f"{seconds:.2f} s, {ratio:.2f}x"
    record(f"bound on {name}, {ROWS} rows: time, rise over PGD's", measured, "aim: none")
