"""What cells wrote goes back."""

import os
import random
import threading
from pathlib import Path

import anyio
import pytest

from langcode.errors import CheckpointError, UsageError, WorkspaceError
from langcode.frontends._system import System
from langcode.jupyter import FileTracking, Jupyter, Limits, Sandbox
from tests.jupyter.undo.support import listing, needs_posix, run
from tests.support.processes import KERNEL_ENV


def test_what_python_wrote_goes_back_and_comes_forward(anywhere, folder):
    before = listing(folder)
    code = """
import os, shutil
from pathlib import Path
Path('keep.txt').write_bytes(b'ONE\\ntwo\\n')
shutil.copytree('sub', 'copy')
os.rename('sub', 'moved')
os.remove('moved/data.bin')
"""
    preview = anywhere.preview(code)
    assert (preview.report.complete, listing(folder)) == (True, before), preview.report
    assert {each.name: each.kind for each in preview.changes.files if "/" not in each.name} == {
        "copy": "added",
        "keep.txt": "changed",
        "moved": "added",
        "sub": "removed",
    }
    assert preview.commit().complete
    assert (folder / "keep.txt").read_bytes() == b"ONE\ntwo\n"
    assert [name for name in listing(folder) if name.endswith("bin")] == ["copy/data.bin"]


@needs_posix
def test_files_go_back_whoever_wrote_them_and_a_persons_work_stays(anywhere, folder):
    before = listing(folder)
    point = anywhere.checkpoint(exact=False)
    run(
        anywhere,
        "!echo ONE > keep.txt; rm -r sub; mkdir -p new/empty; mv link moved; chmod 700 keep.txt\n"
        "import sqlite3; db = sqlite3.connect('shop.db'); db.execute('create table t (n)'); db.commit()",
    )
    assert anywhere.restore(point).complete
    assert listing(folder) == before

    run(anywhere, "!echo cell > keep.txt; echo cell > sub/data.bin; mkdir made")
    (folder / "keep.txt").write_text("edited")
    (folder / "made" / "notes.txt").write_text("added")
    anywhere.files.write("upload.csv", "a,b")
    report = anywhere.restore(point)
    assert (report.complete, list(report.files_left)) == (False, ["keep.txt", "made"])
    texts = [(folder / name).read_text() for name in ("keep.txt", "made/notes.txt", "upload.csv")]
    assert texts == ["edited", "added", "a,b"]
    assert (folder / "sub" / "data.bin").read_bytes() == b"\0\1"

    with anywhere.fork(exact=False) as branch:
        run(branch, "import os; _ = open(os.path.abspath('keep.txt'), 'a').write(' by the fork')")
        branch.files.write("for_the_fork.txt", "x")
        assert ((folder / "keep.txt").read_text(), (folder / "for_the_fork.txt").exists()) == (
            "edited",
            False,
        )
        assert branch.files.read("keep.txt") == b"edited by the fork"


def test_a_watched_undo_keeps_nothing_and_brings_back_the_very_same_files(watched, folder):
    def identities():
        return {
            path: (path.lstat().st_ino, path.is_file() and path.lstat().st_mtime_ns)
            for path in folder.rglob("*")
        }

    before = identities()
    preview = watched.preview("!echo more >> keep.txt; mv sub other; rm other/data.bin; touch keep.txt new")
    del before[folder / "link"]
    assert (str(preview.report), before.items() <= identities().items()) == ("", True)


def test_compiled_libraries_are_seen(jupyter, folder):
    before = listing(folder)
    code = """
import duckdb, polars, pyarrow, pyarrow.parquet
polars.DataFrame({'a': [1]}).write_csv('keep' + '.txt')
pyarrow.parquet.write_table(pyarrow.table({'a': [1]}), 'sub/data' + '.bin')
duckdb.sql("copy (select 1) to 'new.parquet'")
"""
    preview = jupyter.preview(code)
    assert [each.name for each in preview.changes.files] == ["keep.txt", "new.parquet", "sub/data.bin"]
    assert (preview.report.files_left, listing(folder)) == ({}, before)


@pytest.mark.parametrize("way", ["exact", "sandboxed", "scanned"])
def test_writes_outside_the_folder_and_through_links_go_back(way, open_session, folder):
    outside = folder.with_name("outside")
    outside.mkdir()
    for name in ("a.csv", "b.csv", "c.csv"):
        (outside / name).write_text(name)
    if os.name != "nt":
        (folder / "data").symlink_to(outside)
    data = str(outside) if os.name == "nt" else "data"
    jupyter = open_session(way, **{"sandbox": Sandbox(write=[outside])} if way == "sandboxed" else {})
    before = listing(folder.parent)
    code = f"""
import os, shutil
with open(os.path.join({data!r}, 'a.csv'), 'w') as file: file.write('lost')
os.remove({str(outside / "b.csv")!r})
shutil.move({str(outside / "c.csv")!r}, 'c.csv')
"""
    preview = jupyter.preview(code)
    names = {each.name for each in preview.changes.files}
    assert names == {"c.csv", *(str(outside / name) for name in ("a.csv", "b.csv", "c.csv"))}
    assert (preview.report.complete, listing(folder.parent)) == (True, before)


def test_a_folder_that_exists_only_in_a_sandbox_goes_back_even_when_it_is_full(bubblewrap):
    limits = Limits(disk_bytes=10 << 20)
    with Jupyter.local(KERNEL_ENV, sandbox=Sandbox(), limits=limits) as jupyter:
        jupyter.files.write("keep.txt", content := os.urandom(6 << 20))
        for command in ("mv keep.txt other", "rm keep.txt; head -c 20M /dev/zero > large"):
            preview = jupyter.preview(f"!{command}")
            assert (len(preview.changes.files), str(preview.report)) == (2, "")
            assert [file.path for file in jupyter.files.list()] == ["keep.txt"]
            assert jupyter.files.read("keep.txt") == content


def test_a_write_whose_original_cannot_be_kept_is_refused(open_session, folder):
    jupyter, before = open_session("exact", track_files=FileTracking(max_bytes=5)), listing(folder)
    refused = jupyter.preview("open('keep.txt', 'w')")
    assert (refused.result.exception.name, listing(folder)) == ("OSError", before)
    assert "keep.txt could not be kept" in refused.result.text and "max_bytes" in refused.result.text
    moved = jupyter.preview("!mv keep.txt other.txt; rm -r sub")  # These need no copy.
    assert (moved.result.text, moved.report.complete, listing(folder)) == ("", True, before)


def test_readers_of_a_file_see_its_old_bytes_again(watched, folder):
    run(watched, "import numpy; numpy.save('a.npy', [1, 2]); mapped = numpy.load('a.npy', mmap_mode='r')")
    with (folder / "keep.txt").open() as reader:
        watched.preview("numpy.save('a.npy', [7, 8]); open('keep.txt', 'w').close()")
        assert (run(watched, "mapped.tolist()"), reader.read()) == ("[1, 2]", "one\ntwo\n")


def test_writes_through_a_mapping_that_was_made_earlier_go_back(jupyter, folder):
    run(jupyter, "import numpy; mapped = numpy.memmap('a.bin', 'u1', 'w+', shape=4); mapped[:] = 1")
    report = jupyter.preview("mapped[0] = 9").report
    assert not report.complete or (folder / "a.bin").read_bytes() == b"\1" * 4
    assert report.complete or "a.bin" in report.files_left


def test_a_log_that_a_preview_opened_can_be_written_after_the_commit(watched, folder):
    for name in ("new.log", "keep.txt"):
        preview = watched.preview(f"log = open({name!r}, 'a', buffering=1); log.write('1\\n')")
        assert preview.report.complete, preview.report
        assert preview.commit().complete
        run(watched, "log.write('2\\n')")
        assert (folder / name).read_text().endswith("1\n2\n")
        assert watched.preview("log.write('3\\n')").report.complete
        assert (folder / name).read_text().endswith("1\n2\n")


def test_a_file_whose_writer_has_state_of_its_own_is_left_and_named(jupyter, folder):
    run(jupyter, "import gzip; packed = gzip.open('a.gz', 'wb'); packed.write(b'1'); packed.flush()")
    report = jupyter.preview("packed.write(b'2'); packed.flush()").report
    assert (report.complete, report.files_left) == (False, {"a.gz": "the kernel has it open for writing"})
    assert run(jupyter, "packed.close(); gzip.open('a.gz').read()") == "b'12'"


def test_a_change_that_keeps_the_size_and_the_time_is_seen(both_ways, folder):
    point = both_ways.checkpoint(exact=False)
    code = "s = os.stat(p := 'keep.txt'); open(p, 'r+').write('ONE'); os.utime(p, ns=(0, s.st_mtime_ns))"
    run(both_ways, f"import os; {code}")
    both_ways.restore(point)
    assert (folder / "keep.txt").read_text() == "one\ntwo\n"


def test_a_scan_finds_rewrites_where_times_are_whole_seconds_and_the_clock_is_behind(
    scanned, folder, monkeypatch
):
    def coarse(path, **options):
        status = lstat(path, **options)
        times = {
            name: (getattr(status, name) // 10**9 - 3600) * 10**9 for name in ("st_mtime_ns", "st_ctime_ns")
        }
        return os.stat_result(
            status, times | {"st_mtime": status.st_mtime - 3600, "st_ctime": status.st_ctime - 3600}
        )

    lstat = os.lstat
    monkeypatch.setattr(os, "lstat", coarse)
    for _ in range(3):  # At least one of them falls within a single second.
        (folder / "keep.txt").write_text("old")
        report = scanned.preview("for name in ('keep.txt', 'new'): open(name, 'w').write('new')").report
        assert (report.complete, (folder / "keep.txt").read_text(), (folder / "new").exists()) == (
            True,
            "old",
            False,
        )


OPERATIONS = [
    "write(a, {n})",
    "open(a, 'a').write('more')",
    "os.makedirs(a)",
    "os.unlink(a)",
    "shutil.rmtree(a)",
    "os.rename(a, b)",
    "os.symlink(b, a)",
    "os.link(a, b)",
    "os.chmod(a, {mode})",
]


@needs_posix
@pytest.mark.parametrize("seed", range(int(os.environ.get("LANGCODE_SEEDS", 3))))
def test_random_operations_are_undone_and_redone(both_ways, folder, seed):
    jupyter, chance = both_ways, random.Random(seed)
    run(jupyter, "import contextlib, os, shutil\ndef write(a, n): open(a, 'w').write('x' * n)")
    points = [(jupyter.checkpoint(exact=False), listing(folder))]
    for _ in range(12):
        lines = []
        for _ in range(12):
            a, b = ("/".join(chance.choices(["sub", "keep.txt", "c"], k=chance.randint(1, 3))) for _ in "ab")
            operation = chance.choice(OPERATIONS).format(
                n=chance.randrange(3), mode=chance.choice([0o700, 0o755, 0o555])
            )
            lines.append(f"a, b = {a!r}, {b!r}\nwith contextlib.suppress(OSError): {operation}")
        run(jupyter, "\n".join(lines))
        points.append((jupyter.checkpoint(exact=False), listing(folder)))
        point, expected = chance.choice(points)
        assert jupyter.restore(point).files_left == {}
        assert listing(folder) == expected


@needs_posix
@pytest.mark.parametrize(
    "trick",
    [
        "shutil.rmtree('sub'); os.symlink('../outside', 'sub')",
        "os.unlink('keep.txt'); os.symlink('../outside/data.bin', 'keep.txt')",
        "os.unlink('keep.txt'); os.link('../outside/data.bin', 'keep.txt')",
        "shutil.rmtree(os.getcwd())",
        "os.unlink('keep.txt'); os.mkfifo('keep.txt')",
        "os.rename('../project', '../other'); os.symlink('other', '../project'); os.unlink('keep.txt')",
    ],
)
def test_no_link_leads_a_restore_astray(both_ways, folder, trick):
    outside = folder.with_name("outside")
    outside.mkdir()
    (outside / "data.bin").write_text("private")
    before, point = listing(folder.parent), both_ways.checkpoint(exact=False)
    run(both_ways, f"import os, shutil; {trick}")
    assert both_ways.restore(point).complete
    assert listing(folder.parent) == before
    assert run(both_ways, "open('keep.txt').readline()") == "'one\\n'"


def test_a_write_through_a_new_hard_link_goes_back(jupyter, folder):
    before = listing(folder)
    assert jupyter.preview("!ln keep.txt alias; echo lost > alias").report.complete
    assert listing(folder) == before


@needs_posix
def test_what_a_cell_did_in_a_folder_before_locking_it_goes_back(both_ways, folder):
    before, point = listing(folder), both_ways.checkpoint(exact=False)
    run(both_ways, "!echo changed > sub/data.bin; chmod 000 sub")
    assert (both_ways.restore(point).complete, listing(folder)) == (True, before)


@needs_posix
def test_exclusions(open_session, folder):
    for name in ("__pycache__", "data/raw", "other/data/raw"):
        (folder / name).mkdir(parents=True)
    for way in ("exact", "scanned"):
        jupyter = open_session(way, track_files=FileTracking(["*.log", "./data/raw/"]))
        preview = jupyter.preview("!touch __pycache__/a data/raw/a other/data/raw/a sub/a.log")
        assert ([change.name for change in preview.changes.files], preview.report.complete) == (
            ["other/data/raw/a"],
            True,
        )
        assert "data/raw, which is excluded" in str(jupyter.preview("!rm -r data/raw").report)
        (folder / "data" / "raw").mkdir()


def test_a_change_to_an_environment_stays_and_is_named_but_a_new_one_goes(jupyter, folder):
    (folder / "env").mkdir()
    (folder / "env" / "pyvenv.cfg").touch()
    report = jupyter.preview("!touch env/package.py").report
    assert (report.complete, str(report)) == (
        False,
        "The cells changed the environment in env, which is not undone.",
    )
    before = listing(folder)
    for command in (
        "mkdir -p new/lib/site-packages; touch new/pyvenv.cfg new/lib/site-packages/a",
        "mv env other",
    ):
        assert (jupyter.preview(f"!{command}").report.complete, listing(folder)) == (True, before)


@pytest.mark.parametrize(
    ("limit", "message"), [({"max_files": 2}, "more than 2 files"), ({"max_bytes": 9}, "more than 9 bytes")]
)
def test_a_folder_that_is_too_large_to_scan_refuses_previews_and_still_covers_pythons_writes(
    open_session, folder, limit, message
):
    jupyter, before = open_session("scanned", track_files=FileTracking(**limit)), listing(folder)
    with pytest.raises(CheckpointError, match=message):
        jupyter.preview("import os; os.remove('keep.txt')")
    point = jupyter.checkpoint(exact=False)
    run(jupyter, "open('keep.txt', 'w').close(); open('new', 'w').close()")
    assert (jupyter.restore(point).complete, listing(folder)) == (True, before)
    run(jupyter, "!echo unseen")
    assert message in jupyter.restore(point).remaining[0]


@pytest.mark.parametrize("way", ["exact", "copied", "scanned"])
def test_recovery_undoes_the_files_of_the_cell_that_crashed(open_session, folder, way):
    jupyter = open_session(way, recover=True)
    run(jupyter, "_ = open('keep.txt', 'w').write('good')")
    result = jupyter.run_cell("open('keep.txt', 'w').write('half'); import os; os._exit(1)")
    assert "Variables and files are as they were" in result.text
    assert (folder / "keep.txt").read_text() == "good"


def test_forks_take_turns_and_one_that_waits_can_be_stopped(jupyter, folder):
    started, may_end = threading.Event(), threading.Event()

    def pause():
        started.set()
        may_end.wait()

    jupyter.expose(pause)
    with jupyter.fork() as branch:
        first = branch.stream_cell("open('mine', 'w').close(); pause()")
        started.wait()
        waiting = jupyter.stream_cell("print('ran')")
        waiting.close()
        may_end.set()
        assert (list(first), waiting.result.status, waiting.result.stdout) == ([], "stopped", "")
        exists = [run(each, "import os; os.path.exists('mine')") for each in (jupyter, branch)]
        assert exists == ["False", "True"]


def test_a_sandbox_can_neither_see_nor_move_the_journals(bubblewrap, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".local" / "state"))
    (tmp_path / "keep.txt").write_text("mine")
    with Jupyter.local(KERNEL_ENV, cwd=tmp_path, sandbox=Sandbox()) as jupyter:
        commands = (
            "rm keep.txt; ls .local/state/langcode/undo; touch .local/state/langcode/undo/x; mv .local y"
        )
        lines = jupyter.preview(f"!{commands}").result.stdout.splitlines()
        assert ["Read-only" in lines[0], "busy" in lines[1] or "mv" in lines[1], len(lines)] == [
            True,
            True,
            2,
        ]
        assert sorted(path.name for path in Path(tmp_path).iterdir()) == [".local", "keep.txt"]


def test_a_folder_that_a_library_made_for_its_cache_is_no_change(jupyter):
    preview = jupyter.preview("!mkdir -p .config/matplotlib")
    assert (str(preview.changes), preview.report.complete) == ("Nothing changed.", True)


def test_a_cell_cannot_remove_the_journal_or_what_an_undo_has_kept(open_session, folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    kept = folder / "state" / "langcode" / "undo" / "kept" / "only.txt"
    kept.parent.mkdir(parents=True)
    kept.touch()
    preview = open_session("exact").preview("!rm -rf ./*")
    assert (preview.report.complete, kept.exists(), (folder / "keep.txt").exists()) == (True, True, True)


def test_bad_options():
    with pytest.raises(UsageError, match="track_files takes"):
        Jupyter.local(track_files="yes")
    with pytest.raises(UsageError, match="exclude takes patterns"):
        FileTracking(exclude=[1])


def test_a_checkpoint_without_files_does_not_take_an_upload_for_a_cells_write(open_session):
    jupyter = open_session("exact", track_files=False)
    with jupyter.checkpoint() as point:
        run(jupyter, "x = 1")
        jupyter.files.write("deep/uploaded.txt", "from the host")
        report = jupyter.restore(point)
        assert report.complete, report
        run(jupyter, "open('written.txt', 'w').close()")
        assert list(jupyter.restore(point).files_left) == ["written.txt"]


@needs_posix
def test_a_frameworks_write_goes_back_as_a_cells_does(both_ways, folder):
    system, before = System(both_ways), listing(folder)
    with both_ways.checkpoint(exact=False) as point:
        anyio.run(system.write, str(folder / "keep.txt"), b"overwritten")
        report = both_ways.restore(point)
        assert (report.complete, listing(folder)) == (True, before), report


def test_a_frameworks_command_goes_back_where_writes_are_watched(jupyter, folder):
    before = listing(folder)
    with jupyter.checkpoint() as point:
        command = ["sh", "-c", "sleep 0.2; rm keep.txt; mkdir new"]
        assert anyio.run(System(jupyter).run, command, {}, 60).code == 0
        report = jupyter.restore(point)
    assert (report.complete, listing(folder)) == (True, before), report


@needs_posix
def test_only_an_upload_replaces_the_file_and_only_a_framework_leaves_the_folder(jupyter, folder):
    system, path = System(jupyter), folder / "keep.txt"
    os.link(path, folder.parent / "outside.txt")
    anyio.run(system.write, str(path), b"in place")
    jupyter.files.write("keep.txt", b"replaced")
    assert anyio.run(system.read, str(folder.parent / "outside.txt")) == b"in place"
    with pytest.raises(WorkspaceError, match="outside the working folder"):
        jupyter.files.read("../outside.txt")
