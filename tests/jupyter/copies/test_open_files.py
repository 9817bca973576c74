"""Files that are open under a copy. Each test puts the bytes back itself, as the session's journal would."""

import gzip
import zipfile
from pathlib import Path

import pytest

from tests.jupyter.copies.conftest import with_kernels
from tests.jupyter.workspace.conftest import run


@pytest.fixture
def folder(first):
    return Path(first.evaluate("__import__('os').getcwd()"))


def test_positions_go_back_in_the_same_objects(first, copier, folder):
    (folder / "in.txt").write_text("é\nb\nc\n", "utf-8")
    run(
        first,
        """
        text, raw, out = open('in.txt', encoding='utf-8'), open('in.txt', 'rb'), open('out.txt', 'w')
        text.readline(); out.write('kept '); ids = id(text), id(out)
        """,
    )
    copy = copier.take(first)
    assert (copy.uncopied, (folder / "out.txt").read_text()) == ({}, "kept ")
    run(first, "text.read(); out.write('undone'); open('in.txt', 'w').write('changed'); raw.peek()")

    def put_back(open_files):
        assert open_files.plain == (str(folder / "out.txt"),)
        assert (folder / "out.txt").read_text() == "kept undone"
        (folder / "out.txt").write_text("kept ")
        (folder / "in.txt").write_text("é\nb\nc\n", "utf-8")

    assert copier.report(first, copy, put_back).complete
    shown = run(
        first, "out.write('next'); out.close(); text.readline(), raw.read(2), ids == (id(text), id(out))"
    )
    assert shown == r"('b\n', b'\xc3\xa9', True)"
    assert (folder / "out.txt").read_text() == "kept next"


def test_a_writer_does_not_write_over_what_was_not_put_back(first, copier, folder):
    run(first, "out = open('stays.txt', 'w'); out.write('a')")
    copy = copier.take(first)
    run(first, "out.write('long')")
    copier.restore(first, copy)
    run(first, "out.write('b'); out.close()")
    assert (folder / "stays.txt").read_text() == "alongb"


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        ("'a'", b"1\n2\n"),
        ("'x', newline='\\r\\n'", b"1\r\n2\r\n"),
        ("'w+', encoding='utf-16'", "1\n2\n".encode("utf-16")),
    ],
)
def test_a_file_that_was_closed_is_opened_again_whole(first, copier, folder, arguments, written):
    (folder / "again.log").unlink(missing_ok=True)
    before = copier.take(first)
    run(first, f"log = open('again.log', {arguments}); log.write('1\\n'); alias = [log]; log")
    after = copier.take(first)
    assert copier.report(first, before).complete
    assert copier.report(first, after).complete
    assert run(first, "log.write('2\\n'); log.close(); log.name, alias[0] is log") == "('again.log', True)"
    assert (folder / "again.log").read_bytes() == written


def test_what_the_undone_cells_opened_is_closed_before_files_go_back(first, copier, folder):
    run(first, "import csv, gzip, logging, zipfile, pyarrow as pa; kept = []")
    before = copier.take(first)
    run(
        first,
        """
        kept.append(open('inside.txt', 'w')); kept[0].write('a')
        rows, packed = csv.writer(open('rows.csv', 'w')), gzip.open('a.gz', 'wt'); packed.write('b')
        archive = zipfile.ZipFile('a.zip', 'w'); archive.writestr('c', '')
        logging.getLogger('undone').addHandler(logging.FileHandler('undone.log'))
        numbers = (n for n in [7])
        """,
    )
    after = copier.take(first)
    first.run_cell("(lambda native: 1 / 0)(pa.OSFile('native.bin', 'w'))")

    def check(open_files):
        assert open_files.plain == ()
        assert gzip.decompress((folder / "a.gz").read_bytes()) == b"b"
        with zipfile.ZipFile(folder / "a.zip") as archive:
            assert archive.namelist() == ["c"]

    assert copier.report(first, before, check).complete
    assert first.evaluate("[each.path for each in __import__('psutil').Process().open_files()]") == []
    assert set(copier.restore(first, after)) == {"rows", "packed", "archive"}
    assert run(first, "logging.getLogger('undone').error('late'); next(numbers), kept[0].tell()") == "(7, 1)"
    assert (folder / "undone.log").read_text() == "late\n"
    copier.restore(first, before)


def test_a_file_that_cannot_be_closed_is_named(jupyter, copier):
    copy = copier.take(jupyter)
    run(jupyter, "import os; os.open('leak.bin', os.O_WRONLY | os.O_CREAT)")
    assert "could not be closed" in str(copier.report(jupyter, copy))


def test_files_with_a_state_of_their_own_are_uncopied(first, copier, folder):
    (folder / "lines.txt").write_text("a\nb\n")
    run(
        first,
        """
        import gzip, tempfile
        packed, nameless, looping = gzip.open('b.gz', 'wt'), tempfile.TemporaryFile(), open('lines.txt', 'r+')
        next(looping)
        """,
    )
    copy = copier.take(first)
    assert set(copy.uncopied) == {"packed", "nameless", "looping"}
    assert with_kernels(first, copy.prepare_restore).plain == ()
    assert run(first, "next(looping)") == r"'b\n'"


def test_files_open_again_after_a_crash_and_a_fork_gets_only_those_it_cannot_damage(jupyter, copier):
    run(jupyter, "out, log = open('out', 'w'), open('log', 'a'); out.write('ab'); out.flush()")
    run(jupyter, "reader = open('out'); reader.read(1)")
    copy = copier.take(jupyter, hold=False)
    with jupyter.fork(exact=False) as fork:
        assert list(fork.run_cell("1").missing) == ["out"]
        assert run(fork, "reader.read(), log.closed") == "('b', False)"
    jupyter.restart()
    assert copier.report(jupyter, copy).complete
    assert run(jupyter, "out.write('c'); out.flush(); reader.read()") == "'bc'"


def test_what_was_buffered_before_a_preview_stays(jupyter):
    run(jupyter, "out = open('out', 'w'); out.write('kept ')")
    with jupyter.preview("out.write('undone ')") as preview:
        assert preview.report.complete, preview.report
    run(jupyter, "out.write('next'); out.close()")
    assert jupyter.files.read("out") == b"kept next"


@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.parametrize("setup", ["", "other = open('other', 'w')"], ids=["exact", "copied"])
def test_a_log_that_a_preview_opens_works_after_the_commit(jupyter, setup, mode):
    run(jupyter, setup)
    with jupyter.preview(f"log = open('run.log', {mode!r}); log.write('previewed ')") as preview:
        assert preview.report.complete, preview.report
        assert preview.commit().complete
    run(jupyter, "log.write('later'); log.close()")
    assert jupyter.files.read("run.log") == b"previewed later"
