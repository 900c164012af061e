"""The run that each new one is compared with."""

import json
import platform
import re
from pathlib import Path

import torch

import advmimo
from advmimo import backends

PATH = Path(__file__).with_name("saved_run.json")
FORMAT_VERSION = 1


def save(lines):
    """A run of some benchmarks keeps the others' measures, if those are from the same machine."""
    saved = _load()
    kept = saved["measures"] if saved["machine"] == _machine() else {}
    run = {
        "format_version": FORMAT_VERSION,
        "machine": _machine(),
        "measures": kept | {name: measured for name, measured, _ in lines},
    }
    PATH.write_text(json.dumps(run, indent=2) + "\n", "utf-8")


def compare(lines):
    """A table of `(name, measured, aim)`, with the saved figures and the change in the first."""
    saved = _load()
    rows = [("", "now", "saved", "change", "")]
    for name, measured, aim in lines:
        before = saved["measures"].get(name, "")
        rows.append((name, measured, before, _change(before, measured), aim))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"now:   {_machine()}"
    yield f"saved: {saved['machine']}"
    for name, *figures, aim in rows:
        cells = map(str.rjust, figures, widths[1:])
        yield "  ".join([name.ljust(widths[0]), *cells, aim]).rstrip()


def _load():
    run = json.loads(PATH.read_text("utf-8")) if PATH.exists() else {}
    if run.get("format_version") == FORMAT_VERSION:
        return run
    return {"machine": f"no run of format {FORMAT_VERSION} in {PATH.name}", "measures": {}}


def _change(before, now):
    old, new = (re.match(r"\d+(\.\d+)?", text) for text in (before, now))
    if not old or not new or not float(old[0]):
        return ""
    return f"{float(new[0]) / float(old[0]) - 1:+.0%}"


def _machine():
    details = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", details.read_text() if details.exists() else "")
    return (
        f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, "
        f"{next(iter(backends.instruction_sets()), 'no kernels')}, "
        f"torch {torch.__version__}, advmimo {advmimo.__version__}"
    )
