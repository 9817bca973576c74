"""Limits under cgroups v2. Few test machines delegate such a cgroup, so these tests use a model of Linux's rules."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from langcode.errors import SandboxError
from langcode.jupyter import Limits
from langcode.jupyter._backends.sandbox import resources
from langcode.jupyter._backends.sandbox.resources import Resources

LIMIT_FILES = {"cpu": "cpu.max", "pids": "pids.max"}
THREADED_CONTROLLERS = {"cpu", "pids"}


def refuse(code):
    raise OSError(code, os.strerror(code))


class Cgroup:
    """A v2 cgroup, as a folder whose files are written again after each change."""

    def __init__(self, path, parent=None):
        self.path, self.parent, self.children = path, parent, []
        self.passed_on, self.is_threaded, self.has_processes, self.is_writable = set(), False, False, True

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def controllers(self):
        return self.parent.passed_on if self.parent else {"cpu", "pids", "memory"}

    @property
    def type(self):
        if self.is_threaded:
            return "threaded"
        if self.parent and self.parent.parent and self.parent.type != "domain":
            return "domain invalid"
        is_competing = self.has_processes and self.passed_on & THREADED_CONTROLLERS
        return "domain threaded" if is_competing or any(c.is_threaded for c in self.children) else "domain"

    @property
    def can_have_threaded_children(self):
        busy = [
            c for c in self.children if not c.is_threaded and any(each.has_processes for each in c.walk())
        ]
        return self.parent is None or (not busy and self.passed_on <= THREADED_CONTROLLERS)

    def write(self, name, text):
        if not self.is_writable:
            refuse(errno.EACCES)
        if name == "cgroup.type":
            if not self.is_threaded and (self.has_processes or not self.parent.can_have_threaded_children):
                refuse(errno.EOPNOTSUPP)
            self.is_threaded = True
        elif name == "cgroup.procs":
            if self.type == "domain invalid":
                refuse(errno.EOPNOTSUPP)
            if self.passed_on and not self.can_have_threaded_children:
                refuse(errno.EBUSY)
            self.has_processes = True
        elif name == "cgroup.subtree_control":
            on, off = ({word[1:] for word in text.split() if word[0] == sign} for sign in "+-")
            if on - self.controllers:
                refuse(errno.ENOENT)
            if on and self.type == "domain invalid":
                refuse(errno.EOPNOTSUPP)
            is_exempt = on <= THREADED_CONTROLLERS and self.can_have_threaded_children
            if on and self.parent and self.has_processes and not is_exempt:
                refuse(errno.EBUSY)
            if any(off & child.passed_on for child in self.children):
                refuse(errno.EBUSY)
            self.passed_on = (self.passed_on | on) - off

    def show(self):
        files = {"cgroup.procs": [], "cgroup.controllers": self.controllers}
        files["cgroup.subtree_control"] = self.passed_on
        if self.parent:
            files["cgroup.type"] = [self.type]
        for name, words in files.items():
            (self.path / name).write_bytes(" ".join(words).encode() + b"\n")
        for controller, name in LIMIT_FILES.items():
            if self.parent and controller in self.controllers:
                (self.path / name).touch()
            else:
                (self.path / name).unlink(missing_ok=True)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The host's cgroup, which has its processes and has been delegated every controller."""
    root = Cgroup(tmp_path / "cgroup")
    root.path.mkdir()
    root.passed_on = set(root.controllers)
    mkdir, rmdir, write_text = os.mkdir, os.rmdir, Path.write_text

    def find(path):
        return next((each for each in root.walk() if each.path == Path(path)), None)

    def show():
        for each in root.walk():
            each.show()

    def make(path, *args, **kwargs):
        parent = find(Path(path).parent)
        if parent and not parent.is_writable:
            refuse(errno.EACCES)
        mkdir(path, *args, **kwargs)
        if parent:
            parent.children.append(Cgroup(Path(path), parent))
            show()

    def remove(path, **kwargs):
        if (cgroup := find(path)) is None:
            return rmdir(path, **kwargs)
        if cgroup.has_processes or cgroup.children:
            refuse(errno.EBUSY)
        cgroup.parent.children.remove(cgroup)
        shutil.rmtree(path)
        return show()

    def write(path, text, *args, **kwargs):
        if cgroup := find(path.parent):
            cgroup.write(path.name, text) if path.exists() else refuse(errno.EACCES)
        write_text(path, text, *args, **kwargs)
        show()

    monkeypatch.setattr(os, "mkdir", make)
    monkeypatch.setattr(os, "rmdir", remove)
    monkeypatch.setattr(Path, "write_text", write)
    monkeypatch.setattr(os, "getuid", lambda: 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(4)))
    monkeypatch.setattr(resources, "CGROUP_ROOT", root.path)
    monkeypatch.setattr(resources, "OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text("0::/app.scope\n")
    (root.path / "app.scope").mkdir()
    (root.path / "app.scope/cgroup.procs").write_text("0")
    return root.children[0]


def test_a_delegated_cgroup_enforces_both_limits_and_is_left_as_it_was(host):
    first, second = Resources(Limits(cpus=1.5, processes=20)), Resources(Limits(cpus=0.5))
    (folder,) = map(Path, first.cgroups)
    (folder / "cgroup.procs").write_text("0")
    assert first.settings["processes"] is None and len(first.settings["cores"]) == 2
    second.remove()
    with pytest.raises(OSError, match="busy"):
        (host.path / "cgroup.subtree_control").write_text("-cpu")
    assert [(folder / name).read_text() for name in ("cpu.max", "pids.max")] == ["150000", "20"]
    host.children[0].has_processes = False
    first.remove()
    assert (host.children, host.passed_on, host.type) == ([], set(), "domain")


def test_a_host_in_the_root_cgroup_leaves_its_controllers_on(host):
    resources.OWN_CGROUPS.write_text("0::/\n")
    limited = Resources(Limits(cpus=1.5))
    assert Path(limited.cgroups[0], "cpu.max").read_text() == "150000"
    limited.remove()
    assert host.parent.children == [host] and host.parent.passed_on == {"cpu", "pids", "memory"}


@pytest.mark.parametrize("obstacle", ["not delegated", "no controller", "a child with processes"])
def test_a_cgroup_that_cannot_enforce_a_fraction_is_refused_and_left_as_it_was(host, obstacle):
    if obstacle == "not delegated":
        host.is_writable = False
    elif obstacle == "no controller":
        (host.parent.path / "cgroup.subtree_control").write_text("-cpu")
    else:
        (host.path / "other").mkdir()
        (host.path / "other/cgroup.procs").write_text("0")
    before = list(host.children)
    with pytest.raises(SandboxError, match="Delegate=yes"):
        Resources(Limits(cpus=1.5, processes=20))
    assert (host.children, host.passed_on, host.type) == (before, set(), "domain")
