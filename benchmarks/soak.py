"""Seeded, mixed operations on concurrent sessions. Counts hangs, misplaced output and leaks; fails on any."""

import argparse
import os
import random
import re
import signal
import sys
import threading
import time
from collections import Counter

import psutil

from langcode.errors import CellTimeoutError
from langcode.jupyter import Jupyter, Limits

HANG_SECONDS = 60
WAIT = "import time; time.sleep(600)"


class Driver:
    """Each operation prints its own tag, and returns its result with the statuses that it may have."""

    def __init__(self, number, seed):
        self.number = number
        self.random = random.Random(f"{seed}-{number}")
        self.faults = []
        self.done = Counter()
        self.last_progress = time.monotonic()

    def cell(self, show):
        return self.jupyter.run_cell(f"{show}; 1 + 1"), "ok"

    def subprocess(self, show):
        return self.jupyter.run_cell(f"import os; os.system('echo {self.tag}')"), "ok"

    def error(self, show):
        return self.jupyter.run_cell(f"{show}; [][3]"), "error"

    def timeout(self, show, code=WAIT):
        try:
            return self.jupyter.run_cell(f"{show}\n{code}", 300), "timeout"
        except CellTimeoutError as error:
            return error.result, "timeout"

    def flood(self, show):
        return self.timeout(show, f"while True: print('{self.tag}', '#' * 4000)")

    def stuck(self, show):
        return self.timeout(show, "sum(range(10**13))")

    def stop(self, show):
        stream = self.jupyter.stream_cell(f"{show}; {WAIT}")
        time.sleep(self.random.random() / 200)
        self.jupyter.stop_execution()
        list(stream)
        return stream.result, "stopped"

    def abandon(self, show):
        next(self.jupyter.stream_cell(f"while True: {show}"))
        return self.cell("print(end='')")[0], "ok"

    def crash(self, show):
        return self.jupyter.run_cell(f"{show}; import os; os._exit(3)"), "died"

    def kill(self, show):
        os.kill(int(self.jupyter.run_cell("import os; print(os.getpid())").stdout), signal.SIGKILL)
        return self.cell(show)

    def restore(self, show):
        self.jupyter.run_cell(f"saved = '{self.tag}'")
        with self.jupyter.checkpoint() as point:
            self.jupyter.run_cell("saved = 'tag-changed'")
            self.jupyter.restore(point)
        return self.jupyter.run_cell("print(saved)"), "ok"

    def fork(self, show):
        with self.jupyter as parent:
            self.jupyter = parent.fork()
        return self.cell(show)

    def drive(self, operations):
        weights = {
            self.cell: 40,
            self.subprocess: 5,
            self.error: 12,
            self.timeout: 4,
            self.flood: 2,
            self.stuck: 0.3,
        }
        weights |= {
            self.stop: 12,
            self.abandon: 8,
            self.crash: 4,
            self.kill: 4,
            self.restore: 6,
            self.fork: 2,
        }
        self.jupyter = Jupyter.local(recover=self.number % 2 == 1, limits=Limits(output_bytes=1 << 20))
        for step, operation in enumerate(
            self.random.choices(list(weights), list(weights.values()), k=operations)
        ):
            self.tag = f"tag-{self.number}-{step}."
            try:
                result, status = operation(f"print('{self.tag}')")
            except Exception as error:
                self.faults.append(("wrong outcomes", operation.__name__, repr(error)))
            else:
                self.check(operation.__name__, result, status)
            self.done[operation.__name__] += 1
            self.last_progress = time.monotonic()
        self.jupyter.close()

    def check(self, name, result, status):
        tags = set(re.findall(r"tag-(?:changed|\d+-\d+\.)", result.stdout))
        must_print = status in ("ok", "error", "died") and name != "abandon"
        if tags - {self.tag} or (must_print and not tags) or (name == "abandon" and tags):
            self.faults.append(("misplaced outputs", name, result.text[:300]))
        if result.status != status:
            self.faults.append(("wrong outcomes", name, result.text[-300:]))


def census():
    me = psutil.Process()
    return Counter(
        processes=len(me.children(recursive=True)), threads=me.num_threads(), descriptors=me.num_fds()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=5000)
    parser.add_argument("--sessions", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    Jupyter.local().close()  # The supervisor, a template and the library's threads stay for the process's life.
    before = census()
    drivers = {}
    for number in range(options.sessions):
        driver = Driver(number, options.seed)
        thread = threading.Thread(
            target=driver.drive, args=[options.operations // options.sessions], daemon=True
        )
        drivers[thread] = driver
        thread.start()
    for thread, driver in drivers.items():
        while thread.is_alive() and time.monotonic() - driver.last_progress < HANG_SECONDS:
            thread.join(1)
    deadline = time.monotonic() + 5
    while (leaks := census() - before) and time.monotonic() < deadline:
        time.sleep(0.05)

    faults = [fault for driver in drivers.values() for fault in driver.faults]
    counts = {
        "hangs": sum(thread.is_alive() for thread in drivers),
        **{
            kind: sum(fault[0] == kind for fault in faults)
            for kind in ("misplaced outputs", "wrong outcomes")
        },
        **{f"leaked {kind}": leaks[kind] for kind in before},
    }
    done = sum((driver.done for driver in drivers.values()), Counter())
    print(*faults[:10], f"{done.total()} operations: {dict(done.most_common())}", sep="\n")
    print(", ".join(f"{count} {kind}" for kind, count in counts.items()))
    sys.exit(any(counts.values()))


if __name__ == "__main__":
    main()
