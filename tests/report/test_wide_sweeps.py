"""A sweep with many axes stays readable in a terminal."""

import io

from rich.console import Console

from advmimo.experiments import parse_study, run_sweep
from advmimo.report import print_sweep

STUDY = """
task = "power"
arch = "model1"
aim = ["budget", "weakest_user"]
threat = ["shared", "offset"]
attack = ["random_sign"]
eps = [0.1, 0.2]
samples = 8
"""


def test_no_word_is_broken_and_no_number_lost(tmp_path):
    results = run_sweep(parse_study(STUDY), tmp_path / "out", workers=1)
    screens = []
    for width in (200, 60):
        print_sweep(results, Console(file=(text := io.StringIO()), width=width))
        screens.append({word.strip(";") for word in text.getvalue().split() if "─" not in word})
    assert screens[0] == screens[1]
