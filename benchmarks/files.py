"""Undoing files, and `map`, each as a ratio to a baseline in the same run.

python benchmarks/files.py [--files 100000] [--mebibytes 2048]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from baseline import Baseline, stock_start
from table import timed

from langcode.jupyter import Jupyter

WRITE_ONE = "_ = open('small.txt', 'w').write('x')"
WRITE_MANY = "for n in range(1000):\n    with open(f'{batch}/{n}.txt', 'w') as file: file.write('x' * 100)"
READ_MANY = "for n in range(1000):\n    with open(f'{batch}/{n}.txt') as file: file.read()"
NEW_BATCH = "import os, tempfile; batch = os.path.basename(tempfile.mkdtemp(dir='.'))"


def compare(name, ours, baseline, runs=15):
    """Each of the two returns the seconds of one run. They take turns."""
    pairs = [(ours(), baseline()) for _ in range(runs)]
    report(name, *map(statistics.median, zip(*pairs, strict=True)))


def report(name, ours, baseline):
    print(f"{name}: {ours * 1000:,.1f} ms against {baseline * 1000:,.1f} ms, {ours / baseline:.3g} times")


def large_folder(scratch, files, size):
    large, empty = Path(scratch, "large"), Path(scratch, "empty")
    empty.mkdir()
    for number in range(files):
        (large / f"part-{number % 100}").mkdir(parents=True, exist_ok=True)
        (large / f"part-{number % 100}" / f"{number}.bin").write_bytes(os.urandom(size // files))
    os.sync()

    def first_preview(folder):
        with Jupyter.local(cwd=folder) as jupyter:
            return timed(lambda: jupyter.preview(WRITE_ONE))

    first_preview(empty)
    compare(
        "A first preview, against an empty folder", lambda: first_preview(large), lambda: first_preview(empty)
    )

    def checkpoint(jupyter):
        start = time.perf_counter()
        point = jupyter.checkpoint()
        elapsed = time.perf_counter() - start
        point.close()
        time.sleep(0.02)
        return elapsed

    def restore(jupyter):
        with jupyter.checkpoint() as point:
            jupyter.run_cell(WRITE_ONE)
            return timed(lambda: jupyter.restore(point))

    with (
        Jupyter.local(cwd=large, track_files=True) as big,
        Jupyter.local(cwd=empty, track_files=True) as small,
    ):
        for name, work in (("checkpoint", checkpoint), ("restore", restore)):
            compare(
                f"A later {name}, against an empty folder", lambda w=work: w(big), lambda w=work: w(small), 41
            )


def cells(scratch):
    def cost(jupyter, code, *, setup, covered):
        jupyter.run_cell(setup)
        point = jupyter.checkpoint(files=True) if covered else None
        jupyter.run_cell("None")  # A fork makes the next cell copy the pages that it writes.
        elapsed = timed(lambda: jupyter.run_cell(code))
        if point is not None:
            point.close()
        time.sleep(0.1)
        return elapsed

    written = f"{NEW_BATCH}\n{WRITE_MANY}"
    with (
        Jupyter.local(cwd=tempfile.mkdtemp(dir=scratch)) as ours,
        Jupyter.local(cwd=tempfile.mkdtemp(dir=scratch)) as plain,
    ):
        for name, code, setup in (
            ("writes 1,000 new files", WRITE_MANY, NEW_BATCH),
            ("overwrites 1,000 files", WRITE_MANY, written),
            ("reads 1,000 files", READ_MANY, written),
        ):
            compare(
                f"A cell that {name} under a checkpoint, against none",
                lambda code=code, setup=setup: cost(ours, code, setup=setup, covered=True),
                lambda code=code, setup=setup: cost(plain, code, setup=setup, covered=False),
            )
        stock = Baseline()
        stock.run(f"import os; os.chdir({tempfile.mkdtemp(dir=scratch)!r})")
        clocked = f"{NEW_BATCH}; import time; start = time.perf_counter()\n{WRITE_MANY}"
        clocked += "\nspent = time.perf_counter() - start"
        note = Path(scratch, "spent")
        clocked += f"\nwith open({str(note)!r}, 'w') as file: file.write(str(spent))"
        compare(
            "Writing 1,000 files in a session that never covers files, against a stock kernel",
            lambda: (plain.run_cell(clocked), float(note.read_text()))[1],
            lambda: (stock.run(clocked), float(note.read_text()))[1],
        )
        stock.close()


def mapping(scratch, size):
    work, data = Path(scratch, "small"), Path(scratch, "frame.pickle")
    work.mkdir()
    load = f"import pandas; frame = pandas.read_pickle({str(data)!r})"
    cell = "mean = frame.iloc[:1000, 0].mean()"
    with Jupyter.local(cwd=work) as jupyter:
        jupyter.run_cell(
            f"import numpy, pandas; frame = pandas.DataFrame(numpy.random.rand({size // 64}, 8))"
        )
        jupyter.run_cell(f"frame.to_pickle({str(data)!r})")
        each = statistics.median(stock_start(load, cell) for _ in range(3))
        taken = timed(lambda: jupyter.map([cell] * 100, progress=False))
        report("map of 100 cells, against 100 stock kernels", taken, 100 * each)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--mebibytes", type=int, default=2048)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = os.path.join(folder, "state")
        cells(folder)
        large_folder(folder, options.files, options.mebibytes << 20)
        mapping(folder, 1 << 30)
