"""Tracked files, previews and `map`, each as a ratio to a baseline in the same run.

python benchmarks/files.py [--files 10000] [--mebibytes 1024]
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from baseline import Baseline

from langcode.jupyter import Jupyter


def seconds(work, runs=15, before=lambda: None):
    samples = []
    for _ in range(runs):
        before()
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def report(name, ours, baseline, target):
    print(
        f"{name}: {ours * 1000:,.1f} ms against {baseline * 1000:,.1f} ms, {ours / baseline:.3g} times ({target})"
    )


def space(folder):
    return sum(path.stat().st_blocks * 512 for path in Path(folder).rglob("*"))


def tracked_files(folder, files, size):
    project, store = Path(folder, "project"), Path(folder, "store")
    for number in range(files):
        (project / f"part-{number % 100}").mkdir(parents=True, exist_ok=True)
        (project / f"part-{number % 100}" / f"{number}.bin").write_bytes(os.urandom(size // files))

    def git(*words):
        options = ("-c", "core.compression=0", "-c", "gc.auto=0", "-c", "user.name=-", "-c", "user.email=-")
        subprocess.run(["git", *options, *words], cwd=project, check=True, capture_output=True)

    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(*words)
    store.mkdir()
    with Jupyter.local(cwd=project, track_files=True) as jupyter:
        tempfile.tempdir, usual = str(store), tempfile.tempdir
        start = time.perf_counter()
        first = jupyter.checkpoint()
        print(f"The first checkpoint: {time.perf_counter() - start:.1f} s")
        tempfile.tempdir = usual
        os.sync()
        status, one = seconds(lambda: git("status")), space(store)
        report("A later checkpoint, against git status", seconds(jupyter.checkpoint), status, "at most 2")

        def change():
            jupyter.run_cell("import time; open('small.txt', 'w').write(str(time.time()))")

        report(
            "A restore, against git status",
            seconds(lambda: jupyter.restore(first), 15, change),
            status,
            "at most 6",
        )
        points = [change() or jupyter.checkpoint() for _ in range(100)]
        print(f"{len(points)} checkpoints take {space(store) / one:.4f} times the space of one (under 1.1)")


def stock(*cells):
    """The time to the last cell's result."""
    start = time.perf_counter()
    kernel = Baseline()
    for cell in cells:
        kernel.run(cell)
    elapsed = time.perf_counter() - start
    kernel.close()
    return elapsed


def previews(folder, size):
    work, data = Path(folder, "small"), Path(folder, "frame.pickle")
    work.mkdir()
    load, cell = (
        f"import pandas; frame = pandas.read_pickle({str(data)!r})",
        "mean = frame.iloc[:1000, 0].mean()",
    )
    with Jupyter.local(cwd=work, track_files=False) as jupyter:
        jupyter.run_cell(
            f"import numpy, pandas; frame = pandas.DataFrame(numpy.random.rand({size // 64}, 8))"
        )
        jupyter.run_cell(f"frame.to_pickle({str(data)!r})")
        start = statistics.median(stock("1") for _ in range(5))
        for name, code in (("beside", "total = 1 + 1"), ("that reads", cell)):
            taken = seconds(lambda code=code: jupyter.preview(code).discard(), 7)
            report(f"A preview of a cell {name} the frame, against a stock start", taken, start, "under 0.25")
        each = statistics.median(stock(load, cell) for _ in range(3))
        taken = seconds(lambda: jupyter.map([cell] * 100, progress=False), 1)
        report("map of 100 cells, against 100 stock kernels", taken, 100 * each, "at most 0.05")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--mebibytes", type=int, default=1024)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tracked_files(scratch, options.files, options.mebibytes << 20)
        previews(scratch, options.mebibytes << 20)
