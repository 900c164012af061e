"""The docs' links lead somewhere on a Git host, and the docs name all that is public."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest
import typer

from advmimo_cli.main import build_app

ROOT = Path(__file__).parents[2]
NAVIGATION = re.findall(r"(?m)^ +- (?:Home: )?(\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"))
PACKAGES = [Path(page).stem for page in NAVIGATION if page.startswith("reference/")]


def markdown_of(page):
    text = page.read_text("utf-8")
    if page.suffix == ".md":
        return text
    cells = (cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")
    return "\n\n".join("".join(cell["source"]) for cell in cells)


PAGES = {
    page: markdown_of(page)
    for pattern in ["*.md", "docs/*.md", "docs/tutorials/*.ipynb"]
    for page in ROOT.glob(pattern)
}


def prose(text):
    return re.sub(r"(?s)```.*?```", "", text)


def anchors(text):
    headings = re.findall(r"(?m)^#+ (.*)", prose(text))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links():
    """Each as its page, the file that it leads to, and its anchor."""
    for page, text in PAGES.items():
        without_code = re.sub(r"`[^`]*`", "", prose(text))
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", without_code):
            yield page, (page.parent / target).resolve() if target else page, anchor


def public_names(package):
    module = pkgutil.resolve_name(package)
    return {name: getattr(module, name) for name in module.__all__}


def test_links():
    broken = [
        f"{page.name} → {linked.name}#{anchor}"
        for page, linked, anchor in links()
        if not linked.is_file() or (anchor and anchor not in anchors(PAGES[linked]))
    ]
    assert not broken, "\n".join(broken)


def test_every_page_and_figure_is_linked():
    linked = {linked for page, linked, _ in links() if linked != page}
    assert {*PAGES, *ROOT.glob("docs/figures/*")} - linked <= {ROOT / "README.md"}


@pytest.mark.parametrize("package", PACKAGES)
def test_the_reference_has_every_public_name(package):
    overview = PAGES[ROOT / "docs/api.md"].partition(f"## `{package}`\n")[2].partition("\n## ")[0]
    named = set(re.findall(r"`(\w+)`", overview))
    names = public_names(package)
    modules = {name for name, value in names.items() if inspect.ismodule(value)}
    assert {f"{package}.{name}" for name in modules} <= set(PACKAGES)
    assert named == names.keys() - modules


@pytest.mark.parametrize("task", ["power", "beam", "classify", "regress"])
def test_every_option_is_in_the_docs(task):
    named = set(re.findall(r"--[a-z-]+", "".join(PAGES.values())))
    for command in typer.main.get_command(build_app(task)).commands.values():
        options = {name for each in command.params for name in each.opts if name.startswith("--")}
        assert options <= named
