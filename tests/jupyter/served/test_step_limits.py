"""Steps never cause a shortage of memory or disk, and a folder of any size has them."""

import asyncio
import sys
from pathlib import Path

import pytest

from langcode._kernel.files import notebooks
from langcode.errors import UsageError
from langcode.jupyter import FileTracking, Jupyter, Limits, Sandbox
from langcode.jupyter._served import step_limits, steps
from langcode.jupyter._served.step_limits import Room
from langcode.jupyter._session.cell import Cell
from tests.support.notebook_client import NotebookClient

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has exact checkpoints.")


class Stepping:
    """Steps on a plain session, in this process, so that a test can set their limits."""

    def __init__(self, jupyter):
        self.jupyter, self.steps = jupyter, steps.Steps(jupyter._session)

    def run(self, code):
        async def work(session):
            async with self.steps.step("[1]", code):
                result = await session.run_now(Cell(code, Limits(), timeout=60))
            await self.steps.prepare_for_next_cell()
            return result

        return self.jupyter._run(work)

    def undo(self, count=1):
        return self.jupyter._run(lambda _: self.steps.undo(count))[1]

    def until_dropped(self):
        async def wait(_):
            async with asyncio.timeout(60):
                while self.steps.why_dropped is None:
                    await asyncio.sleep(0.01)

        self.jupyter._run(wait)


@pytest.fixture
def open_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(step_limits, "_LONGEST_PAUSE", 0.02)
    monkeypatch.setattr(steps, "_RESTING_SECONDS", 0.02)
    opened = []

    def open_one(**options):
        opened.append(Jupyter.local(**{"cwd": tmp_path, "recover": True, "track_files": True, **options}))
        return Stepping(opened[-1])

    yield open_one
    for jupyter in opened:
        jupyter.close()


@pytest.mark.parametrize(
    ("own", "folder", "limit", "usage", "prefix"),
    [
        ("0::/pod/notebook", "pod", "memory.max", "memory.current", ""),
        ("4:memory:/docker/abc\n0::/", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_containers_limit_counts_and_its_cached_files_do_not(
    tmp_path, monkeypatch, own, folder, limit, usage, prefix
):
    files = {
        "own": own,
        "meminfo": "MemTotal: 8192 kB\nMemFree: 1 kB\nMemAvailable: 4096 kB",
        "pod/notebook/memory.max": "max",
        f"{folder}/{limit}": "1000",
        f"{folder}/{usage}": "900",
        f"{folder}/memory.stat": f"anon 600\n{prefix}inactive_file 200\n{prefix}active_file 100",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, path in {"CGROUP_ROOT": "", "OWN_CGROUPS": "own", "MEMINFO": "meminfo"}.items():
        monkeypatch.setattr(step_limits, name, tmp_path / path)
    assert list(step_limits.system_rooms()) == [Room(8 * MIB, 4 * MIB), Room(1000, 400)]


@on_linux
def test_a_shortage_drops_the_steps_and_keeps_the_recovery(open_steps, monkeypatch):
    book = open_steps()
    book.run("n = 1")
    book.run("n = 2")
    monkeypatch.setattr(step_limits, "system_rooms", lambda: [Room(1 << 40, 0)])
    book.until_dropped()
    with pytest.raises(UsageError, match="dropped, because memory was running out"):
        book.undo(2)
    book.run("n = 3; import ctypes; ctypes.string_at(0)")
    assert book.run("n").text == "2"


@on_linux
@pytest.mark.slow
def test_old_steps_are_linuxs_first_victims_and_a_restored_kernel_is_not(open_steps):
    def score_of(point):
        return [
            Path(f"/proc/{pid}/oom_score_adj").read_text() for pid in step_limits._pids_of([point.variables])
        ]

    async def until_marked(session):
        async with asyncio.timeout(60):
            while score_of(book.steps._done[-1].before.point) != ["1000\n"]:
                await asyncio.sleep(0.01)
        return score_of(session.recovery.point)

    book, ours = open_steps(), Path("/proc/self/oom_score_adj").read_text()
    book.run("n = 1")
    assert book.jupyter._run(until_marked) == [ours]
    book.undo()
    assert book.run("int(open('/proc/self/oom_score_adj').read())").text == ours.strip()


@on_linux
@pytest.mark.slow
def test_steps_over_their_share_of_memory_are_dropped_but_for_the_last(open_steps, monkeypatch):
    monkeypatch.setattr(step_limits, "MEMORY_SHARE", 1e-6)
    book = open_steps()
    for number in range(2):
        book.run(f"n = {number}; data = b'x' * {200 * MIB}")
    book.until_dropped()
    assert "of the memory" in book.steps.why_dropped
    assert book.undo().complete and book.run("n").text == "0"


def test_steps_that_fill_the_disk_are_dropped(open_steps, monkeypatch, tmp_path):
    monkeypatch.setattr(step_limits, "MAX_DISK_BYTES", 3 * MIB)
    monkeypatch.setattr(steps, "_DISK_SECONDS", 0)
    book = open_steps()
    for letter in "abcde":
        book.run(f"with open('big', 'w') as file: file.write({letter!r} * {MIB})\ndel file")
    book.until_dropped()
    assert "disk" in book.steps.why_dropped
    assert book.undo().complete and (tmp_path / "big").read_text()[0] == "d"


@on_linux
def test_a_write_that_cannot_be_kept_goes_ahead_and_is_reported(open_steps, tmp_path):
    (tmp_path / "big").write_bytes(bytes(MIB))
    book = open_steps(track_files=FileTracking(max_bytes=MIB // 2))
    assert not book.run("open('big', 'w').write('small')").error
    report = book.undo()
    assert not report.complete and "big could not be kept" in str(report)


@on_linux
@pytest.mark.slow
def test_cells_that_fit_without_undo_fit_with_it(open_steps):
    """The array takes more than half of the limit, so even the running cell's own checkpoint has to go."""
    book = open_steps(sandbox=Sandbox(), limits=Limits(total_memory_bytes=1000 * MIB))
    book.run(f"import numpy as np, time; data = np.ones({600 * MIB}, 'u1')")
    for _ in range(2):
        result = book.run("for part in np.split(data, 100): part += 1; time.sleep(0.01)\ndel part")
        assert not result.error, result.text
    assert book.run("int(data.min())").text == "3"
    assert "only a copy of the variables" in str(book.undo())
    assert book.run("int(data.min()), int(data.max())").text == "(2, 2)"


@pytest.mark.slow
def test_a_huge_folder_is_not_scanned_and_the_undo_says_so(tmp_path):
    for number in range(notebooks.MAX_SCANNED_FILES + 1):
        (tmp_path / f"{number}.txt").write_text("old")
    with NotebookClient(tmp_path, portable=True) as book:
        book.value("open('7.txt', 'w').write('new')")
        assert book.value("%undo").startswith("Undone") and (tmp_path / "7.txt").read_text() == "old"
        book.value("!echo new > 7.txt")
        shown = book.value("%undo")
        assert shown.startswith("Only partly undone") and "holds more than 2,000 files" in shown


@pytest.mark.slow
def test_a_scan_copies_a_large_file_only_when_python_writes_it(tmp_path):
    with open(large := tmp_path / "large.bin", "wb") as file:
        file.truncate(size := notebooks.MAX_COPIED_BYTES + 1)
    with NotebookClient(tmp_path, portable=True, XDG_STATE_HOME=f"{tmp_path}-state") as book:
        book.value("n = 1")
        assert sum(path.stat().st_size for path in Path(f"{tmp_path}-state").rglob("*")) < MIB
        book.value("open('large.bin', 'w').close()")
        assert book.value("%undo").startswith("Undone") and large.stat().st_size == size
        book.value("!echo new > large.bin")
        assert "! large.bin: its earlier version could not be kept" in book.value("%undo")


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
def test_a_killed_kernel_leaves_its_cells_files_and_no_journal(tmp_path, portable):
    state = Path(f"{tmp_path}-state")
    with NotebookClient(tmp_path, portable=portable, XDG_STATE_HOME=str(state)) as book:
        book.value("open('result.txt', 'w').write('done')")
        book.value("%changes")
        (journal,) = state.rglob("journal.jsonl")
        book.manager.provisioner.process.kill()
    with NotebookClient(tmp_path, portable=portable, XDG_STATE_HOME=str(state)) as book:
        assert book.value("open('result.txt').read()") == "'done'"
        assert not journal.parent.exists()
