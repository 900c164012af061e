"""What the build decides on Windows, as far as another system can show it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_generator_needs_no_visual_studio(monkeypatch):
    settings = pytest.importorskip("scikit_build_core.settings.skbuild_read_settings")
    monkeypatch.setattr(sys, "platform", "win32")
    reader = settings.SettingsReader.from_file(ROOT / "pyproject.toml")
    assert reader.settings.cmake.args == ["-GNinja"]


def test_no_compiler_is_needed_and_the_reason_is_kept(tmp_path):
    cmake = Path(pytest.importorskip("cmake").CMAKE_BIN_DIR, "cmake")
    ninja = Path(pytest.importorskip("ninja").BIN_DIR, "ninja")
    options = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}", "-DCMAKE_SYSTEM_NAME=Windows"]
    subprocess.run([cmake, "-S", ROOT, "-B", tmp_path, *options], check=True)
    assert "not built on Windows" in json.loads((tmp_path / "_not_built.json").read_text())["cpu"]
