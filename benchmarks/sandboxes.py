"""Opens many sandboxes at once, and measures how long each takes to open and how much memory it uses."""

import argparse
import contextlib
import resource
import statistics
import time

import psutil

from langcode.jupyter import Jupyter, Sandbox

MIB = 2**20


def memory():
    """Return the bytes used by the host's descendants (each shared page counted once), the host, and the machine."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total, psutil.Process().memory_info().rss, psutil.virtual_memory().used


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--preload", nargs="*", default=[], help="such as: pandas matplotlib.pyplot")
    options = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    Jupyter.local(sandbox=Sandbox(), preload=options.preload).close()
    before, descriptors, sessions, starts = memory(), psutil.Process().num_fds(), [], []
    with contextlib.ExitStack() as stack:
        for number in range(options.count):
            start = time.perf_counter()
            sessions.append(stack.enter_context(Jupyter.local(sandbox=Sandbox(), preload=options.preload)))
            assert (
                not sessions[-1].run_cell(f"import os; mine = {number}; open('{number}', 'w').close()").error
            )
            starts.append((time.perf_counter() - start) * 1000)
        for number, jupyter in enumerate(sessions):
            assert jupyter.evaluate("[mine, os.listdir()]") == [number, [str(number)]]
        each, host, machine = (
            (now - then) / options.count / MIB for now, then in zip(memory(), before, strict=True)
        )
        descriptors = (psutil.Process().num_fds() - descriptors) / options.count
        start = time.perf_counter()
    tenth = max(options.count // 10, 1)
    print(f"{options.count} sandboxes open at once, each with its own variable and file")
    print(
        f"Opening back to back took {sum(starts) / 1000:.1f} s, and closing {time.perf_counter() - start:.1f} s"
    )
    first, last = statistics.median(starts[:tenth]), statistics.median(starts[-tenth:])
    print(f"To a first result: {first:.0f} ms for the first tenth, and {last:.0f} ms for the last")
    print(
        f"Each holds {each:.1f} MiB in its processes, and {host:.2f} MiB and {descriptors:.0f} descriptors in the host"
    )
    print(f"The machine's used memory, with page tables and namespaces, grew by {machine:.1f} MiB for each")


if __name__ == "__main__":
    main()
