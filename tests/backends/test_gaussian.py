"""The kernel's normal numbers, against NumPy's from the same bits."""

import numpy as np
import pytest
import torch

from advmimo.backends import extensions
from advmimo.backends.gaussian import standard_normal

AESCounter = pytest.importorskip("randomgen").AESCounter


def keyed(key=1):
    return np.random.Generator(AESCounter(key=key))


@pytest.mark.parametrize("count", [0, 1, 127, 129, 1_000_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_numbers_are_numpys(count, dtype):
    found = standard_normal(keyed(), count, dtype).numpy()
    expected = keyed().standard_normal(count, dtype=found.dtype)
    in_tail = abs(expected) > 3.65
    assert count < 1000 or in_tail.sum() > 200
    np.testing.assert_array_equal(found[~in_tail], expected[~in_tail])
    # These take a logarithm, whose last bit is the C library's choice.
    np.testing.assert_allclose(found[in_tail], expected[in_tail], rtol=3e-7)


def test_they_are_the_same_without_the_kernel(monkeypatch):
    found = standard_normal(keyed(), 500, torch.float32)
    monkeypatch.setattr(extensions, "load", lambda device: "not built")
    assert torch.equal(standard_normal(keyed(), 500, torch.float32), found)


def test_no_call_repeats_the_numbers_of_another():
    generator = keyed()
    drawn = [standard_normal(generator, count, torch.float32) for count in (1, 5, 128, 3, 300)]
    assert len(torch.cat(drawn).unique()) == 437
