"""How cost grows: with kernels, with cells, and under a flood."""

import contextlib
import resource
import statistics
import subprocess
import sys
import time

import psutil

from langcode.jupyter import Jupyter, Limits

MIB = 2**20


def kernels(count):
    """Start them, run a cell in each, and close them."""
    start = time.perf_counter()
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(Jupyter.local()).run_cell("1+1")
    return time.perf_counter() - start


def cells(count):
    with Jupyter.local() as jupyter:
        processes = psutil.Process(), psutil.Process(int(jupyter.run_cell("import os; os.getpid()").text))
        for _ in range(300):
            jupyter.run_cell("print('warm'); 0")
        before = [process.memory_info().rss for process in processes]
        start = time.perf_counter()
        for number in range(count):
            jupyter.run_cell(f"print('line {number}' * 100); {number}")
        seconds = time.perf_counter() - start
        return seconds, *((p.memory_info().rss - rss) / MIB for p, rss in zip(processes, before, strict=True))


def flood():
    """Peak growth of the host while nobody reads the stream, in units of `output_bytes`."""
    with Jupyter.local() as jupyter:
        before = psutil.Process().memory_info().rss
        stream = jupyter.stream_cell("while True: print('#' * 4096)", 3000)
        jupyter.run_cell("pass")
        assert stream.result.truncated
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / Limits().output_bytes


def main():
    if sys.argv[1:] == ["flood"]:
        print(f"An endless flood grows the host by {flood():.2f} times output_bytes (target: under 3)")
        return
    subprocess.run([sys.executable, __file__, "flood"], check=True)  # Alone, since a peak never falls.
    kernels(2)
    ratio = statistics.median(kernels(100) / statistics.mean(kernels(10) for _ in range(5)) for _ in range(3))
    print(f"100 kernels take {ratio:.1f} times as long as 10 (target: 10)")
    few = statistics.median(cells(1000)[0] for _ in range(5))
    many, host, kernel = cells(10_000)
    print(f"10,000 cells take {many / few:.1f} times as long as 1,000 (target: 10)")
    print(f"They grow the host by {host:.1f} MiB and the kernel by {kernel:.1f} MiB")


if __name__ == "__main__":
    main()
