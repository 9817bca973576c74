"""A short run of `stress.py`. `make soak` has a long one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("way", "seed"), [("watched", 0), pytest.param("scanned", 1, marks=pytest.mark.slow)]
)
def test_no_outside_write_is_lost_and_no_report_is_falsely_complete(bubblewrap, way, seed):
    command = [sys.executable, "-m", "tests.jupyter.undo.stress", way, f"--seed={seed}", "--rounds=25"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert counts["outside writes"] and counts["complete: True"] and counts["fault: None"] < 25
