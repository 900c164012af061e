"""An MkDocs hook for what lies outside docs/: the README, the changelog, and linked source files.

Pages link to these as a Git host needs it. On the site, each link leads to the file's page.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
OUTER_PAGES = {
    "index.md": ROOT / "README.md",
    "changelog.md": ROOT / "CHANGELOG.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
}
# Code is matched too, so that what looks like a link in it is passed over.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?P<target>[^)#:\s]+)(?=[#)])", re.DOTALL)
LANGUAGES = {".py": "python", ".toml": "toml", ".cff": "yaml", ".h": "cpp", ".cpp": "cpp"}


def on_files(files: Files, config: MkDocsConfig) -> None:
    for uri, path in OUTER_PAGES.items():
        files.append(File.generated(config, uri, content=path.read_text("utf-8")))
    linked = {path for page in files.documentation_pages() for path in _linked_from(page)}
    for path in sorted(linked):
        if path.is_file() and _uri(path).startswith("source/"):
            files.append(File.generated(config, _uri(path), content=_listing(path)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def on_the_site(match: re.Match[str]) -> str:
        if not match["target"]:
            return match[0]
        uri = _uri(_resolved(match["target"], page.file))
        return f"]({Path(os.path.relpath(uri, Path(page.file.src_uri).parent)).as_posix()}"

    return markdown if _is_listing(page.file) else CODE_OR_LINK.sub(on_the_site, markdown)


def _is_listing(page: File) -> bool:
    return page.src_uri.startswith("source/")


def _linked_from(page: File) -> Iterator[Path]:
    targets = CODE_OR_LINK.findall(page.content_string)
    return (_resolved(target, page) for target in targets if target)


def _resolved(target: str, page: File) -> Path:
    return (OUTER_PAGES.get(page.src_uri, DOCS / page.src_uri).parent / target).resolve()


def _uri(path: Path) -> str:
    """Where the site has a file of the repository."""
    if path.is_relative_to(DOCS):
        return re.sub(r"\.ipynb$", ".md", path.relative_to(DOCS).as_posix())
    uris = {outer: uri for uri, outer in OUTER_PAGES.items()}
    # MkDocs leaves out folders whose names start with a dot.
    return uris.get(path, f"source/{path.relative_to(ROOT).as_posix().lstrip('.')}.md")


def _listing(path: Path) -> str:
    name, language = path.relative_to(ROOT).as_posix(), LANGUAGES.get(path.suffix, "text")
    front = "---\nsearch:\n  exclude: true\n---\n"
    return f"{front}# {name}\n\n````{language}\n{path.read_text('utf-8')}\n````\n"
