"""A DataFrame's round trip against Parquet, the memory that a large file takes, and an exposed call's cost.

    python benchmarks/workspace.py [local] [sandboxed] [remote]

Times are medians of runs that alternate with their baseline. CPU time is that of all the processes involved.
"""

import contextlib
import hashlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from langcode.jupyter import Jupyter, JupyterServer, Sandbox

ROWS, RUNS, CALLS = 1_000_000, 5, 100
FILE_BYTES = 200_000_000


def frames():
    random = np.random.default_rng(0)
    numbers = pd.DataFrame({"id": np.arange(ROWS), "x": random.random(ROWS), "y": random.random(ROWS)})
    cities = random.choice(["Lagos", "Lima", "Oslo", "Pune"], ROWS)
    mixed = numbers.assign(
        when=pd.date_range("2024-01-01", periods=ROWS, freq="s", tz="UTC"),
        name=[f"customer {number}" for number in range(ROWS)],
        city=pd.Categorical(cities),
        count=pd.array(random.integers(0, 100, ROWS), "Int64"),
    )
    return {"numbers": numbers, "mixed": mixed, "repeated text": numbers.assign(city=cities)}


def cpu_seconds():
    total = 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total


def compare(work, baseline):
    samples = {work: [], baseline: []}
    for _ in range(RUNS + 1):
        for function, times in samples.items():
            others, own, start = cpu_seconds(), time.process_time(), time.perf_counter()
            function()
            wall, own = time.perf_counter() - start, time.process_time() - own
            times.append((wall, own + cpu_seconds() - others))
    (wall, cpu), (base_wall, base_cpu) = (
        map(statistics.median, zip(*times[1:], strict=True)) for times in samples.values()
    )
    ratios = f"{wall / base_wall:.2f}x ({cpu / base_cpu:.2f}x in CPU)"
    return f"{wall * 1000:.0f} ms against {base_wall * 1000:.0f} ms: {ratios}"


def frame_trip(jupyter, frame, folder):
    def trip():
        jupyter.set("frame", frame)
        return jupyter.get("frame")

    def parquet():
        frame.to_parquet(folder / "frame.parquet")
        return pd.read_parquet(folder / "frame.parquet")

    pd.testing.assert_frame_equal(trip(), frame)
    return compare(trip, parquet)


def peak_growth():
    """Gives a function that tells how far this process's resident memory has risen since now. Linux only."""

    def field(name):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith(name))

    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    start = field("VmRSS")
    return lambda: field("VmHWM") - start


def digest(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def file_trip(jupyter, folder):
    with open(folder / "source", "wb") as file:
        for _ in range(200):
            file.write(os.urandom(FILE_BYTES // 200))
    jupyter.set("peak_growth", peak_growth)
    jupyter.run_cell("growth = peak_growth()")
    growth, start = peak_growth(), time.perf_counter()
    jupyter.files.write("large", folder / "source")
    jupyter.files.download("large", folder / "copy")
    seconds, host, kernel = time.perf_counter() - start, growth(), int(jupyter.run_cell("growth()").text)
    assert digest(folder / "copy") == digest(folder / "source")
    return f"{seconds:.1f} s; memory grew {host / FILE_BYTES:.2f}x the file (host), {kernel / FILE_BYTES:.2f}x (kernel)"


def calls(jupyter):
    def cells():
        for _ in range(CALLS):
            jupyter.run_cell("pass")

    def exposed():
        assert not jupyter.run_cell(f"for n in range({CALLS}): echo(n)").error

    jupyter.expose(lambda value: value, "echo")
    return compare(exposed, cells)


@contextlib.contextmanager
def connect(kind, folder):
    if kind == "remote":
        with JupyterServer.launch(cwd=folder) as server, Jupyter.remote(server.url, server.token) as jupyter:
            yield jupyter
    else:
        with Jupyter.local(cwd=folder, sandbox=Sandbox() if kind == "sandboxed" else None) as jupyter:
            yield jupyter


def main():
    for kind in sys.argv[1:] or ["local", "sandboxed", "remote"]:
        with tempfile.TemporaryDirectory() as name, connect(kind, folder := Path(name)) as jupyter:
            print(kind)
            print("  200 MB file, there and back:", file_trip(jupyter, folder))
            print(f"  {CALLS} exposed calls against as many empty cells:", calls(jupyter))
            for label, frame in frames().items():
                print(
                    f"  set and get against Parquet, {label}:", frame_trip(jupyter, frame, folder), flush=True
                )


if __name__ == "__main__":
    main()
