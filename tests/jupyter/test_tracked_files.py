"""Checkpoints that cover the working folder."""

import os
import random
import shutil
import stat
import threading
from pathlib import Path

import pytest

from langcode import jupyter as executor
from langcode.errors import CheckpointError, UsageError
from langcode.jupyter import FileTracking, Jupyter, Limits, Sandbox
from langcode.jupyter.kernel.folder.directory import Directory
from tests.support.processes import KERNEL_ENV

NO_FORK = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"


def run(jupyter, code):
    result = jupyter.run_cell(code, timeout=60_000)
    assert not result.error, result.text
    return result.text.strip()


def listing(folder):
    """All that there is to know of a folder, found without langcode."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            mode = path.lstat().st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
            found[path.relative_to(folder).as_posix()] = (mode, content)
    return found


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "project"
    (folder / "sub" / "empty").mkdir(parents=True)
    (folder / "keep.txt").write_text("one\ntwo\n")
    (folder / "sub" / "data.bin").write_bytes(b"\0\1")
    (folder / "link").symlink_to("keep.txt")
    return folder


@pytest.fixture
def jupyter(folder):
    with Jupyter.local(KERNEL_ENV, cwd=folder, track_files=True) as session:
        yield session


@pytest.fixture(params=["exact", "copied", "sandboxed", "remote"])
def anywhere(request, folder):
    if request.param == "remote":
        with (
            executor.JupyterServer.launch(cwd=folder) as server,
            Jupyter.remote(server.url, server.token, track_files=True) as session,
        ):
            yield session
        return
    if request.param == "sandboxed":
        request.getfixturevalue("bubblewrap")
    sandbox = Sandbox() if request.param == "sandboxed" else None
    with Jupyter.local(KERNEL_ENV, cwd=folder, track_files=True, sandbox=sandbox) as session:
        run(session, NO_FORK * (request.param == "copied"))
        yield session


def test_files_go_back_whoever_wrote_them_and_a_persons_work_stays(anywhere, folder):
    before = listing(folder)
    point = anywhere.checkpoint(exact=False)
    run(
        anywhere,
        "!echo ONE > keep.txt; rm -r sub; mkdir -p new/empty; mv link moved; chmod 700 keep.txt\n"
        "import sqlite3; db = sqlite3.connect('shop.db'); db.execute('create table t (n)'); db.commit()",
    )
    assert str(anywhere.restore(point)) == ""
    assert listing(folder) == before

    run(anywhere, "!echo cell > keep.txt; echo cell > sub/data.bin; mkdir made")
    (folder / "keep.txt").write_text("edited")
    (folder / "made" / "notes.txt").write_text("added")
    anywhere.files.write("upload.csv", "a,b")
    report = anywhere.restore(point)
    assert list(report.files_left) == ["keep.txt", "made", "made/notes.txt", "upload.csv"]
    assert [(folder / name).read_text() for name in ("keep.txt", "made/notes.txt", "upload.csv")] == [
        "edited",
        "added",
        "a,b",
    ]
    assert (folder / "sub" / "data.bin").read_bytes() == b"\0\1"

    with anywhere.fork(exact=False) as branch:
        run(branch, "import os; _ = open(os.path.abspath('keep.txt'), 'a').write(' by the fork')")
        assert (folder / "keep.txt").read_text() == "edited"
        assert branch.files.read("keep.txt") == b"edited by the fork"


def test_a_folder_that_exists_only_in_a_sandbox_goes_back_even_when_it_is_full(bubblewrap):
    limits = Limits(disk_bytes=8 << 20)
    with Jupyter.local(KERNEL_ENV, sandbox=Sandbox(), limits=limits, track_files=True) as jupyter:
        jupyter.files.write("keep.txt", "mine")
        preview = jupyter.preview("!rm keep.txt; head -c 20M /dev/zero > large")
        assert [change.name for change in preview.changes.files] == ["keep.txt", "large"]
        assert ([file.path for file in jupyter.files.list()], jupyter.files.read("keep.txt")) == (
            ["keep.txt"],
            b"mine",
        )


def test_an_edit_between_two_cells_survives_the_undoing_of_both(jupyter, folder):
    point = jupyter.checkpoint()
    run(jupyter, "!echo first > keep.txt")
    (folder / "keep.txt").write_text("edited")
    run(jupyter, "!echo second > keep.txt")
    assert list(jupyter.restore(point).files_left) == ["keep.txt"]
    assert (folder / "keep.txt").read_text() == "edited"


def test_a_change_that_keeps_the_size_and_the_time_is_seen(jupyter, folder):
    point = jupyter.checkpoint()
    run(
        jupyter,
        "import os; s = os.stat(p := 'keep.txt'); open(p, 'r+').write('ONE'); os.utime(p, ns=(0, s.st_mtime_ns))",
    )
    jupyter.restore(point)
    assert (folder / "keep.txt").read_text() == "one\ntwo\n"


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


@pytest.mark.parametrize("seed", range(3))
def test_random_operations_are_undone_and_redone(jupyter, folder, seed):
    chance = random.Random(seed)
    run(jupyter, "import contextlib, os, shutil\ndef write(a, n): open(a, 'w').write('x' * n)")
    points = [(jupyter.checkpoint(), listing(folder))]
    for _ in range(12):
        lines = []
        for _ in range(12):
            a, b = ("/".join(chance.choices(["sub", "keep.txt", "c"], k=chance.randint(1, 3))) for _ in "ab")
            operation = chance.choice(OPERATIONS).format(
                n=chance.randrange(3), mode=chance.choice([0o700, 0o755, 0o555])
            )
            lines.append(f"a, b = {a!r}, {b!r}\nwith contextlib.suppress(OSError): {operation}")
        run(jupyter, "\n".join(lines))
        points.append((jupyter.checkpoint(), listing(folder)))
        point, expected = chance.choice(points)
        assert str(jupyter.restore(point)) == ""
        assert listing(folder) == expected


@pytest.mark.parametrize(
    "trick",
    [
        "shutil.rmtree('sub'); os.symlink('../outside', 'sub')",
        "os.unlink('keep.txt'); os.symlink('../outside/data.bin', 'keep.txt')",
        "os.unlink('keep.txt'); os.link('../outside/data.bin', 'keep.txt')",
        "shutil.rmtree(os.getcwd())",
        "os.unlink('keep.txt'); os.mkfifo('keep.txt')",
    ],
)
def test_nothing_outside_the_folder_is_touched(jupyter, folder, trick):
    outside = folder.with_name("outside")
    outside.mkdir()
    (outside / "data.bin").write_text("private")
    before, point = listing(folder.parent), jupyter.checkpoint()
    run(jupyter, f"import os, shutil; {trick}")
    jupyter.restore(point)
    assert listing(folder.parent) == before


def test_what_a_cell_did_in_a_folder_before_locking_it_goes_back(jupyter, folder, monkeypatch):
    def names_unless_locked(directory):  # As for anyone but root.
        if not os.fstat(directory.descriptor).st_mode & stat.S_IRUSR:
            raise PermissionError
        return os.listdir(directory.descriptor)

    monkeypatch.setattr(Directory, "names", names_unless_locked)
    before, point = listing(folder), jupyter.checkpoint()
    run(jupyter, "!echo changed > sub/data.bin; chmod 000 sub")
    assert (str(jupyter.restore(point)), listing(folder)) == ("", before)


def test_a_folder_that_became_a_link_is_not_followed(jupyter, folder):
    point = jupyter.checkpoint()
    run(
        jupyter,
        "import os; os.rename('../project', '../other'); os.symlink('other', '../project'); os.unlink('keep.txt')",
    )
    assert "replaced by a link" in jupyter.restore(point).files_left["."]
    assert not (folder / "keep.txt").exists()


def test_what_was_moved_in_from_untracked_places_is_not_deleted(folder):
    (folder / ".git").mkdir()
    (folder / ".git" / "HEAD").write_text("history")
    with Jupyter.local(KERNEL_ENV, cwd=folder, track_files=True) as jupyter:
        point = jupyter.checkpoint()
        run(jupyter, "!mv .git backup")
        assert "only copy" in jupyter.restore(point).files_left["backup/HEAD"]
    assert (folder / "backup" / "HEAD").read_text() == "history"


def test_a_file_that_is_still_open_is_left_and_named(jupyter, folder):
    run(jupyter, "log = open('run.log', 'a', buffering=1); log.write('1\\n')")
    point = jupyter.checkpoint(exact=False)
    run(jupyter, "log.write('2\\n')")
    assert jupyter.restore(point).files_left == {"run.log": "the kernel has it open for writing"}
    run(jupyter, "log.write('3\\n')")
    assert (folder / "run.log").read_text() == "1\n2\n3\n"


def test_exclusions(folder):
    for name in (".git", "env", "data/raw", "other/data/raw"):
        (folder / name).mkdir(parents=True)
    (folder / "env" / "pyvenv.cfg").touch()
    with Jupyter.local(KERNEL_ENV, cwd=folder, track_files=FileTracking(["*.log", "./data/raw/"])) as jupyter:
        changes = jupyter.preview("!touch .git/a env/a data/raw/a other/data/raw/a sub/a.log").changes
    assert [change.name for change in changes.files] == ["other/data/raw/a"]


@pytest.mark.parametrize(
    ("limit", "message"), [({"max_files": 2}, "more than 2 files"), ({"max_bytes": 5}, "more than 5 bytes")]
)
def test_a_folder_past_a_limit_is_refused(folder, limit, message):
    with Jupyter.local(KERNEL_ENV, cwd=folder, track_files=FileTracking(**limit)) as jupyter:
        with pytest.raises(CheckpointError, match=message):
            jupyter.preview("!rm keep.txt")
        assert not jupyter.checkpoint(files=False).covers_files
    assert (folder / "keep.txt").exists()


def test_a_file_that_takes_the_folder_past_its_limit_can_be_undone(folder):
    before = listing(folder)
    with Jupyter.local(KERNEL_ENV, cwd=folder, track_files=FileTracking(max_bytes=100)) as jupyter:
        point = jupyter.checkpoint()
        run(jupyter, "open('large', 'w').write('x' * 200); open('keep.txt', 'w').write('lost')")
        assert str(jupyter.restore(point)) == ""
        assert jupyter.checkpoint().covers_files
    assert listing(folder) == before


def test_a_failure_in_mid_restore_leaves_each_file_whole_and_can_be_retried(jupyter, folder, monkeypatch):
    def fill_the_disk(source, target, size):
        target.write(b"half")
        raise OSError(28, "No space left on device")

    before, point = listing(folder), jupyter.checkpoint()
    run(jupyter, "!echo cell > keep.txt")
    changed = listing(folder)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", fill_the_disk)
        assert jupyter.restore(point).files_left == {"keep.txt": "no space left on device"}
    assert listing(folder) == changed
    jupyter.restore(point)
    assert listing(folder) == before


@pytest.mark.parametrize("setup", ["", NO_FORK], ids=["exact", "copied"])
def test_recovery_undoes_the_files_of_the_cell_that_crashed(folder, setup):
    with Jupyter.local(KERNEL_ENV, cwd=folder, track_files=True, recover=True) as jupyter:
        run(jupyter, f"{setup}\n!echo good > keep.txt")
        result = jupyter.run_cell("!echo half > keep.txt\nimport os; os._exit(1)")
    assert "Variables and files are as they were" in result.text
    assert (folder / "keep.txt").read_text() == "good\n"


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
        assert [run(each, "import os; os.path.exists('mine')") for each in (jupyter, branch)] == [
            "False",
            "True",
        ]


def test_bad_options():
    with pytest.raises(UsageError, match="track_files takes"):
        Jupyter.local(track_files="yes")
    with pytest.raises(UsageError, match="exclude takes patterns"):
        FileTracking(exclude=[1])
