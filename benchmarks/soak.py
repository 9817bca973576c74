"""Runs a seeded random mix of operations and faults on several sessions. Fails on a hang, misplaced output or leak."""

import argparse
import asyncio
import atexit
import contextlib
import dataclasses
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

from langcode.errors import CellTimeoutError, CheckpointError, LangcodeError
from langcode.jupyter import Jupyter, KernelPool, Limits, Sandbox

HANG_SECONDS = 60
ROUND = 250
"""Each session does this many operations in a round. After each round, the host is made to run out of descriptors."""
WAIT = "import time; time.sleep(600)"
TAKE_DESCRIPTORS = """
import contextlib, os, resource
limit, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
resource.setrlimit(resource.RLIMIT_NOFILE, (64, limit[1]))
with contextlib.suppress(OSError):
    while True:
        held.append(os.dup(0))
"""
GIVE_DESCRIPTORS_BACK = "[*map(os.close, held)]; resource.setrlimit(resource.RLIMIT_NOFILE, limit)"
MORE_WRITES = ["os.mkdir('extra')", "os.system('echo more > extra')", "os.link('saved.txt', 'extra')"]
SHOW_SAVED = "assert not os.path.exists('extra'); print(saved, Path('saved.txt').read_text())"


def save(tag):
    """Return code that puts the tag in a variable and in a file."""
    return f"import os; from pathlib import Path; saved = '{tag}'; Path('saved.txt').write_text(saved)"


class Driver:
    """Runs random operations on one session.

    Each operation is a method. It takes `show`, code that prints a tag which is unique to this operation, and returns
    a result and the status which that result must have. Any other tag in the output has been misplaced.
    """

    def __init__(self, number, seed, options, pool):
        self.number, self.pool = number, pool
        if number % 4 > 1:  # A limit on the disk rules out a given folder, so half of the sessions have none.
            options = options | {"limits": dataclasses.replace(options["limits"], disk_bytes=None)}
        self.has_small_disk = options["limits"].disk_bytes is not None
        self.folder = tempfile.TemporaryDirectory()
        cwd = None if self.has_small_disk else self.folder.name
        self.jupyter = Jupyter.local(recover=number % 2 == 1, cwd=cwd, **options)
        self.random = random.Random(f"{seed}-{number}")
        self.faults = []
        self.done = Counter()
        self.last_progress = time.monotonic()

    def close(self):
        self.jupyter.close()
        self.folder.cleanup()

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

    def signal_kernel(self, number):
        """Send the kernel a signal. A sandbox has its own process ids, so the kernel is found by a unique name."""
        name = f"soak-{self.number}-{self.done.total()}"
        self.jupyter.run_cell(f"import os; print('{name}', end='', file=open('/proc/self/comm', 'w'))")
        pid = self.jupyter.run_cell("print(os.getpid())").stdout.strip()
        self.jupyter.checkpoint().close()  # This waits until the session's background work is done.
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if process.name() == name and re.search(rf"^NSpid:.*\s{pid}$", status, re.MULTILINE):
                    return process.send_signal(number)
        raise AssertionError("the kernel was not found")

    def kill(self, show):
        self.signal_kernel(signal.SIGKILL)
        return self.cell(show)

    def freeze(self, show):
        self.signal_kernel(signal.SIGSTOP)
        with contextlib.suppress(CellTimeoutError):
            self.jupyter.run_cell("1", 300)
        return self.cell(show)

    def hurt_template(self, show):
        """Kill or stop a template or a spare kernel, and start a kernel."""
        waiting = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                is_plain = "profile-" in process.cwd()
                is_for_sandboxes = (
                    process.name() != "bwrap" and "forking.boot.main" in process.parent().cmdline()
                )
                if is_plain or (is_for_sandboxes and process.parent().name() == "bwrap"):
                    waiting.append(process)
        for process in self.random.sample(waiting, len(waiting))[:1]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(self.random.choice([signal.SIGKILL, signal.SIGSTOP]))
        return self.lease(show)

    def lease(self, show):
        with self.pool.acquire() as jupyter:
            return jupyter.run_cell(show), "ok"

    def cancel(self, show):
        """Cancel a request at any point: waiting for a slot, starting, running, forking or closing."""

        async def request():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.random.random() * 0.3), self.pool.acquire() as jupyter:
                    await jupyter.run_cell("print('tag-changed')")
                    await jupyter.restore(await jupyter.checkpoint())
                    await jupyter.run_cell(self.random.choice(["1", WAIT]))

        asyncio.run(request())
        return self.cell(show)

    def no_descriptors(self, show):
        self.jupyter.run_cell(f"saved = '{self.tag}'" + TAKE_DESCRIPTORS)
        try:
            self.jupyter.checkpoint()
        except CheckpointError:
            return self.jupyter.run_cell(f"{GIVE_DESCRIPTORS_BACK}; print(saved)"), "ok"
        raise AssertionError("a checkpoint was taken with no descriptors")

    def no_disk(self, show):
        result = self.jupyter.run_cell("with open('fill', 'wb') as file: file.write(bytes(2**24))")
        assert "Limits.disk_bytes" in result.text, result.text
        if self.random.random() < 0.5:
            self.jupyter.restart()
        return self.jupyter.run_cell(f"import os; os.remove('fill'); {show}"), "ok"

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

    def write(self, show):
        self.jupyter.files.write("note.txt", self.tag.encode())
        self.jupyter.run_cell("from pathlib import Path; Path('note.txt').replace('moved.txt')")
        return self.jupyter.run_cell("print(Path('moved.txt').read_text())"), "ok"

    def undo_writes(self, show):
        self.jupyter.run_cell(save(self.tag))
        with self.jupyter.checkpoint(files=True) as point:
            self.jupyter.run_cell(f"{save('tag-changed')}; {self.random.choice(MORE_WRITES)}")
            report = self.jupyter.restore(point)
        assert report.complete, report
        return self.jupyter.run_cell(SHOW_SAVED), "ok"

    def preview(self, show):
        """Preview a cell that writes, and may then fail, crash or time out. Nothing of it may remain."""
        self.jupyter.run_cell(save(self.tag))
        ending = self.random.choices(["", "[][3]", "os._exit(3)", WAIT], [6, 2, 2, 1])[0]
        code = f"{save('tag-changed')}; {self.random.choice(MORE_WRITES)}; {ending}"
        with self.jupyter.preview(code, timeout=300 if ending == WAIT else None) as tried:
            assert tried.report.complete, tried.report
            if not ending:
                assert "saved" in [each.name for each in tried.changes.variables], tried.changes
                assert "saved.txt" in [each.name for each in tried.changes.files], tried.changes
        return self.jupyter.run_cell(SHOW_SAVED), "ok"

    def commit(self, show):
        self.jupyter.run_cell(save("tag-changed"))
        report = self.jupyter.preview(save(self.tag)).commit()
        assert report.complete, report
        return self.jupyter.run_cell(SHOW_SAVED), "ok"

    def drive(self, operations):
        weights = {
            self.cell: 40,
            self.subprocess: 5,
            self.error: 12,
            self.restore: 6,
            self.fork: 2,
            self.lease: 1,
        }
        weights |= {
            self.timeout: 4,
            self.flood: 2,
            self.stuck: 0.3,
            self.stop: 12,
            self.abandon: 8,
            self.cancel: 2,
        }
        weights |= {self.crash: 4, self.kill: 4, self.freeze: 0.3, self.hurt_template: 0.2}
        weights |= {self.no_descriptors: 1, self.no_disk: 1 if self.has_small_disk else 0}
        weights |= {self.write: 4, self.undo_writes: 3, self.preview: 4, self.commit: 1}
        self.last_progress = time.monotonic()
        for operation in self.random.choices(list(weights), list(weights.values()), k=operations):
            self.tag = f"tag-{self.number}-{self.done.total()}."
            try:
                result, status = operation(f"print('{self.tag}')")
            except Exception as error:
                self.faults.append(("wrong outcomes", operation.__name__, repr(error)))
            else:
                self.check(operation.__name__, result, status)
            self.done[operation.__name__] += 1
            self.last_progress = time.monotonic()

    def check(self, name, result, status):
        tags = set(re.findall(r"tag-(?:changed|\d+-\d+\.)", result.stdout))
        must_print = status in ("ok", "error", "died") and name != "abandon"
        if tags - {self.tag} or (must_print and not tags) or (name == "abandon" and tags):
            self.faults.append(("misplaced outputs", name, result.text[:300]))
        if result.status != status:
            self.faults.append(("wrong outcomes", name, result.text[-300:]))


def starve_host(chance, options, driver):
    """Check that with only a few free descriptors in the host, each call works or raises a `LangcodeError`."""
    limit, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 32, limit[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                held.append(os.dup(0))
        while held and len(held) > chance.randrange(16):
            with contextlib.suppress(LangcodeError), Jupyter.local(**options) as jupyter:
                jupyter.restore(jupyter.checkpoint())
                break
            os.close(held.pop())
    except Exception as error:
        driver.faults.append(("wrong outcomes", "starve_host", repr(error)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)
        for descriptor in held:
            os.close(descriptor)


def census(options):
    """Count the host's processes, threads and descriptors, and the temporary files and journals on disk.

    A few sessions are run first, to start what is meant to stay: the supervisor, a template, a spare and some threads.
    """
    for number in [0, 2] * 3:  # One of each kind.
        with contextlib.closing(Driver(number, 0, options, None)) as driver:
            driver.jupyter.preview("1").discard()
    time.sleep(2)
    me = psutil.Process()
    return Counter(
        processes=len(me.children(recursive=True)),
        threads=me.num_threads(),
        descriptors=me.num_fds(),
        files=len(list(Path(tempfile.gettempdir()).rglob("*"))),
    )


def leftovers():
    """Name the descriptors and the temporary files that there are, to show what has leaked."""
    names = [str(path.relative_to(tempfile.gettempdir())) for path in Path(tempfile.gettempdir()).rglob("*")]
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            names.append(f"descriptor {path.name}: {path.readlink()}")
    return sorted(names)


def run_round(drivers, operations):
    """Run this many operations on every session at once, and return how many sessions hung."""
    threads = {threading.Thread(target=each.drive, args=[operations], daemon=True): each for each in drivers}
    for thread in threads:
        thread.start()
    for thread, driver in threads.items():
        thread.join(1)
        while thread.is_alive() and time.monotonic() - driver.last_progress < HANG_SECONDS:
            thread.join(1)
    return sum(thread.is_alive() for thread in threads)


def run_part(seed, arguments, options, before):
    """Run the operations on new sessions, close them, and look for leaks. Return whether all was well."""
    chance, hangs, began = random.Random(seed), 0, time.monotonic()
    with KernelPool(size=1, max_active=3, **options) as pool:
        drivers = [Driver(number, seed, options, pool) for number in range(arguments.sessions)]
        for left in range(arguments.operations // arguments.sessions, 0, -ROUND):
            if hangs := run_round(drivers, min(left, ROUND)):
                break
            starve_host(chance, options, drivers[0])
        for driver in drivers:
            driver.close()
    deadline = time.monotonic() + 15  # The library's worker threads end after 10 idle seconds.
    while (leaks := census(options) - before) and time.monotonic() < deadline:
        pass

    faults = [fault for driver in drivers for fault in driver.faults]
    counts = {
        "hangs": hangs,
        **{
            kind: sum(fault[0] == kind for fault in faults)
            for kind in ("misplaced outputs", "wrong outcomes")
        },
        **{f"leaked {kind}": leaks[kind] for kind in before},
    }
    done = sum((driver.done for driver in drivers), Counter())
    print(
        f"Seed {seed}, {time.monotonic() - began:.0f} s, {done.total()} operations: {dict(done.most_common())}"
    )
    print(*faults[:10], ", ".join(f"{count} {kind}" for kind, count in counts.items()), sep="\n", flush=True)
    if leaks:
        print(*leftovers(), sep="\n", flush=True)
    return not any(counts.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=5000, help="in each part")
    parser.add_argument(
        "--parts", type=int, default=1, help="each has its own seed, and ends with a check for leaks"
    )
    parser.add_argument("--sessions", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1, help="of the first part")
    parser.add_argument(
        "--sandbox", action="store_true", help="run in sandboxes, some of whose disks are filled"
    )
    arguments = parser.parse_args()
    limits = Limits(output_bytes=1 << 20, disk_bytes=8 << 20 if arguments.sandbox else None)
    options = {"limits": limits, "sandbox": Sandbox() if arguments.sandbox else None}
    # Everything that the library writes goes to one folder, where it can be counted.
    tempfile.tempdir = os.environ["TMPDIR"] = os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="soak-")
    atexit.register(shutil.rmtree, tempfile.tempdir, ignore_errors=True)
    before = census(options)
    seeds = range(arguments.seed, arguments.seed + arguments.parts)
    passed = [run_part(seed, arguments, options, before) for seed in seeds]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
