"""The docs' marks are sound, and the reader of blocks and output can tell right from wrong."""

import re

import pytest

from tests.docs.matching import first_missing, with_slack
from tests.docs.pages import BLOCKS, NEEDS, ROOT, SHELL, TEXT, read_blocks

PAGE = """# Title

It needs a GPU.

<!-- needs: a GPU -->
```sh
# no heading
advmimo info
```

```text
shown
```

## Other

1. In a list:

    ```python
    print(1)
    ```
"""


def test_a_block_that_needs_something_says_so_in_its_prose():
    for block in BLOCKS:
        assert block.ci in (None, "by .ci/run"), block
        if block.needs:
            assert block.needs in NEEDS, block
            assert block.needs.split()[1] in block.section, block


def test_no_code_hides_under_another_language():
    for block in BLOCKS:
        assert block.language in (*SHELL, *TEXT, "python", "toml", "cpp", "json", "bibtex"), block
        assert block.language != "toml" or block.file, block
        assert block.language not in TEXT or not re.search(r"(?m)^(\$ )?advmimo \w", block.code)


def test_every_file_is_used_by_a_block_that_runs():
    code = "".join(block.code for block in BLOCKS if block.runs)
    assert all(block.file.partition(".")[0] in code for block in BLOCKS if block.file)


def test_every_fence_is_read():
    for page in {block.page for block in BLOCKS}:
        read = sum(1 + bool(block.shown) for block in BLOCKS if block.page == page)
        assert len(re.findall("(?m)^ *```", (ROOT / page).read_text("utf-8"))) == 2 * read, page


def test_blocks_are_read_with_their_marks_and_output():
    first, second = read_blocks("page.md", PAGE)
    assert (str(first), first.needs, first.shown) == ("page.md:6", "a GPU", "shown\n")
    assert first.section.split() == ["#", "Title", "It", "needs", "a", "GPU."]
    assert (second.code, second.runs, second.shown) == ("print(1)\n", True, None)


@pytest.mark.parametrize(
    ("expected", "holds"),
    [
        ("pgd {} {88..89} 86.8-89.6\nof {1200..1200} drops", True),
        ("pgd 0.2 {80..88}", False),
        ("pgd 0.2 88", False),
        ("drops\npgd", False),
        ("{-4..-3} dB", True),
        ("{3..4} dB", False),
        (with_slack("pgd 0.2 88.9 86.8-89.5 ... 1,200 drops"), True),
        (with_slack("pgd 0.2 89.9"), False),
    ],
)
def test_expected_lines(expected, holds):
    printed = "pgd   0.2  88.2  86.8-89.6\nat -3.5 dB, of 1,200\ndrops"
    assert (first_missing(expected, printed) is None) == holds
