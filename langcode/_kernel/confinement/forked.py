"""Turning a fork of a warm template into the first process of a new sandbox."""

from __future__ import annotations

import os
import signal

from ..forking import descriptors
from ..forking.descriptors import OpenDescriptor
from ..process.link import Link
from . import namespaces, supervisor


def become_first_process(
    link: Link, ours: set[int], files: list[OpenDescriptor]
) -> tuple[supervisor.SandboxSupervisor, Link]:
    """Return the sandbox's supervisor and the link for orders to fork kernels. On a failure, tell the host and exit.

    Args:
        link: For the supervisor. The sandbox's settings arrive on it.
        ours: Descriptors that this process has made for itself, and shares with no other.
        files: What the template's imports left open.
    """
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        settings = link.receive_one()
        holder, orders, *settings["descriptors"] = settings["descriptors"]
        if any(file.is_on_disk for file in files):  # It would lead back to the template's mounts.
            raise OSError("a preloaded module keeps a file open")
        pid = namespaces.enter(holder)
        descriptors.make_private(files)
        nothing = os.open(os.devnull, os.O_RDWR)
        expected = {0, 1, 2, link.fileno(), orders, *settings["descriptors"], *ours}
        others = descriptors.list_open() - expected - {nothing} - {file.descriptor for file in files}
        if descriptors.survey(others):
            raise OSError("the template has descriptors that nothing accounts for")
        for descriptor in (0, 1, 2):
            os.dup2(nothing, descriptor)
        os.close(nothing)
    except BaseException as error:
        try:
            link.send({"cannot_enter": str(error)})
        finally:
            os._exit(1)
    return supervisor.start(link, settings, pid), Link(orders)
