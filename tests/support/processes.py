"""Watching the processes that a test has caused."""

import os
import subprocess
import sys
import sysconfig
import textwrap
import time
import venv

import psutil

KERNEL_ENV = os.environ.get("LANGCODE_TEST_ENV")
"""`make test-all` runs kernels in other environments than the tests' own."""

START_DESCENDANTS = """
import subprocess, sys
sleeper = [sys.executable, "-Sc", "import time; time.sleep(600)"]
away = dict(start_new_session=True, creationflags=getattr(subprocess, "DETACHED_PROCESS", 0))
away |= dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
children = [subprocess.Popen(sleeper), subprocess.Popen(sleeper, **away)]
print(*(child.pid for child in children))
subprocess.run([sys.executable, "-Sc", f"import subprocess; print(subprocess.Popen({sleeper}, **{away}).pid)"]);
"""
"""A cell that prints the ids of a child, a detached child, and a detached grandchild whose parent has ended."""


def is_running(pid):
    """A killed process shows as a zombie while its other threads still hold its files."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=20):
    """For what raises no event, such as the end of a process that is not our child."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def pid_of(jupyter):
    return int(jupyter.run_cell("__import__('os').getpid()").text.splitlines()[0])


def run_host(source, **options):
    """Run a program that uses langcode in a process of its own, and give what it printed."""
    program = "from langcode.jupyter import *\n" + textwrap.dedent(source)
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", "-c", program],
        capture_output=True,
        text=True,
        timeout=110,
        **options,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def make_environment(folder, with_packages=True):
    """A virtual environment that sees the tests' packages, but not langcode. Gives its own site folder."""
    venv.create(folder, symlinks=os.name != "nt")
    (site,) = folder.rglob("site-packages")
    if with_packages:
        (site / "shared.pth").write_text(sysconfig.get_path("purelib"))
    return site
