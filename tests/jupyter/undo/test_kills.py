"""The journal outlives any kill, and is a stored format."""

import contextlib
import json
import os
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from langcode._kernel.files import abandoned, places
from langcode._kernel.files.journal import Journal
from langcode.jupyter import Jupyter
from tests.jupyter.undo.support import listing, meanwhile, needs_posix, run
from tests.support.processes import eventually, is_running

HOST = """
import sys
if sys.argv[1] == "scanned" and sys.platform == "linux":
    import resource
    del resource.prlimit
from langcode.jupyter import Jupyter, Sandbox
jupyter = Jupyter.local(cwd=sys.argv[3], sandbox=Sandbox() if sys.argv[1] == "sandboxed" else None)
jupyter.expose(lambda: print("ready", flush=True), "ready", read_only=True)
jupyter.preview(sys.argv[2] + "\\nimport time; time.sleep(0.1); ready(); time.sleep(600)")
"""
DAMAGE = """
import os
os.remove('sub/data.bin')
for name in ('keep.txt', 'new.txt'):
    with open(name, 'w') as file: file.write('cell')
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return Path(places.home())


def kill_in_a_preview(folder, way, *, everything):
    if sys.platform != "linux" and way != "scanned":
        pytest.skip("Only Linux tells of writes.")
    with subprocess.Popen([sys.executable, "-c", HOST, way, DAMAGE, folder], stdout=subprocess.PIPE) as host:
        assert host.stdout.readline().strip() == b"ready"
        processes = [*psutil.Process(host.pid).children(recursive=True), psutil.Process(host.pid)]
        for process in processes if everything else ():
            process.suspend()
        for process in processes if everything else processes[-1:]:
            with contextlib.suppress(psutil.NoSuchProcess):  # A sandbox's processes die with its first one.
                process.kill()
    assert eventually(lambda: not any(is_running(each.pid) for each in processes))


def first_words(folder):
    with Jupyter.local(cwd=folder) as jupyter:
        return jupyter.run_cell("None").text


@pytest.mark.parametrize("way", ["exact", "sandboxed"])
def test_a_killed_hosts_preview_is_undone_at_once(folder, way, bubblewrap):
    before = listing(folder)
    kill_in_a_preview(folder, way, everything=False)
    assert listing(folder) == before
    assert "keep.txt, new.txt, sub/data.bin" in first_words(folder)


@pytest.mark.parametrize("way", ["exact", "sandboxed", "scanned"])
def test_after_everything_is_killed_the_next_start_undoes_it_and_says_so(request, folder, home, way):
    if way == "sandboxed":
        request.getfixturevalue("bubblewrap")
    before = listing(folder)
    kill_in_a_preview(folder, way, everything=True)
    assert not (folder / "sub" / "data.bin").exists()
    assert "ended in the middle of a preview" in first_words(folder)
    assert (listing(folder), first_words(folder), os.listdir(home / "journals")) == (before, "", [])


def test_what_has_changed_since_the_kill_is_not_touched(folder):
    kill_in_a_preview(folder, "exact", everything=True)
    (folder / "keep.txt").write_text("edited")
    (folder / "mine.txt").touch()
    notice = first_words(folder)
    assert sorted(path.name for path in folder.iterdir()) == ["keep.txt", "link", "mine.txt", "sub"]
    assert ((folder / "keep.txt").read_text(), (folder / "sub" / "data.bin").exists()) == ("edited", True)
    assert Path(notice.partition("are kept: keep.txt (")[2].partition(")")[0]).read_text() == "one\ntwo\n"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the supervisor.")
def test_a_preview_whose_supervisor_is_killed_is_undone(folder):
    before = listing(folder)
    program = """
import sys, psutil
from langcode.jupyter import Jupyter
jupyter = Jupyter.local(cwd=".")
jupyter.run_cell("x = 1")
jupyter.expose(lambda: psutil.Process().children()[0].kill(), "kill", read_only=True)
try:
    jupyter.preview(sys.argv[1] + "kill(); import time; time.sleep(600)")
except Exception as error:
    print(type(error).__name__)
print(jupyter.run_cell("open('keep.txt').readline()").text)
"""
    said = subprocess.check_output([sys.executable, "-c", program, DAMAGE], cwd=folder, text=True)
    assert (listing(folder), "'one\\n'" in said, "state is lost" in said) == (before, True, True), said


def test_a_preview_that_ended_on_a_full_disk_is_not_undone_again_after_a_kill(scanned, folder, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    meanwhile(scanned, lambda: [monkeypatch.setattr(Journal, name, fail) for name in ("record", "_rewrite")])
    scanned.preview("meanwhile()")
    (path,) = Path(places.home()).glob("journals/*/*/journal.jsonl")
    with contextlib.closing(Journal(str(path.parent))) as as_on_disk:
        assert (list(as_on_disk.marks), as_on_disk.provisional) == ([0], set())


def test_a_running_preview_is_left_alone_by_a_session_that_starts_beside_it(both_ways, folder):
    seen = []
    meanwhile(both_ways, lambda: seen.extend([first_words(folder), (folder / "keep.txt").read_text()]))
    assert both_ways.preview(f"{DAMAGE}meanwhile()").report.complete
    assert seen == ["", "cell"]


@needs_posix
def test_only_the_owner_can_read_a_journal_and_it_goes_with_its_session(both_ways, folder, home):
    with both_ways.checkpoint(exact=False):
        run(both_ways, DAMAGE)
        (journal,) = home.glob("journals/*/*/journal.jsonl")
        assert [stat.S_IMODE(path.stat().st_mode) for path in (home, journal.parent, journal)] == [
            0o700,
            0o700,
            0o600,
        ]
    both_ways.close()
    assert (os.listdir(home / "journals"), (folder / "keep.txt").read_text()) == ([], "cell")


def install_fixture(folder, home, **header):
    """A version 1 journal of a killed preview, which removed `only.csv` and `old/`, and made `made/`."""
    journal = Path(places.journals_of(str(home), str(folder))) / "1-fixture"
    shutil.copytree(Path(__file__).with_name("fixtures") / "journal-v1", journal)
    first, rest = (journal / "journal.jsonl").read_text().replace("/project", str(folder)).split("\n", 1)
    (journal / "journal.jsonl").write_text(f"{json.dumps(json.loads(first) | header)}\n{rest}")
    (folder / "made").mkdir(0o700)
    return journal


@needs_posix
def test_a_journal_of_version_1_opens_even_if_its_last_line_is_cut_short(folder, home):
    journal = install_fixture(folder, home)
    with (journal / "journal.jsonl").open("a") as file:
        file.write('["change","/')
    assert "made, old, old/link, only.csv" in first_words(folder)
    assert ((folder / "only.csv").read_text(), os.readlink(folder / "old" / "link")) == (
        "a,b\n",
        "../only.csv",
    )
    assert (stat.S_IMODE((folder / "only.csv").stat().st_mode), (folder / "made").exists()) == (0o640, False)


@needs_posix
def test_a_journal_of_a_later_version_is_named_and_kept(folder, home):
    journal = install_fixture(folder, home, version=2)
    assert ("Upgrade langcode" in first_words(folder), journal.exists()) == (True, True)


@needs_posix
def test_old_kept_files_go_but_a_journal_stays_while_it_has_something_to_undo(folder, home):
    journal, old, new = install_fixture(folder, home), home / "kept" / "old", home / "kept" / "new"
    for each in (old, new):
        each.mkdir(parents=True)
    for each in (old, journal):
        os.utime(each, (0, time.time() - (places.KEPT_DAYS + 1) * 86_400))
    abandoned.expire(str(home))
    assert [each.exists() for each in (old, new, journal)] == [False, True, True]
    shutil.rmtree(folder)
    os.utime(journal, (0, 0))
    abandoned.expire(str(home))
    assert not journal.exists()
