"""Memory on Linux, in bytes. A job runs in a process of its own, so that the peak is its own."""

import re
import subprocess
import sys
from pathlib import Path


def run_apart(code, *arguments):
    """Runs Python code, which can import the modules of this folder."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stderr
    return done


def peak():
    """Not getrusage's, which starts from that of the process that forked this one."""
    return _status("VmHWM")


def start_measuring():
    """Forgets the peak so far, and gives what is resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
