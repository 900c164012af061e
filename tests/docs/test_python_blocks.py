"""The docs' Python blocks run."""

import re
from pathlib import Path

import pytest

from advmimo.experiments import parse_study

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text("utf-8") for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in sorted(PAGES)
    for code in re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    if "print(" in code
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, capsys):
    exec(code, {})
    assert capsys.readouterr().out


def test_example_study():
    (text,) = re.findall(r"```toml\n(.*?)```", PAGES[ROOT / "docs/sweeps.md"], re.DOTALL)
    assert len(parse_study(text).points) == 16
