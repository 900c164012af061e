"""Files as their exporters write them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo import attacks, backends
from advmimo.io import load_model
from advmimo.objectives import SumAbove
from tests.io.onnx.support import assert_matches, assert_trains_and_is_stored, run_onnxruntime

pytestmark = pytest.mark.filterwarnings(
    *(f"ignore::{kind}Warning" for kind in ("Deprecation", "Future", "User", "torch.jit.Tracer"))
)
EXPORTED = sorted(Path(__file__).with_name("exported").glob("*.onnx"))


class Residual(nn.Module):
    row = (2, 12)

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm1d(4), nn.PReLU(4))
        self.block = nn.Sequential(
            nn.Conv1d(4, 4, 2, padding="same", groups=2), nn.GroupNorm(2, 4), nn.SELU()
        )
        self.gate = nn.Sequential(nn.Linear(4, 4), nn.Softplus(2), nn.Hardtanh(0.1, 0.5))
        self.head = nn.Sequential(nn.Linear(48, 5), nn.LayerNorm(5), nn.GELU(), nn.Linear(5, 3))

    def forward(self, x):
        x = self.first(x)
        x = x + self.block(x) * self.gate(F.adaptive_avg_pool1d(x, 1).squeeze(-1)).unsqueeze(2)
        pooled = F.max_pool1d(x, 3, 2, ceil_mode=True), F.avg_pool1d(x, 3, 2, 1)
        return self.head(torch.cat(pooled, 1).view(x.size(0), -1)).log_softmax(1)


class Autoencoder(nn.Module):
    row = (2, 6, 6)

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(2, 4, 3, 2, 1, padding_mode="reflect"),
            nn.InstanceNorm2d(4, affine=True),
            nn.SiLU(),
            nn.ZeroPad2d((0, 1, 1, 0)),
        )
        self.up = nn.Sequential(
            nn.ConvTranspose2d(2, 8, 3, 2, 1, 1),
            nn.GELU("tanh"),
            nn.PixelShuffle(2),
            nn.AvgPool2d(4),
            nn.Upsample(scale_factor=2),
            nn.Mish(),
        )

    def forward(self, x):
        first, second = self.down(x).chunk(2, 1)
        code = F.normalize((first * second.sigmoid()).flatten(1)).reshape(-1, 2, 4, 4)
        return self.up(code).permute(0, 2, 3, 1)[:, 1:, ::2].clamp(min=0.01)


class Recurrent(nn.Module):
    row = (5, 3)

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)
        self.gru, self.head = nn.GRU(8, 4, batch_first=True), nn.Linear(12, 2)

    def forward(self, x):
        sequence, (hidden, cell) = self.lstm(x)
        last = self.gru(sequence, torch.zeros(1, x.size(0), 4))[0][:, -1]
        return self.head(torch.cat([last, hidden[-1], cell[0]], 1))


class Transformer(nn.Module):
    row = (4, 6)

    def __init__(self):
        super().__init__()
        self.token, self.query = nn.Parameter(torch.randn(1, 1, 6)), nn.Linear(6, 6)
        self.layer = nn.TransformerEncoderLayer(6, 2, 8, activation="gelu", batch_first=True)
        self.register_buffer("future", torch.ones(5, 5).triu(1).bool())

    def forward(self, x):
        x = self.layer(torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1), self.future)
        scores = self.query(x) @ x.transpose(1, 2) / x.size(-1) ** 0.5
        return (scores.masked_fill(self.future, -torch.inf).softmax(-1) @ x).mean(1)


def exports():
    for kind in (Residual, Autoencoder, Recurrent, Transformer):
        oldest = {Transformer: 14, Autoencoder: 11}.get(kind, 9)
        yield kind, False, oldest, None
        for case in [(False, 17, 1), (False, 20, 3), (True, 18, None), (True, 23, 3)]:
            yield pytest.param(kind, *case, marks=pytest.mark.slow)


@pytest.mark.parametrize(("kind", "dynamo", "opset", "batch_size"), list(exports()))
def test_torchs_exports(tmp_path, kind, dynamo, opset, batch_size):
    torch.manual_seed(0)
    original, path, options = kind().eval(), tmp_path / "m.onnx", {}
    for each in original.parameters():
        each.data += 0.2 * torch.randn_like(each)
    if dynamo:
        pytest.importorskip("onnxscript")
        options = {} if batch_size else {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}]}
    elif not batch_size:
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    example = (torch.randn(batch_size or 4, *kind.row),)
    torch.onnx.export(original, example, path, dynamo=dynamo, opset_version=opset, **options)
    model, x = assert_matches(path)
    torch.testing.assert_close(model(x[:5]), original(x[:5]), rtol=1e-4, atol=1e-4)
    assert_trains_and_is_stored(model, x, tmp_path)


@pytest.mark.parametrize("path", EXPORTED, ids=lambda path: path.stem)
def test_exports_of_tf2onnx_and_skl2onnx(tmp_path, path):
    assert_trains_and_is_stored(*assert_matches(path), tmp_path)


def test_published_networks_give_their_outputs(reference_data):
    expected = np.load(reference_data / "networks/expected.npz")
    names = [key.removesuffix(":x") for key in expected if key.endswith(".onnx:x")]
    assert len(names) == 2
    for name in names:
        x, y = (torch.from_numpy(expected[f"{name}:{end}"]) for end in "xy")
        found = load_model(reference_data / "networks" / name)(x)
        torch.testing.assert_close(found, y, rtol=0, atol=5e-5)
    assert_matches(reference_data / "networks/onnx/test_small.onnx", batch_axis=None)


def test_acas_xu_takes_flat_rows_too_and_runs_on_the_kernel(reference_data):
    paths = list(reference_data.glob("networks/acasxu/*.onnx"))
    assert len(paths) == 27
    for path in paths:
        model, (x, y) = load_model(path), run_onnxruntime(path)
        for rows in (x, x.flatten(1)):
            torch.testing.assert_close(model(rows), y, rtol=1e-4, atol=2e-5)
    if backends.instruction_sets():
        assert attacks.fgsm(model, x.flatten(1), SumAbove(0.0), eps=0.1).kernel == "loop"
