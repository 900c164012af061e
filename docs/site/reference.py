"""An MkDocs hook that writes a page for each package in the navigation, from its `__all__`.

It also links each public name to its entry, in docstrings and in the overview, api.md.
"""

import importlib
import inspect
import re
from pathlib import PurePosixPath

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

OVERVIEW = "api.md"
# Links, headings and the names of arguments are matched too, so that they are passed over.
NAME = re.compile(r"<(a|b|h\d)\b.*?</\1>|<code>(?P<name>\w+)</code>", re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> None:
    for package in _packages(config):
        files.append(File.generated(config, f"reference/{package}.md", content=_page(package)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri != OVERVIEW:
        return markdown
    return re.sub(r"(?m)^## `([\w.]+)`$", r"## [`\1`](reference/\1.md)", markdown)


def on_page_content(html: str, page: Page, config: MkDocsConfig, **_: object) -> str:
    path = PurePosixPath(page.file.src_uri)
    homes = {name: package for package in _packages(config) for name in _public_names(package)}
    if path.parent.name == "reference":
        # Of another package, only classes and constants: `targets` or `train` may be an argument.
        near = {
            name: home for name, home in homes.items() if name[0].isupper() or home == path.stem
        }
        return _with_links(html, near, "")
    return _with_links(html, homes, "reference/") if str(path) == OVERVIEW else html


def _packages(config: MkDocsConfig) -> list[str]:
    return re.findall(r"reference/([\w.]+)\.md", str(config.nav))


def _public_names(package: str) -> list[str]:
    """Without subpackages, which have pages of their own."""
    module = importlib.import_module(package)
    names = (name for name in module.__all__ if not inspect.ismodule(getattr(module, name)))
    return sorted(names, key=str.lower)


def _page(package: str) -> str:
    summary = inspect.getdoc(importlib.import_module(package))
    overview = f"The [overview](../{OVERVIEW}#{package.replace('.', '')}) groups its names by use."
    entries = (f"::: {package}.{name}" for name in _public_names(package))
    return "\n\n".join([f"# {package}", str(summary), overview, *entries])


def _with_links(html: str, homes: dict[str, str], folder: str) -> str:
    def linked(match: re.Match[str]) -> str:
        if not (home := homes.get(match["name"])):
            return match[0]
        return f'<a href="{folder}{home}.html#{home}.{match["name"]}">{match[0]}</a>'

    return NAME.sub(linked, html)
