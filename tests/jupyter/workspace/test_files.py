import datetime as dt
import io
import os
import random
import tracemalloc
from pathlib import Path

import pytest

from langcode._kernel.transfer.wire import CHUNK_BYTES
from langcode.errors import UsageError, WorkspaceError
from langcode.jupyter import Jupyter, Sandbox
from tests.jupyter.workspace.conftest import run


def paths(files):
    return [file.path for file in files]


def tamper(jupyter, name, replacement):
    """Change the kernel's half, as a cell could."""
    jupyter.files.list()
    run(
        jupyter,
        f"""
        import os, sys
        half = next(module for name, module in sys.modules.items() if name.endswith(".file_access"))
        half.{name} = {replacement}
        """,
    )


def test_write_read_and_list(anywhere, tmp_path):
    (tmp_path / "source").write_bytes(b"from disk")
    contents = {
        "a b/é.txt": ("é\r\n", "é\r\n".encode()),
        "bytes": (b"\0\xff", b"\0\xff"),
        "empty": (b"", b""),
        "path": (tmp_path / "source", b"from disk"),
        "stream": (io.BytesIO(b"streamed"), b"streamed"),
    }
    for name, (data, expected) in contents.items():
        anywhere.files.write(name, data)
        assert run(anywhere, f"__import__('pathlib').Path({name!r}).read_bytes()") == repr(expected)
        assert anywhere.files.read(Path(name)) == expected
    listing = anywhere.files.list()
    assert [(file.path, file.size) for file in listing] == [(n, len(e)) for n, (_, e) in contents.items()]
    assert abs(dt.datetime.now(dt.UTC) - listing[0].modified) < dt.timedelta(minutes=5)
    assert paths(anywhere.files.list("a b")) == ["a b/é.txt"]


def test_hidden_files_are_listed_on_request(anywhere):
    names = [".git/config", "__pycache__/a.pyc", "a.py"]
    for name in names:
        anywhere.files.write(name, "")
    assert (paths(anywhere.files.list()), paths(anywhere.files.list(hidden=True))) == (["a.py"], names)


def test_what_a_cell_made_or_changed(anywhere):
    for name in ("kept", "removed", "rewritten", "backdated"):
        anywhere.files.write(name, "old")
    before = anywhere.files.list()
    run(
        anywhere,
        """
        from pathlib import Path
        was = os.stat("backdated")
        for name in ("rewritten", "backdated", "made"): Path(name).write_text("new")
        os.utime("backdated", ns=(was.st_atime_ns, was.st_mtime_ns))
        Path("kept").read_text(); os.remove("removed")
        """,
    )
    assert paths(anywhere.files.changed(before)) == ["backdated", "made", "rewritten"]


def test_the_root_stays_when_a_cell_changes_folder(anywhere):
    run(anywhere, "os.mkdir('inner'); os.chdir('inner')")
    anywhere.files.write("top.txt", "top")
    assert run(anywhere, "os.listdir('..').count('top.txt'), os.listdir()") == "(1, [])"
    run(anywhere, "absolute = os.path.abspath('../top.txt')")
    assert anywhere.files.read(anywhere.get("absolute")) == b"top"


def test_no_path_or_link_leads_out(anywhere):
    run(
        anywhere,
        """
        import tempfile
        outside = tempfile.mkdtemp()
        with open(outside + "/secret", "w") as file: file.write("secret")
        os.symlink(outside, "folder"); os.symlink(outside + "/secret", "file")
        os.symlink(outside + "/new", "dangling"); os.symlink("inside", "alias"); os.symlink(".", "loop")
        routes = [outside + "/secret", os.path.relpath(outside) + "/secret", os.getcwd() + "-twin/secret"]
        """,
    )
    for path in (*anywhere.get("routes"), "folder/secret", "folder/new/a", "file", "dangling", "a/../.."):
        for call in (anywhere.files.read, anywhere.files.list, lambda path: anywhere.files.write(path, "x")):
            with pytest.raises(WorkspaceError, match="leads outside the working folder"):
                call(path)
    anywhere.files.write("alias", "fine")
    assert paths(anywhere.files.list()) == ["alias", "inside"]
    run(anywhere, "left = os.listdir(outside), os.stat('file').st_size; shutil.rmtree(outside)")
    assert anywhere.get("left") == (["secret"], 6)


def test_what_is_not_a_file(anywhere):
    run(anywhere, "os.mkfifo('pipe'); os.mkdir('folder'); open('file', 'w').close()")
    files = anywhere.files
    for call, reason in [
        (lambda: files.read("missing"), "Cannot read 'missing': No such file"),
        (lambda: files.read("pipe"), "not an ordinary file"),
        (lambda: files.read("folder"), "it is a folder"),
        (lambda: files.write("folder", ""), "it is a folder"),
        (lambda: files.write("file/a", ""), "Not a directory"),
        (lambda: files.write("a", Path("not-on-the-host")), "No such file or directory: 'not-on-the-host'"),
        (lambda: files.list("missing"), "No such file"),
        (lambda: files.list("file"), "Not a directory"),
    ]:
        with pytest.raises(WorkspaceError, match=reason):
            call()
    assert paths(files.list(hidden=True)) == ["file"]


def test_bad_arguments(jupyter, tmp_path):
    files = jupyter.files
    for call in (
        *(
            lambda: files.write("a", 3),
            lambda: files.write("a", io.StringIO()),
            lambda: files.write("a/", ""),
        ),
        *(lambda: files.write("a", "\ud800"), lambda: files.read(""), lambda: files.read("a\0")),
        *(lambda: files.read(None), lambda: files.read("a", max_bytes="1"), lambda: files.changed(None)),
        lambda: files.download("a", tmp_path),
    ):
        with pytest.raises(UsageError):
            call()


def test_a_file_of_several_chunks(anywhere, tmp_path):
    content = random.Random(0).randbytes(3 * CHUNK_BYTES + 1)
    anywhere.files.write("big", content)
    assert anywhere.files.download("big", tmp_path / "new/copy").read_bytes() == content
    with pytest.raises(WorkspaceError, match=r"over max_bytes \(1,000\)"):
        anywhere.files.download("big", tmp_path / "new/copy", max_bytes=1000)
    assert [file.stat().st_size for file in (tmp_path / "new").iterdir()] == [len(content)]


def test_a_large_file_is_never_whole_in_memory(jupyter, tmp_path):
    with open(tmp_path / "source", "wb") as file:
        file.truncate(20 * CHUNK_BYTES)
    tracemalloc.start()
    try:
        jupyter.files.write("sent", tmp_path / "source")
        jupyter.files.download("sent", tmp_path / "back")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tmp_path / "back").stat().st_size == 20 * CHUNK_BYTES > 3 * peak


class Failing(io.RawIOBase):
    def __init__(self, failure):
        self.reads, self.failure = 0, failure

    def read(self, size):
        self.reads += 1
        if self.reads == 3:
            raise self.failure
        return bytes(size)


def test_a_failed_write_leaves_the_old_file(anywhere):
    anywhere.files.write("data", "old")
    with pytest.raises(WorkspaceError, match="unplugged"):
        anywhere.files.write("data", Failing(OSError("unplugged")))
    with pytest.raises(WorkspaceError, match="closed file"):
        anywhere.files.write("data", Failing(ValueError("I/O operation on closed file")))
    assert (anywhere.files.read("data"), paths(anywhere.files.list(hidden=True))) == (b"old", ["data"])


def test_a_rewritten_file_keeps_its_mode(jupyter, tmp_path):
    (tmp_path / "script").touch(0o700)
    jupyter.files.write("script", bytes(CHUNK_BYTES + 1))
    assert (tmp_path / "script").stat().st_mode & 0o777 == 0o700


def test_transfers_leave_nothing_that_stops_a_checkpoint(jupyter):
    jupyter.files.write("a", bytes(CHUNK_BYTES + 1))
    with pytest.raises(WorkspaceError):
        jupyter.files.write("b", Failing(OSError()))
    with pytest.raises(WorkspaceError):
        jupyter.files.read("a", max_bytes=1)
    with jupyter.fork() as branch:
        assert paths(branch.files.list()) == ["a"]


@pytest.mark.parametrize(
    ("path", "size"), [("../a", 1), ("/etc/a", 1), ("a//b", 1), ("a", -1), ("a", "big"), (7, 1)]
)
def test_a_false_listing_is_refused(jupyter, path, size):
    tamper(jupyter, "list_files", f"lambda *_: [[{path!r}, False, {size!r}, 0, '']]")
    with pytest.raises(WorkspaceError, match="malformed"):
        jupyter.files.list()


def test_a_false_size_is_not_believed(jupyter):
    tamper(jupyter, "read", "lambda *_: (['a', False, 1 << 30, 0, ''], b'x')")
    with pytest.raises(WorkspaceError, match="changed while it was being read"):
        jupyter.files.read("a")
    tamper(jupyter, "read", "lambda *_: (['a', False, -1, 0, ''], b'x' * 100)")
    with pytest.raises(WorkspaceError, match="malformed"):
        jupyter.files.read("a", max_bytes=10)


def test_a_file_that_changes_between_chunks_is_refused(jupyter):
    description = f"['a', False, {2 * CHUNK_BYTES}, 0, str(offset)]"
    tamper(jupyter, "read", f"lambda path, offset: ({description}, bytes({CHUNK_BYTES}))")
    with pytest.raises(WorkspaceError, match="changed while it was being read"):
        jupyter.files.read("a")


def test_the_host_follows_no_link_out_of_a_sandbox(bubblewrap, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("secret")
    with Jupyter.local(sandbox=Sandbox()) as jupyter:
        jupyter.files.list()
        run(
            jupyter,
            f"""
            import os, sys
            def swap(route, chunk):
                os.unlink(route["path"]); os.symlink({str(secret)!r}, route["path"])
                return ""
            next(module for name, module in sys.modules.items() if name.endswith(".answering"))._send = swap
            """,
        )
        jupyter.files.write("a", "public")
        with pytest.raises(WorkspaceError, match="changed while"):
            jupyter.files.read("a")
    assert secret.read_text() == "secret"


def test_too_many_files(jupyter, tmp_path):
    for name in "abc":
        (tmp_path / name).touch()
    tamper(jupyter, "MAX_FILES", 2)
    with pytest.raises(WorkspaceError, match="more than 2 files"):
        jupyter.files.list()


@pytest.mark.skipif(os.name == "nt", reason="Windows does not replace a read-only file.")
def test_a_read_only_file_is_replaced_whatever_the_size(anywhere):
    run(anywhere, "open('locked', 'w').close(); os.chmod('locked', 0o440)")
    anywhere.files.write("locked", bytes(CHUNK_BYTES + 1))
    assert run(anywhere, "print(oct(os.stat('locked').st_mode), os.path.getsize('locked'))") == (
        f"0o100440 {CHUNK_BYTES + 1}"
    )
