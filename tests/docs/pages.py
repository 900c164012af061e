"""The fenced blocks of the docs, with the marks on the lines before them.

| Mark | Meaning |
|---|---|
| `<!-- needs: a GPU -->` | Or another of `NEEDS`. It is not run, but on stand-ins for a download. |
| `<!-- CI: by .ci/run -->` | Its tools are those of .ci/run. Its advmimo commands are run here. |
| `<!-- file: NAME -->` | It is a file that other blocks use. |

A `text` fence, or one with no language, that comes straight after a block shows what that prints.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).parents[2]
NEEDS = ("a GPU", "a cluster", "a download", "an idle machine")
SHELL = ("sh", "bash", "shell", "console")
TEXT = ("", "text")
_FENCE = re.compile(
    r"^(?: *<!-- (?P<mark>needs|CI|file): (?P<value>.+?) -->\n)?"
    r"(?P<indent> *)```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?)(?P=indent)```$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    code: str
    section: str
    """The prose between the headings round it."""
    needs: str | None = None
    ci: str | None = None
    file: str | None = None
    shown: str | None = None
    """What the page says that it prints."""

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def runs(self):
        return not (self.needs or self.file)


def read_blocks(page, text):
    # Of the same length, and with no comment in a block that could pass for a heading.
    prose = _FENCE.sub(lambda fence: " " * len(fence[0]), text)
    blocks, last_end = [], 0
    for fence in _FENCE.finditer(text):
        code = re.sub(f"(?m)^{fence['indent']}", "", fence["code"])
        follows_one = blocks and not text[last_end : fence.start()].strip()
        if follows_one and fence["language"] in TEXT:
            blocks[-1] = replace(blocks[-1], shown=code)
        else:
            before, after = prose[: fence.start()], prose[fence.end() :]
            section = before.rpartition("\n#")[2] + after.partition("\n#")[0]
            mark = {fence["mark"].lower(): fence["value"]} if fence["mark"] else {}
            line = text.count("\n", 0, fence.start("indent")) + 1
            blocks.append(Block(page, line, fence["language"], code, section, **mark))
        last_end = fence.end()
    return blocks


def by_page(blocks):
    pages = {}
    for block in blocks:
        pages.setdefault(block.page, []).append(block)
    return pages


BLOCKS = [
    block
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
    for block in read_blocks(page.relative_to(ROOT).as_posix(), page.read_text("utf-8"))
]
FILES = {block.file: block.code for block in BLOCKS if block.file}
