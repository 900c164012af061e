"""A threat's map is bounded if a trace shows that it is affine, and refused if it does not."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo import InputError, attacks, certify
from advmimo.certify.networks import relaxed_parts
from advmimo.objectives import SumAbove
from advmimo.tasks.power.threats import GainOffset, LieForEachCell, Offset
from advmimo.threats import Baseband, KnownChannel, Rayleigh, Threat, Through
from advmimo.threats.region import region_around
from tests.support import batch_norm, mlp

NEVER = SumAbove(1e30)
ROWS = 5
GENERATOR = torch.Generator().manual_seed(0)
CHANNELS = torch.randn(ROWS, 8, 4, generator=GENERATOR)
TAPS = torch.randn(ROWS, 3, dtype=torch.complex64, generator=GENERATOR)
MIXER = CHANNELS[0]


def written_through_views(x, u, _):
    result = x.clone()
    left = result[:, :4]
    result[:, 2:6] -= u
    left *= 3
    result[:, 6:] = result[:, 6:].tanh()
    result[:, [7]] = u[:, :1] / 7
    result[:, 4] = 0.5
    return result


def over_the_air(x, u, h):
    sent = torch.view_as_complex(u.reshape(-1, 2, 2)).conj()
    received = torch.einsum("nij,nj->ni", torch.complex(h[:, :4, :2], h[:, 4:, 2:]), sent) * 1j
    received = received / (0.5 - 2j)
    return x + torch.cat([received.real, received.conj().imag], 1)


def filtered(x, u, _):
    spread = F.conv1d(F.pad(u[:, None], (3, 3), value=0.25), MIXER[None, :1, :3], MIXER[0, :1])
    return torch.where(x > 0, 1 - spread[:, 0], x) + u.cumsum(1).mean(1, keepdim=True)


def through_the_spectrum(x, u, h):
    spectrum = torch.fft.rfft(F.pad(u, (0, 2)), norm="ortho") * h[:, 0]
    return x + torch.fft.irfft(spectrum, 8)


class Doubled(Threat):
    def inputs(self, x, variable):
        return 2 * variable - x


AFFINE = {
    "channels": Through(lambda x, u, h: x + (h @ u[..., None])[..., 0], 4, CHANNELS),
    "shared": Through(lambda x, u, _: x + F.linear(u, MIXER, MIXER[:, 0]), 4),
    "views": Through(written_through_views, 4),
    "complex": Through(over_the_air, 4, CHANNELS),
    "filter": Through(filtered, 4),
    "spectrum": Through(through_the_spectrum, 4, CHANNELS),
    "cancelling": Through(lambda x, u, _: (x + 1e4 + u.repeat(1, 2)) - 1e4, 4),
    "deaf": Through(lambda x, u, _: x.sin(), 4),
    "limited": Through(lambda x, u, _: x * u.repeat(1, 2), 4, bounds=(0, None), free=[1, 1, 0, 1]),
    "own class": Doubled(),
    "offset": Offset(spoofed=(True, False, True, True)),
    "gains": GainOffset(spoofed=(True, False) * 4),
}


def points_within(threat, x, count=200):
    """`[count, n, d]`: corners of a box, or points on a sphere, and some points inside."""
    region = region_around(x, threat)
    moves = torch.randn(count, *region.centre.shape)
    moves = moves.sign() if threat.norm == "linf" else F.normalize(moves, dim=2) * (1 - 1e-6)
    moves[::4] *= torch.rand_like(moves[::4])
    low, high = region.box(torch.float32)
    return region, (region.centre + moves * region.eps).float().clamp(low, high)


def check_front(threat, x, slack):
    """A model that does nothing shows the map's own bound."""
    region, points = points_within(threat, x)
    lower, upper, _ = certify.affine_bounds(nn.Flatten(), x, threat=threat)
    inputs = torch.stack([region.inputs(each).flatten(1) for each in points])
    assert (lower.at(points) <= inputs).all()
    assert (inputs <= upper.at(points)).all()
    assert (upper.at(points) - lower.at(points)).max() < slack


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", AFFINE)
def test_affine_map_is_enclosed_closely(name, norm):
    threat = replace(AFFINE[name], eps=0.3, norm=norm)
    check_front(threat, torch.randn(ROWS, 8), {"cancelling": 0.1, "spectrum": 4e-3}.get(name, 1e-3))


@pytest.mark.parametrize("length", [16, 12])
@pytest.mark.parametrize(
    "channel", [(), KnownChannel(gains=TAPS[:, 0]), KnownChannel(taps=TAPS)], ids=["-", "1", "3"]
)
def test_known_baseband_channel_is_enclosed_closely(channel, length):
    check_front(Baseband(channel, eps=0.1), torch.randn(ROWS, 2, length), 0.02)


@pytest.mark.parametrize("name", ["channels", "offset"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_no_attack_passes_the_bound_behind_a_map(name, norm):
    model = nn.Sequential(batch_norm(8), *mlp(8, 12, 12, 3)).eval()
    x, threat = torch.randn(ROWS, 8), replace(AFFINE[name], eps=0.05, norm=norm)
    found = attacks.pgd(model, x, NEVER, threat=threat).value
    bound = certify.upper_bound(model, x, NEVER, threat=threat)
    assert (found <= bound).all()
    assert (bound - found).mean() < 0.3 * (found - NEVER(model(x))).mean()


def test_rows_share_a_graph_where_they_share_a_map():
    def parts(threat, width=8):
        region = region_around(torch.randn(ROWS, 8), replace(threat, eps=0.1))
        return relaxed_parts(mlp(width, 3), region)

    assert [part.rows for part in parts(AFFINE["offset"])] == [slice(0, ROWS)]
    assert len(parts(AFFINE["channels"])) == ROWS
    (unchanged,) = parts(LieForEachCell(cells=2), 16)
    assert len(unchanged.networks[0][0].nodes) == 1


def through(front):
    return Through(lambda x, u, _: front(x, u), 8)


@pytest.mark.parametrize(
    ("threat", "cause"),
    [
        # Each of the first three is linear wherever it could be sampled.
        (through(lambda x, u: x + u.clamp(-100, 100)), "its clamp is not linear"),
        (through(lambda x, u: x + (u if u.sum().item() < 1e9 else 0)), r"item\(\) or branch"),
        (through(lambda x, u: x + u * (u.tolist()[0][0] < 1e9)), "its tolist"),
        (through(lambda x, u: x + torch.from_numpy(u.detach().numpy())), "its numpy"),
        (through(lambda x, u: x + u * u), "its product"),
        (through(lambda x, u: x / (1 + u)), "its division"),
        (through(lambda x, u: x + u.div(1e-3, rounding_mode="floor")), "its division"),
        (through(lambda x, u: x + u.half()), "rounds the variable to torch.float16"),
        (through(lambda x, u: x + u.view(torch.int32)), "bits as torch.int32"),
        (through(lambda x, u: x + u.roll(1, 0)), "variable of another row"),
        (through(lambda x, u: x + u + 1e-9 * torch.randn_like(x)), "random, by randn_like"),
        (through(lambda x, u: x + u + np.random.default_rng().normal()), "it is random"),
        (Offset(spoofed=(True,) * 4, stay_in_cell=True), "threat Offset: its clamp"),
        (Baseband(Rayleigh()), "threat Baseband: it is random"),
    ],
)
def test_other_maps_are_refused_by_name(threat, cause):
    with pytest.raises(InputError, match=f"{cause}.*smoothing"):
        certify.affine_bounds(mlp(8, 1), torch.randn(ROWS, 8), eps=0.1, threat=threat)


def test_map_past_the_limit_is_refused():
    model, threat = nn.Flatten(), Through(lambda x, u, _: x + u, 5000, eps=0.1)
    with pytest.raises(InputError, match="maps 5,000 numbers to 5,000"):
        certify.affine_bounds(model, torch.zeros(1, 5000), threat=threat)
