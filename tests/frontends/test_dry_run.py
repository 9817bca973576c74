"""`run --dry-run` destroys nothing, and says "undone" only when that is true."""

import json
import os
import signal
import socket
import subprocess

import psutil
import pytest

from tests.frontends.serving import FOREVER
from tests.frontends.test_run import COMMAND, run  # noqa: F401
from tests.support.processes import eventually, is_running

# ruff: noqa: F811


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True)


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda each: each.name
)
def test_a_dry_run_that_is_killed_gives_the_file_back(tmp_path, number):
    (only := tmp_path / "only.csv").write_text("a\n1\n")
    arguments = [*COMMAND, "--dry-run", "-c", f"import os; os.remove('only.csv')\n{FOREVER}"]
    with subprocess.Popen(
        arguments,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # The tests may run under nohup.
    ) as command:
        assert command.stdout.readline().strip() == b"begun" and not only.exists()
        command.send_signal(number)
    if number == signal.SIGKILL:
        assert eventually(lambda: only.exists() and only.read_text() == "a\n1\n")
    else:
        assert (command.returncode, only.read_text()) == (128 + number, "a\n1\n")


def test_the_next_command_undoes_a_dry_run_whose_processes_were_all_killed_and_says_so(run, tmp_path):
    (only := tmp_path / "only.csv").write_text("a\n")
    arguments = [*COMMAND, "--dry-run", "-c", f"import os; os.remove('only.csv')\n{FOREVER}"]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        processes = [psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)]
        for stop in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                stop(process)
    assert eventually(lambda: not any(is_running(each.pid) for each in processes)) and not only.exists()
    done = run("-c", "print(open('only.csv').read(), end='')")
    assert done.stdout == "a\n" and "only.csv" in done.stderr


def test_writes_through_a_link_and_to_a_repository_are_listed_and_undone(tmp_path):
    work, data = tmp_path / "work", tmp_path / "data"
    work.mkdir()
    data.mkdir()
    (data / "prices.csv").write_text("100\n")
    os.symlink(data, work / "data")
    git(work, "init", "-q")
    git(work, "commit", "-q", "--allow-empty", "-m", "First")
    git(work, "branch", "idea")
    for code, listed in [
        ("open('data/prices.csv', 'w').close()\n!git branch -D idea", [str(data / "prices.csv"), ".git"]),
        ("import shutil; shutil.rmtree('.git')", [".git"]),
    ]:
        done = subprocess.run([*COMMAND, "--dry-run", "-c", code], cwd=work, capture_output=True, text=True)
        assert done.returncode == 0 and all(part in done.stderr for part in ["now undone", *listed])
        assert (data / "prices.csv").read_text() == "100\n"
        assert git(work, "log", "--format=%s", "idea") == "First\n"


def test_the_network_is_refused_unless_forced_and_then_the_undo_is_not_complete(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        code = f"import socket; socket.create_connection({listener.getsockname()}).close()"
        refused = run("--dry-run", "-c", code)
        assert refused.returncode == 1 and "add --force" in refused.stderr
        with pytest.raises(BlockingIOError):
            listener.accept()
        forced = run("--dry-run", "--force", "-c", code)
        listener.accept()[0].close()
        assert forced.returncode == 3 and "now undone" not in forced.stderr
        assert "127.0.0.1" in forced.stderr.partition("Not fully undone. This remains")[2]
        as_json = run("--dry-run", "--force", "--json", "-c", code)
    record = json.loads(as_json.stdout.splitlines()[-1])
    assert (as_json.returncode, record["complete"], record["kept"]) == (3, False, {})
    assert "127.0.0.1" in record["remaining"][0]
