"""Recipes, and tracing them with Sionna RT where that is installed."""

import importlib.util
import math
import sys

import pytest
import torch

from advmimo import BackendError, InputError
from advmimo.tasks import beam
from advmimo_cli.main import main

needs_sionna = pytest.mark.skipif(
    not importlib.util.find_spec("sionna"), reason="needs the trace extra"
)
RECIPE = """
carrier_hz = 28e9
base_stations = [[0, 0, 6]]
max_depth = 1
rays = 2000
boxes = [
  { low = [-50, -50, -1], high = [50, 50, 0], material = "metal" },
  { low = [19, 4, 0], high = [21, 6, 3], material = "concrete" },
]
[users]
x = [10, 20]
y = [-5, 5]
height = 1.5
spacing = 10
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "r.toml").write_text(RECIPE)
    return tmp_path / "r.toml"


@needs_sionna
def test_paths_follow_the_free_space_formula(recipe, tmp_path, capsys):
    out = tmp_path / "s.safetensors"
    assert main(["trace", str(recipe), "--out", str(out)]) == 0
    assert "4 users, 3 of them with a path" in capsys.readouterr().out
    rays = beam.load_scenario(out).rays
    assert rays.user_positions_m[:, :2].tolist() == [[10, -5], [20, -5], [10, 5], [20, 5]]
    wavelength = 299_792_458 / 28e9
    # The direct path, then the one from the base station's image in the metal ground.
    for path, drop in enumerate((4.5, 7.5)):
        amplitude, phase, delay, azimuth, zenith = (part[0, 1, path].item() for part in rays.paths)
        distance = math.hypot(20, 5, drop)
        assert amplitude == pytest.approx(wavelength / (4 * math.pi * distance), rel=5e-3)
        assert delay == pytest.approx(distance / 299_792_458, rel=1e-6)
        assert math.remainder(phase + 360 * distance / wavelength, 360) == pytest.approx(0, abs=0.5)
        assert azimuth == pytest.approx(math.degrees(math.atan2(-5, 20)), abs=0.01)
        assert zenith == pytest.approx(90 + math.degrees(math.asin(drop / distance)), abs=0.01)
    assert torch.equal(rays.paths.amplitude[0, 3], torch.zeros(5))


@needs_sionna
@pytest.mark.parametrize(
    ("present", "version", "message"), [(False, 0, "none was found"), (True, 15, "15 is too old")]
)
def test_missing_or_old_llvm_gets_the_remedy(
    recipe, tmp_path, monkeypatch, present, version, message
):
    import drjit

    monkeypatch.setattr(
        drjit, "has_backend", lambda kind: present and kind == drjit.JitBackend.LLVM
    )
    monkeypatch.setattr(drjit.detail, "llvm_version", lambda: (version, 0, 0))
    with pytest.raises(BackendError, match=f"{message}.*libllvm19.*DRJIT_LIBLLVM_PATH"):
        beam.trace(beam.load_recipe(recipe), tmp_path / "s.safetensors")


@needs_sionna
@pytest.mark.parametrize(
    ("old", "new"), [("concrete", "cheese"), ("max_depth = 1", 'scene = "atlantis"')]
)
def test_unknown_material_or_scene_is_named(recipe, tmp_path, old, new):
    recipe.write_text(RECIPE.replace(old, new))
    with pytest.raises(InputError, match=r"cheese|atlantis"):
        beam.trace(beam.load_recipe(recipe), tmp_path / "s.safetensors")


@needs_sionna
def test_base_station_under_the_ground_is_refused(recipe, tmp_path):
    recipe.write_text(RECIPE.replace("[[0, 0, 6]]", "[[0, 0, -6]]"))
    with pytest.raises(InputError, match="no user has a path"):
        beam.trace(beam.load_recipe(recipe), tmp_path / "s.safetensors")
    assert [file.name for file in tmp_path.iterdir()] == [recipe.name]


def test_missing_extra_gets_the_remedy(recipe, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "drjit", None)
    with pytest.raises(BackendError, match=r"\[trace\]"):
        beam.trace(beam.load_recipe(recipe), tmp_path / "s.safetensors")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("28e9", "28", "write 28 GHz as 28e9"),
        ("rays", "ray", "unknown key 'ray'"),
        ("[users]", "[user]", "'users' is missing"),
        ("spacing = 10", "spacing = 0.0001", "the number of users must be"),
        ("[[0, 0, 6]]", "[[0, 0]]", "must be 3 finite number"),
        ("high = [21", "high = [18", "must be below its high"),
        ("height = 1.5", "height = 1,5", "line 13"),
    ],
)
def test_bad_recipe_is_named(recipe, old, new, message):
    recipe.write_text(RECIPE.replace(old, new))
    with pytest.raises(InputError, match=rf"r\.toml: .*{message}"):
        beam.load_recipe(recipe)
