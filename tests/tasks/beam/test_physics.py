"""Codebook, targets, pilots and rates, against the full channel tensor."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from advmimo.errors import InputError
from advmimo.io.rays import Paths
from advmimo.tasks import beam
from advmimo.tasks.beam import features, responses
from tests.support import seeded

RADIOS = [beam.Radio(), beam.Radio(antennas_y=3, antennas_z=5, rotation_deg=40, used_subcarriers=9)]


def random_paths(users=30):
    amplitude, phase, delay, azimuth, zenith = torch.rand(5, 2, users, 5)
    amplitude = (1e-4 * amplitude).sort(descending=True).values
    amplitude[1, 0] = 0
    return Paths(amplitude, 360 * phase, 3e-7 * delay, 360 * azimuth, 180 * zenith)


def one_path(azimuth, zenith, delay_s=0.0, phase=0.0):
    return Paths(*(torch.tensor([[[float(v)]]]) for v in (1e-4, phase, delay_s, azimuth, zenith)))


def test_codebook_has_its_formula():
    book = beam.codebook(beam.Radio())
    assert book.shape == (256, 512)
    m_y, m_z, q_y, q_z = 7, 3, 50, 6
    phase = -math.pi * (m_y * math.cos(math.pi * q_y / 64) + m_z * math.cos(math.pi * q_z / 8))
    expected = complex(math.cos(phase), math.sin(phase)) / 16
    assert book[m_y + 32 * m_z, q_y + 64 * q_z].item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("radio", RADIOS)
def test_shortcuts_match_the_full_channels(radio):
    paths = random_paths()
    full = responses.channels(paths, radio).cdouble()
    power = (full.mH @ beam.codebook(radio).cdouble()).abs().square().transpose(0, 1)
    for kind, merit in (("gain", power.mean(2)), ("rate", (1 + radio.snr * power).log2().mean(2))):
        expected = (merit / merit.amax(-1, keepdim=True)).nan_to_num(0)
        assert torch.allclose(beam.targets(paths, radio, kind).double(), expected, atol=1e-4)
    beams = torch.randint(radio.codebook_size, (30, 2))
    chosen = power.gather(-1, beams[:, :, None, None].expand(-1, -1, power.shape[2], 1))[..., 0]
    expected = (1 + radio.snr * chosen.sum(1)).log2().mean(-1)
    assert torch.allclose(beam.coordinated_rate(paths, radio, beams).double(), expected, atol=1e-4)

    pilots = beam.pilots(paths, radio, 1e-6, None).view(30, 2, 2, -1).double()
    received, antenna = torch.complex(*pilots.unbind(2)), full[:, :, 0].transpose(0, 1) / 1e-6
    turn = (received * antenna.conj()).sum(-1, keepdim=True).sgn()
    assert torch.allclose(received, antenna * turn, atol=1e-4)


def test_link_budget_has_the_published_figures():
    radio = beam.Radio()
    assert 10 * math.log10(radio.snr) == pytest.approx(117, abs=0.02)
    assert 20 * math.log10(radio.pilot_noise) == pytest.approx(-152.1, abs=0.02)
    assert radio.time_left(512) == pytest.approx(0.646, abs=0.001)
    assert 1 - beam.Radio(speed_mph=100).time_left(1) == pytest.approx(2 * 10e-6 / 14.45e-3)
    assert beam.Radio(speed_mph=1000).time_left(512) == 0


def test_pilots_carry_the_receivers_noise():
    paths, radio = random_paths(300), beam.Radio()
    silent = paths._replace(amplitude=0 * paths.amplitude)
    noise = beam.pilots(silent, radio, 1e-6, seeded())
    assert noise.square().mean().sqrt() == pytest.approx(radio.pilot_noise / 1e-6, rel=0.02)


def test_common_phase_is_removed():
    paths = random_paths()
    turned = paths._replace(phase_deg=paths.phase_deg + 360 * torch.rand(2, 30, 1))
    first, second = (beam.pilots(each, beam.Radio(), 1e-6, None) for each in (paths, turned))
    assert torch.allclose(first, second, atol=1e-3)


def test_turning_the_array_turns_its_boresight():
    boresight = responses.channels(one_path(0, 90), beam.Radio())
    assert torch.allclose(boresight, boresight[..., :1, :], atol=1e-12)
    turned = responses.channels(one_path(70, 115), beam.Radio(rotation_deg=70, tilt_deg=25))
    assert torch.allclose(turned, boresight, atol=1e-11)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("kind", ["gain", "rate"])
def test_memory_follows_the_result_and_not_the_channels(kind):
    paths = random_paths(2100)
    with LargestTensor() as largest:
        beam.pilots(paths, beam.Radio(), 1.0, seeded())
        result = beam.targets(paths, beam.Radio(), kind)
    assert largest.elements == result.numel() > features._CHUNK_ELEMENTS


def test_an_unknown_kind_of_target_is_not_taken_for_the_rate():
    paths, radio = random_paths(3), RADIOS[1]
    assert torch.equal(beam.targets(paths, radio, "Gain"), beam.targets(paths, radio, "gain"))
    with pytest.raises(InputError, match="choose from gain, rate"):
        beam.targets(paths, radio, "power")


def test_a_task_serves_as_its_radio():
    task = replace(beam.BeamTask(antennas_y=3), antennas_z=5)
    paths, radio = random_paths(), beam.Radio(antennas_y=3, antennas_z=5)
    beams = torch.randint(radio.codebook_size, (30, 2))
    for function, more in (
        (beam.coordinated_rate, [beams]),
        (beam.pilots, [1e-6, None]),
        (beam.targets, []),
    ):
        assert torch.equal(function(paths, task, *more), function(paths, radio, *more))
    assert torch.equal(beam.codebook(task), beam.codebook(radio))
