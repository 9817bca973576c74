"""An undo destroys nothing that someone else wrote."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jupyter.undo.support import listing, meanwhile, needs_posix, run


def save_in_place(path, text):
    path.write_text(text)


def save_by_renaming(path, text):
    path.with_name("draft").write_text(text)
    path.with_name("draft").replace(path)


SAVES = pytest.mark.parametrize("save", [save_in_place, save_by_renaming])


def test_a_save_during_a_harmless_preview_stays(anywhere, folder):
    meanwhile(anywhere, lambda: [save_by_renaming(folder / "keep.txt", "saved"), (folder / "new").touch()])
    preview = anywhere.preview("meanwhile()")
    assert (str(preview.report), preview.changes.files) == ("", ())
    assert ((folder / "keep.txt").read_text(), (folder / "new").exists()) == ("saved", True)


@SAVES
def test_a_save_just_after_the_cells_own_write_stays(watched, folder, save):
    meanwhile(watched, lambda: save(folder / "keep.txt", "saved"))
    preview = watched.preview("with open('keep.txt', 'w') as file: file.write('cells')\nmeanwhile()")
    assert (preview.report.complete, list(preview.report.files_left)) == (False, ["keep.txt"])
    assert (folder / "keep.txt").read_text() == "saved"
    assert "Nothing changed" not in str(preview.changes)


def test_a_rename_right_after_the_cells_own_rename_stays(jupyter, folder, tmp_path):
    def save():
        (tmp_path / "draft").write_text(next(texts))
        (tmp_path / "draft").replace(folder / "keep.txt")

    texts = iter(["first", "saved"])  # The second call is quick, since the first has made the connection.
    meanwhile(jupyter, save)
    report = jupyter.preview(
        "meanwhile(); import os; os.replace('sub/data.bin', 'keep.txt'); meanwhile()"
    ).report
    assert (list(report.files_left), (folder / "keep.txt").read_text()) == (["keep.txt"], "saved")


@SAVES
def test_a_save_that_the_cell_then_overwrites_comes_back(jupyter, folder, save):
    meanwhile(jupyter, lambda: save(folder / "keep.txt", "saved"))
    write = "with open('keep.txt', 'w') as file: file.write('cells')\n"
    assert jupyter.preview(f"meanwhile()\n{write}").report.complete
    assert (folder / "keep.txt").read_text() == "saved"
    (folder / "keep.txt").write_text("older")
    assert not jupyter.preview(f"{write}meanwhile()\n{write}").report.complete
    assert (folder / "keep.txt").read_text() == "saved"


@pytest.mark.parametrize("way", ["exact", "scanned"])
@pytest.mark.parametrize("mode", ["a", "r+"])
def test_a_save_while_the_cell_has_the_file_open_is_kept(open_session, folder, way, mode):
    jupyter = open_session(way)
    meanwhile(jupyter, lambda: save_in_place(folder / "keep.txt", "saved"))
    report = jupyter.preview(f"with open('keep.txt', {mode!r}): meanwhile()").report
    assert Path(report.kept.get("keep.txt", folder / "keep.txt")).read_text() == "saved"
    assert report.kept.get("keep.txt", "") in str(report)


def test_an_edit_between_two_cells_survives_the_undoing_of_both(both_ways, folder):
    point = both_ways.checkpoint(exact=False)
    run(both_ways, "_ = open('keep.txt', 'w').write('first')")
    (folder / "keep.txt").write_text("edited")
    run(both_ways, "_ = open('keep.txt', 'w').write('second')")
    assert list(both_ways.restore(point).files_left) == ["keep.txt"]
    assert (folder / "keep.txt").read_text() == "edited"


def test_a_scan_keeps_what_it_displaces_and_leaves_what_nothing_ties_to_the_cell(scanned, folder):
    meanwhile(scanned, lambda: save_in_place(folder / "keep.txt", "saved"))
    report = scanned.preview("import ctypes; meanwhile()").report
    assert (report.complete, (folder / "keep.txt").read_text()) == (False, "saved")
    assert Path(report.kept["keep.txt"]).read_text() == "one\ntwo\n"
    (folder / "keep.txt").write_text("older")
    report = scanned.preview("!echo a program\nmeanwhile()").report
    assert ((folder / "keep.txt").read_text(), Path(report.kept["keep.txt"]).read_text()) == (
        "older",
        "saved",
    )


@pytest.mark.parametrize("way", ["exact", "sandboxed"])
def test_sessions_and_forks_in_one_folder_undo_only_their_own(open_session, folder, way):
    first = open_session(way, track_files=None)
    point = first.checkpoint(files=True)
    with first.fork() as branch:
        other = open_session(way, track_files=None)
        for session, name in ((first, "first"), (branch, "branch"), (other, "other")):
            run(session, f"!touch {name}")
            session.files.write(f"{name}.csv", "a")
        first.save(folder / "saved.state")
        assert branch.preview("!touch previewed").report.complete
        assert first.restore(point).complete
    names = {"branch", "other", "first.csv", "branch.csv", "other.csv", "saved.state"}
    assert {path.name for path in folder.iterdir()} == names | {"keep.txt", "link", "sub"}


# Databases


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("pragma integrity_check").fetchone() == ("ok",)
        return [n for (n,) in db.execute("select n from t")]


@pytest.fixture(params=["delete", "wal"])
def hosts(request, folder):
    with contextlib.closing(
        sqlite3.connect(folder / "app.db", check_same_thread=False, isolation_level=None)
    ) as db:
        db.executescript(f"pragma journal_mode = {request.param}; create table t as select 1 as n")
        yield db


@pytest.mark.parametrize("code", ["pass", "!echo a program"])
def test_the_hosts_own_database_is_untouched(both_ways, folder, hosts, code):
    meanwhile(both_ways, lambda: hosts.execute("insert into t values (2)"))
    report = both_ways.preview(f"{code}\nmeanwhile()").report
    assert report.complete or (
        sys.platform == "win32" and code != "pass"
    )  # There it is not known to be the host's.
    hosts.execute("insert into t values (3)")
    assert rows(folder / "app.db") == [1, 2, 3]
    if hosts.execute("pragma journal_mode").fetchone() == (
        "wal",
    ):  # The host has not lost its lock on the file.
        leave_wal = (
            "import sqlite3; sqlite3.connect('app.db', timeout=0).execute('pragma journal_mode = delete')"
        )
        assert (
            b"locked"
            in subprocess.run([sys.executable, "-c", leave_wal], cwd=folder, capture_output=True).stderr
        )


@pytest.mark.parametrize(
    "setup", ["pass", "db = sqlite3.connect('app.db'); db.execute('select * from t').fetchall()"]
)
def test_the_hosts_commit_stays_when_the_preview_reads_the_same_database(jupyter, folder, hosts, setup):
    run(jupyter, f"import sqlite3; {setup}")
    meanwhile(jupyter, lambda: hosts.execute("insert into t values (2)"))
    report = jupyter.preview(
        "other = sqlite3.connect('app.db'); other.execute('select * from t').fetchall(); meanwhile()"
    ).report
    hosts.execute("insert into t values (3)")
    assert (rows(folder / "app.db"), report.kept) == ([1, 2, 3], {})


@pytest.mark.parametrize("setup", ["pass", "db = sqlite3.connect('app.db')"])
def test_a_database_that_the_host_has_open_goes_back_whole_or_not_at_all(jupyter, folder, hosts, setup):
    run(jupyter, f"import sqlite3; {setup}")
    meanwhile(jupyter, lambda: hosts.execute("select * from t").fetchall())
    report = jupyter.preview(
        "with sqlite3.connect('app.db') as other: other.execute('delete from t')\nmeanwhile()"
    ).report
    hosts.execute("insert into t values (3)")
    assert rows(folder / "app.db") == [n for (n,) in hosts.execute("select n from t")]
    assert rows(folder / "app.db") == ([1, 3] if report.complete else [3])


@pytest.mark.parametrize(
    "way", ["exact", "sandboxed", "scanned", pytest.param("remote", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("library", ["sqlite3", "duckdb"])
def test_rows_go_back_in_an_open_database_file_and_its_connection_works(open_session, way, library):
    pytest.importorskip(library)
    jupyter = open_session(way)
    run(
        jupyter,
        f"import {library}; db = {library}.connect('shop.db'); _ = db.execute('create table t as select 1 as n')",
    )
    preview = jupyter.preview("db.execute('delete from t'); db.commit()")
    assert preview.report.complete, preview.report
    assert run(jupyter, "db.execute('select * from t').fetchall()") == "[(1,)]"
    run(jupyter, "db.execute('insert into t values (2)'); db.commit(); db.close()")
    assert (
        run(jupyter, f"{library}.connect('shop.db').execute('select * from t').fetchall()") == "[(1,), (2,)]"
    )


# Repositories


def git(folder, *words):
    options = ("-c", "user.name=-", "-c", "user.email=-")
    return subprocess.run(
        ["git", *options, *words], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


@pytest.fixture
def repository(folder):
    if shutil.which("git") is None:
        pytest.skip("git is not installed")
    for words in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "Start"], ["branch", "work"]):
        git(folder, *words)
    return folder


def without_objects(folder):
    return {name: each for name, each in listing(folder).items() if not name.startswith(".git/objects/")}


COMMIT = "echo cell > keep.txt; git -c user.name=- -c user.email=- commit -qam Cell"


@needs_posix
@pytest.mark.parametrize(
    "command", ["git branch -D work", "rm -rf .git", f"{COMMIT}; git gc -q", "git init -q sub"]
)
def test_a_repository_goes_back(both_ways, repository, command):
    before = without_objects(repository)
    preview = both_ways.preview(f"!{command}")
    assert (preview.report.complete, without_objects(repository)) == (True, before)
    assert any(".git" in change.name for change in preview.changes.files)
    git(repository, "fsck", "--strict")


def test_a_repository_that_someone_has_committed_to_since_is_left_whole(jupyter, repository):
    point = jupyter.checkpoint()
    run(jupyter, f"!{COMMIT}; git branch -D work")
    git(repository, "commit", "--allow-empty", "-m", "Mine")
    report = jupyter.restore(point)
    assert "can only go back together with" in report.files_left[".git/refs/heads/work"]
    assert git(repository, "log", "--format=%s").split() == ["Mine", "Cell", "Start"]
    git(repository, "fsck", "--strict")


def test_a_failure_in_mid_restore_leaves_a_repository_as_it_was_and_can_be_retried(
    scanned, repository, monkeypatch
):
    def replace_all_but_the_branch(source, target):
        if os.fspath(target).endswith(os.path.join("refs", "heads", "work")):
            raise OSError(28, "No space left on device")
        replace(source, target)

    before, point, replace = without_objects(repository), scanned.checkpoint(exact=False), os.replace
    run(scanned, "!git branch -D work; git checkout -qb other")
    changed = without_objects(repository)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_all_but_the_branch)
        assert scanned.restore(point).files_left[".git/refs/heads/work"] == "no space left on device"
    assert without_objects(repository) == changed
    assert (scanned.restore(point).complete, without_objects(repository)) == (True, before)
