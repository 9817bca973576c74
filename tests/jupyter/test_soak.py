import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


@pytest.mark.parametrize(
    "where", [[], pytest.param(["--sandbox"], marks=pytest.mark.slow)], ids=["plain", "sandboxed"]
)
def test_a_short_soak_finds_nothing(where, request):
    if where:
        request.getfixturevalue("bubblewrap")
    done = subprocess.run(
        [sys.executable, SOAK, "--operations", "320", *where], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "320 operations:" in done.stdout
