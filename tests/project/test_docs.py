"""The docs' links lead somewhere, and they name all that is public."""

import importlib
import re
from pathlib import Path

import pytest
import typer

from advmimo_cli.main import build_app

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text("utf-8") for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
PACKAGES = (
    "attacks backends certify defenses experiments io report results tasks tasks.beam tasks.power "
    "threats training"
)


def test_links():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#:]+)#?([\w-]*)\)", text):
            linked = (page.parent / target).resolve()
            assert linked.exists(), (page, target)
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in PAGES[linked].lower(), (page, anchor)


def test_every_public_name_is_in_the_reference():
    named = set(re.findall(r"\w+", PAGES[ROOT / "docs/api.md"]))
    for package in ["advmimo", *(f"advmimo.{name}" for name in PACKAGES.split())]:
        assert set(importlib.import_module(package).__all__) <= named


@pytest.mark.parametrize("task", ["power", "beam", "classify", "regress"])
def test_every_option_is_in_the_docs(task):
    named = set(re.findall(r"--[a-z-]+", "".join(PAGES.values())))
    for command in typer.main.get_command(build_app(task)).commands.values():
        options = {name for each in command.params for name in each.opts if name.startswith("--")}
        assert options <= named
