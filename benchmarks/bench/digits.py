"""`trainrelay run digits`, from the command's start to its end, beside a bare script."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.bench.results import OURS, Result, Target, interleaved, timed


def measure(scratch, quick):
    def run(*command):
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    script = Path(__file__).with_name("digits_script.py")
    contestants = {
        "bare script": partial(timed, run, sys.executable, "-P", script),
        OURS: partial(timed, run, sys.executable, "-m", "trainrelay", "run", "digits"),
    }
    samples = interleaved(contestants, 1 if quick else 5, warm_up=not quick)
    yield Result("Digits, trained and exported", "s", samples, [Target("bare script", 2.25)], True)
