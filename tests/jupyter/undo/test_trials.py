"""What cannot be undone is refused, or else the report says that it remains."""

import socket
import sys

import pytest

from langcode.errors import CheckpointError
from langcode.jupyter import Jupyter
from tests.jupyter.undo.support import NO_FORK, run


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def was_reached(server):
    try:
        server.accept()[0].close()
    except BlockingIOError:
        return False
    return True


def test_a_tool_that_may_write_is_refused_unless_forced(both_ways):
    paid = []
    both_ways.expose(lambda: paid.append(1), "pay")
    both_ways.expose(lambda: 3, "stock", read_only=True)
    refused = both_ways.preview("stock(); pay()")
    assert (refused.result.exception.name, refused.report.complete, paid) == ("PermissionError", True, [])
    assert (refused.refused, both_ways.preview("print('Force it')").refused) == (True, False)
    forced = both_ways.preview("pay()", force=True)
    assert (forced.report.complete, "pay()" in str(forced.report), paid) == (False, True, [1])
    run(both_ways, "pay()")
    assert (both_ways.preview("stock()", force=True).report.complete, paid) == (True, [1, 1])


@pytest.mark.parametrize("files", [True, False])
def test_a_new_connection_is_refused_unless_forced(both_ways, server, files):
    connect = f"import socket; socket.create_connection({server.getsockname()}).close()"
    refused = both_ways.preview(connect, files=files)
    assert (refused.result.exception.name, refused.report.complete) == ("PermissionError", True)
    assert (refused.refused, "Force it" in refused.result.text, was_reached(server)) == (True, True, False)
    forced = both_ways.preview(connect, files=files, force=True)
    assert (forced.report.complete, "127.0.0.1" in str(forced.report), was_reached(server)) == (
        False,
        True,
        True,
    )
    assert both_ways.preview("1", files=files).commit().complete
    run(both_ways, connect)
    assert was_reached(server)


def test_another_programs_connection_is_refused_too(jupyter, server):
    jupyter.preview("!echo > /dev/tcp/{}/{}".format(*server.getsockname()))
    assert not was_reached(server)


def test_code_that_names_an_open_connection_does_not_run_unless_forced(both_ways, server):
    run(both_ways, f"import socket; line = socket.create_connection({server.getsockname()}); rows = [1]")
    with pytest.raises(CheckpointError, match=r"has not run.*`line`"):
        both_ways.preview("line.send(b'x')")
    assert both_ways.preview("rows.clear()").report.complete
    assert not both_ways.preview("line.send(b'x')", force=True).report.complete


@pytest.mark.parametrize("way", ["exact", "copied", "scanned"])
def test_a_checkpoint_that_does_not_cover_files_says_when_some_were_written(open_session, folder, way):
    jupyter = open_session(way, track_files=None)
    point = jupyter.checkpoint(exact=False)
    run(jupyter, "import tempfile; x = open('keep.txt').read(); tempfile.TemporaryDirectory().cleanup()")
    jupyter.files.write("upload.csv", "a")
    assert str(jupyter.restore(point)) == ""
    run(jupyter, "_ = open('keep.txt', 'w').write('cell')")
    for _ in range(2):
        assert list(jupyter.restore(point).files_left) == ["keep.txt"]
    for code in ("!echo a program", "import os; os._exit(1)"):
        point = jupyter.checkpoint(exact=False)
        jupyter.run_cell(code)
        assert not jupyter.restore(point).complete


@pytest.mark.parametrize("is_tracked", [True, None])
def test_another_sessions_checkpoint_covers_this_ones_files_only_if_they_take_turns(
    open_session, folder, is_tracked
):
    first = open_session("exact", track_files=is_tracked)
    with first.checkpoint(files=True) as point, first.fork() as branch:
        run(branch, "open('new', 'w').close()")
        is_complete = branch.restore(point).complete
        assert (is_complete, run(branch, "import os; os.path.exists('new')")) == (
            (True, "False") if is_tracked else (False, "True")
        )


def test_a_session_that_never_covers_files_has_no_filter(open_session):
    jupyter, count = (
        open_session("exact", track_files=None),
        "open('/proc/self/status').read().split('Seccomp_filters:')[1].split()[0]",
    )
    before = int(jupyter.evaluate(count))
    jupyter.restore(jupyter.checkpoint())
    assert int(jupyter.evaluate(count)) == before
    for _ in range(3):
        jupyter.preview("1")
    assert int(jupyter.evaluate(count)) == before + 1


def test_a_program_that_was_running_before_the_filter_makes_the_report_incomplete(open_session):
    jupyter = open_session("exact", track_files=None)
    run(jupyter, "import subprocess; shell = subprocess.Popen('sh', stdin=-1, stdout=-1, bufsize=0)")
    point = jupyter.checkpoint(exact=False, files=True)
    run(jupyter, "shell.stdin.write(b'echo > unseen; echo done\\n'); shell.stdout.readline()")
    assert "before files were watched" in str(jupyter.restore(point))


def test_a_host_inside_a_watched_kernel_scans(jupyter, folder):
    program = """
from langcode.jupyter import Jupyter
with Jupyter.local() as inner:
    print(inner.preview("import os; os.remove('keep.txt')").report.complete)
"""
    with jupyter.checkpoint():
        code = f"import subprocess; print(subprocess.check_output([{sys.executable!r}, '-c', {program!r}], text=True))"
        assert (run(jupyter, code), (folder / "keep.txt").exists()) == ("True", True)


def test_sudo_is_explained(jupyter):
    jupyter.preview("1")
    result = jupyter.run_cell("""!echo 'sudo: The "no new privileges" flag is set'""")
    assert "Restart the kernel" in result.text


def test_a_restore_by_copy_is_tried_again_when_the_kernel_dies_in_it(tmp_path):
    setup = f"""{NO_FORK}
import os
def rebuild():
    if not os.path.exists({str(tmp_path / "died")!r}):
        os.mkdir({str(tmp_path / "died")!r})
        os._exit(1)
    return 'rebuilt'
class Fragile:
    def __reduce__(self): return rebuild, ()
fragile, rows = Fragile(), [1]
"""
    with Jupyter.local(cwd=tmp_path, recover=True) as jupyter:
        run(jupyter, setup)
        point = jupyter.checkpoint(exact=False)
        run(jupyter, "fragile = None; rows.clear()")
        jupyter.restore(point)
        result = jupyter.run_cell("fragile, rows")
    assert (result.text, result.state_lost) == ("('rebuilt', [1])", False)
