"""Each page's shell blocks run in order, in one folder, at the sizes of `shrinking`.

`pytest -m shell tests/docs` runs them. transcript.txt has what each command must print, in the
form of `first_missing`, and `outcomes` checks its table against its results and files.
"""

import re
import shlex
import shutil
import sys
import tomllib
from functools import cache
from pathlib import Path

import pytest
import torch

from advmimo.experiments import load_results
from tests.docs import inputs, outcomes, shrinking
from tests.docs.matching import first_missing, with_slack
from tests.docs.pages import BLOCKS, ROOT, SHELL, Block, by_page
from tests.docs.shell import Cluster, commands, run_advmimo

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs bash 4")

SHELL_BLOCKS = [block for block in BLOCKS if block.language in SHELL]
# inputs.py has stand-ins for the data that is to be downloaded.
RUN = [block for block in SHELL_BLOCKS if block.needs in (None, "a download")]
PAGES = by_page(block for block in RUN if "advmimo " in block.code)
_ENTRIES = Path(__file__).with_name("transcript.txt").read_text("utf-8").split("\n$ ")[1:]
TRANSCRIPT = dict(entry.split("\n", 1) for entry in _ENTRIES)
# Each stands alone, is slow, and may be on several pages.
PAPERS = [line for line in TRANSCRIPT if line.startswith("advmimo reproduce")]


@cache
def every_command():
    return [(block, words) for block in SHELL_BLOCKS for words in commands(block)]


@pytest.fixture
def _shell(readers_folder, tmp_path_factory, monkeypatch):
    """The pages share a cache. With one thread, a sweep runs its jobs in this process."""
    monkeypatch.setenv("ADVMIMO_CACHE", str(tmp_path_factory.getbasetemp() / "docs-cache"))
    torch.set_num_threads(1)


def run_small(words, redirected=list):
    inputs.provide(words)
    with pytest.MonkeyPatch.context() as patch:
        shrinking.shrink_defaults(patch.setattr)
        outcome = run_advmimo(redirected(shrinking.shrunk(words)))
    expected = TRANSCRIPT[shlex.join(words)]
    expected += "" if "[status" in expected else "\n[status 0]"
    print(outcome)
    missing = first_missing(expected, f"{outcome.printed}[status {outcome.status}]")
    assert not missing, f"{shlex.join(words)} does not print this line of transcript.txt: {missing}"
    outcomes.check(outcome)


def run_as_shown(block):
    """At full size, since that is what the page shows."""
    runs = [run_advmimo(words) for words in commands(block) if words[0] == "advmimo"]
    assert not [str(run) for run in runs if run.status]
    printed = "".join(run.printed for run in runs)
    assert not first_missing(with_slack(block.shown), printed), f"{block} prints:\n{printed}"


def make_results_for(words):
    """`advmimo report` may be given results that another page's command wrote."""
    wanted = {"--report", *words[2:]}
    run_small(next(other for _, other in every_command() if wanted <= set(other)))


def run_on_cluster(words, cluster):
    """The page has run this sweep before, and the cluster must come to the same numbers."""

    def rates():
        rows = load_results(out)["rows"]
        return [row["rate_ratio"] for row in rows if not row["privacy_eps"]]

    out = words[words.index("--out") + 1]
    here = rates()
    shutil.rmtree(out)
    run_small(words, cluster.redirected)
    assert rates() == pytest.approx(here, rel=1e-6)


@pytest.mark.shell
@pytest.mark.usefixtures("_shell")
@pytest.mark.parametrize("page", PAGES)
def test_page(page):
    for block in PAGES[page]:
        with Cluster() as cluster:
            for words in commands(block):
                if words[0] == "dask":
                    cluster.start(words)
                elif "--cluster" in words:
                    run_on_cluster(words, cluster)
                elif words[0] == "advmimo" and shlex.join(words) not in PAPERS:
                    if words[1] == "report" and not Path(words[2]).exists():
                        make_results_for(words)
                    run_small(words)


@pytest.mark.shell
@pytest.mark.usefixtures("_shell")
@pytest.mark.parametrize("line", PAPERS)
def test_paper(line):
    run_small(shlex.split(line))


@pytest.mark.shell
@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("block", [b for b in SHELL_BLOCKS if b.runs and b.shown], ids=str)
def test_output_that_a_page_shows(block):
    run_as_shown(block)


def test_listing_a_block_misses_no_command_and_starts_none(readers_folder):
    def listed(code):
        return commands(Block("page.md", 1, "sh", code, section=""))

    code = "a 'b c' | d  # no\nfor n in 1 2; do .ci/docs $n; done\n/bin/touch file\n"
    found = sorted(map(shlex.join, listed(code)))
    assert found == [".ci/docs 1", ".ci/docs 2", "/bin/touch file", "a 'b c'", "d"]
    with pytest.raises(AssertionError, match="restricted"):
        listed("advmimo info > file\n")
    assert not list(readers_folder.iterdir())


def test_every_command_is_checked_or_marked():
    ci = set((ROOT / ".ci/run").read_text("utf-8").split()) | {".ci/run"}
    unchecked = [
        f"{block}: {shlex.join(words)}"
        for block, words in every_command()
        if not (block.needs or words[0] == "dask" or shlex.join(words) in TRANSCRIPT)
        and not (block.ci and words[0] != "advmimo" and words[0] in ci)
    ]
    assert not unchecked, "add these to transcript.txt, or mark their blocks as pages.py says"


def test_every_entry_of_the_transcript_has_a_command_and_expects_output():
    assert TRANSCRIPT.keys() <= {shlex.join(w) for block, w in every_command() if block in RUN}
    assert all(expected.strip() for expected in TRANSCRIPT.values())


def test_extras_and_paths_of_commands_that_are_not_run_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for block, words in every_command():
        for word in words:
            if extras := re.fullmatch(r"\.\[(.*)\]", word):
                assert set(extras[1].split(",")) <= project["optional-dependencies"].keys(), block
            if word.startswith(("bench/", "tests/", ".ci/")):
                assert (ROOT / word).exists(), block
