"""Running a shell block: bash reads it, and its advmimo commands run in this process."""

import io
import json
import re
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import advmimo.report
from advmimo_cli.main import main
from tests.docs import shrinking

_END = "\x1e"


def commands(block):
    """The words of each command, after bash has dealt with quotes, comments, loops and `&&`.

    Nothing is started: with no PATH, bash hands every command to the function that lists it. The
    shell is restricted, so a block that would write a file through `>` is an error.
    """
    # A function's name may have a slash, and then comes before the file of that name.
    scripts = {word for word in block.code.split() if re.fullmatch(r"[\w.-]*/[\w./-]+", word)}
    listing = [f"command_not_found_handle() {{ printf '%s\\0' \"$@\" $'{_END}' >&3; }}"]
    listing += [f'{name}() {{ command_not_found_handle {name} "$@"; }}' for name in scripts]
    # One after the other, so that their order is the page's.
    code = block.code.replace(" &\n", "\n")
    script = "\n".join(["PATH=/nonexistent", "exec 3>&1 >&2", *listing, "set -r", code])
    listed = subprocess.run(["bash", "-euc", script], capture_output=True, text=True)
    assert not listed.returncode, f"{block}: {listed.stderr}"
    return [each.split("\0")[:-1] for each in listed.stdout.split(f"{_END}\0")[:-1]]


@dataclass(frozen=True)
class Outcome:
    words: list[str]
    status: int
    printed: str
    """Standard output, and then standard error."""
    rows: list[dict]
    """The results behind the table of `attack` or `certify`."""

    def values(self, option):
        return [self.words[at + 1] for at, word in enumerate(self.words) if word == option]

    def __str__(self):
        return f"$ {shlex.join(self.words)}\n{self.printed}[status {self.status}]"


def run_advmimo(words):
    out, err = io.StringIO(), io.StringIO()
    table = mock.patch.object(
        advmimo.report, "print_evaluation", wraps=advmimo.report.print_evaluation
    )
    with redirect_stdout(out), redirect_stderr(err), table as printer:
        status = main(words[1:])
    rows = printer.call_args.args[0].rows if printer.called else []
    return Outcome(words, status, out.getvalue() + err.getvalue(), rows)


class Cluster(ExitStack):
    """The `dask` commands of a block, on a free port in place of the default one."""

    DEFAULT_ADDRESS = "tcp://127.0.0.1:8786"
    address = None

    def redirected(self, words):
        if self.DEFAULT_ADDRESS in words:
            assert self.address, "no scheduler was started"
        return [self.address if word == self.DEFAULT_ADDRESS else word for word in words]

    def start(self, words):
        file = Path("scheduler.json")
        more = {
            "scheduler": ["--port", "0", "--scheduler-file", file],
            "worker": ["--preload", shrinking.__file__],
        }[words[1]]
        more += ["--dashboard-address", "127.0.0.1:0"]
        process = subprocess.Popen([sys.executable, "-m", *self.redirected(words), *more])
        self.callback(process.wait)
        self.callback(process.terminate)
        while not (file.exists() and file.read_text().endswith("}")):
            assert process.poll() is None, words
            time.sleep(0.1)
        self.address = json.loads(file.read_text())["address"]
