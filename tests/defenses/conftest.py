import pytest

from advmimo.defenses import privacy


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(privacy, "calibrate", lambda epsilon, *_: (0.0, epsilon))
