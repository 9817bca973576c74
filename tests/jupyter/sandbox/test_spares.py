"""Sandboxes that are started ahead, and get the user's folders only when a session takes them."""

import contextlib
import os

import pytest

from langcode.errors import SandboxError
from langcode.jupyter import Jupyter, Limits, Sandbox
from langcode.jupyter._backends.sandbox.running import RunningSandbox
from tests.support.processes import KERNEL_ENV, run_host

pytestmark = pytest.mark.usefixtures("bubblewrap")
MOUNTS = "sorted(line.split()[4:6] for line in open('/proc/self/mountinfo'))"


@pytest.fixture
def added(monkeypatch):
    """The outcome of each call of `add_paths`."""
    outcomes, add_paths = [], RunningSandbox.add_paths

    async def noting(*arguments):
        outcomes.append(await add_paths(*arguments))
        return outcomes[-1]

    monkeypatch.setattr(RunningSandbox, "add_paths", noting)
    return outcomes


def folder_with_note(parent, name):
    (parent / name).mkdir()
    (parent / name / "note").write_text(name)
    return parent / name


def make_spare(**options):
    for _ in range(2):
        Jupyter.local(KERNEL_ENV, **{"sandbox": Sandbox(), **options}).close()


def test_each_session_sees_only_its_own_folder(tmp_path, added):
    make_spare(cwd=tmp_path)
    one, two = folder_with_note(tmp_path, "one"), folder_with_note(tmp_path, "two")
    with (
        Jupyter.local(KERNEL_ENV, cwd=one, sandbox=Sandbox()) as first,
        Jupyter.local(KERNEL_ENV, cwd=two, sandbox=Sandbox()) as second,
    ):
        assert added[-2:] == [True, True]
        assert first.run_cell("!cat note; ls ..; touch made").text == "oneone"
        assert second.run_cell("!cat note; ls ..").text == "twotwo"
        assert str(one) not in second.run_cell("!cat /proc/self/mountinfo /proc/[0-9]*/cmdline").text
        preview = second.preview("open('note', 'w').write('changed')")
        assert preview.report.complete and "note" in str(preview.changes)
    assert sorted(os.listdir(one)) == ["made", "note"] and (two / "note").read_text() == "two"


def test_late_mounts_are_the_same_as_those_of_bubblewrap(tmp_path, added, monkeypatch):
    work, data, out = (folder_with_note(tmp_path, name) for name in ("work", "data", "out é"))
    (tmp_path / "link").symlink_to(data)
    (tmp_path / "file").write_text("file")
    # The last is outside /tmp, so its mount point must be made in the read-only root.
    sandbox = Sandbox(read=[tmp_path / "link", tmp_path / "file", __file__], write=out)

    def mounts():
        with Jupyter.local(KERNEL_ENV, cwd=work, sandbox=sandbox) as jupyter:
            assert jupyter.run_cell("!cat note ../link/note ../file ../out*/note").text == "workdatafileout é"
            assert jupyter.run_cell("!touch ../link/note ../file /new").text.count("Read-only") == 3
            return [each for each in jupyter.evaluate(MOUNTS) if "/box-" not in each[0]]

    make_spare(cwd=work)
    late = mounts()
    assert added[-1]
    added.clear()
    monkeypatch.setattr(RunningSandbox, "can_add", lambda *_: False)
    assert late == mounts() and not added


def test_paths_that_overlap_are_left_to_bubblewrap(tmp_path, added, monkeypatch):
    locked = folder_with_note(tmp_path, "locked")
    make_spare(cwd=locked)
    added.clear()
    with Jupyter.local(KERNEL_ENV, cwd=tmp_path, sandbox=Sandbox(read=locked)) as jupyter:
        assert "Read-only" in jupyter.run_cell("!touch locked/note").text and not added
    make_spare(cwd=locked)
    added.clear()
    monkeypatch.setenv("XDG_STATE_HOME", str(locked))
    with Jupyter.local(KERNEL_ENV, cwd=locked, sandbox=Sandbox()) as jupyter:
        assert "Read-only" in jupyter.run_cell("!touch langcode/undo/journal").text and not added


def test_a_link_does_not_show_the_folders_of_other_sandboxes(tmp_path):
    make_spare()
    with Jupyter.local(KERNEL_ENV, sandbox=Sandbox()) as neighbour:
        *outside, private, _ = neighbour.run_cell("!touch secret; pwd").text.split("/")
        (tmp_path / "link").symlink_to("/".join(outside))
        with Jupyter.local(KERNEL_ENV, sandbox=Sandbox(read=tmp_path / "link")) as wide:
            assert wide.evaluate(f"__import__('os').listdir('{tmp_path}/link/{private}')") == []


def test_a_failed_mount_costs_only_the_spare(tmp_path, added, monkeypatch):
    work, add_paths = folder_with_note(tmp_path, "work"), RunningSandbox.add_paths
    make_spare(cwd=work)
    with pytest.raises(SandboxError, match="does not exist"):
        Jupyter.local(KERNEL_ENV, cwd=work, sandbox=Sandbox(read=tmp_path / "absent"))
    vanished = Sandbox(read=tmp_path / "absent")
    with monkeypatch.context() as broken:
        broken.setattr(RunningSandbox, "add_paths", lambda spare, _, cwd: add_paths(spare, vanished, cwd))
        with Jupyter.local(KERNEL_ENV, cwd=work, sandbox=Sandbox()) as jupyter:
            assert added[-1] is False and jupyter.run_cell("!cat note").text == "work"
    Jupyter.local(KERNEL_ENV, cwd=work, sandbox=Sandbox()).close()
    assert added[-1] is True and os.listdir(work) == ["note"]


def test_a_spare_with_a_disk_limit_shows_inputs(tmp_path, added):
    data, limits = folder_with_note(tmp_path, "data"), Limits(disk_bytes=1 << 20)
    make_spare(limits=limits)
    with Jupyter.local(KERNEL_ENV, sandbox=Sandbox(read=data), limits=limits) as jupyter:
        assert added[-1] and jupyter.run_cell(f"!cat {data}/note; pwd").text == "data/tmp/work"


def test_a_folder_is_removed_once_the_host_has_descriptors_again(tmp_path):
    folder_with_note(tmp_path, "first")
    folder_with_note(tmp_path, "second")
    program = """
        import os, resource, time
        from langcode._support.loops import core
        from langcode.jupyter._backends.local.process import remove_folder
        core.run(remove_folder, "first")  # This imports what a removal needs.
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        core.run(remove_folder, "second")
        print(os.path.exists("second"))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        while os.path.exists("second"):
            time.sleep(0.01)
    """
    assert run_host(program, cwd=tmp_path) == "True\n" and not os.listdir(tmp_path)


def test_a_start_that_ends_just_as_the_sandbox_reports_leaves_no_descriptor(monkeypatch):
    reported = {}

    def fail(_, link, answer):
        reported.update({descriptor: os.fstat(descriptor) for descriptor in answer["descriptors"]})
        raise SandboxError("The start was given up.")

    monkeypatch.setattr(RunningSandbox, "_accept_report", fail)
    with pytest.raises(SandboxError, match="given up"):
        Jupyter.local(sandbox=Sandbox(), limits=Limits(disk_bytes=(8 << 20) + 4096))
    ((descriptor, folder),) = reported.items()
    with contextlib.suppress(OSError):  # It is closed, unless its number has been used again.
        assert not os.path.samestat(os.fstat(descriptor), folder)
