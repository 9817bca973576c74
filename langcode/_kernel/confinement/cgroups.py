"""Turns on a controller for a sandbox's cgroup, and removes that cgroup afterwards.

The sandbox's cgroup is a child of the host's. In cgroups v2, a cgroup that has processes of its own, as the host's
does, can pass controllers only to *threaded* children. The `cpu` and `pids` controllers both work in those, so no
process has to be moved out of the way.

The host makes the cgroup. Its supervisor removes it, since the host may have been killed.
"""

from __future__ import annotations

import contextlib
from pathlib import Path


def enable(controller: str, cgroup: Path) -> None:
    """Make a controller's files appear in a new v2 cgroup. Raises `OSError` if that is not allowed."""
    # The machine's root has no type, and is exempt from the rule.
    if (cgroup.parent / "cgroup.type").exists():
        (cgroup / "cgroup.type").write_text("threaded")
    passed_on = cgroup.parent / "cgroup.subtree_control"
    if controller not in passed_on.read_text().split():
        passed_on.write_text(f"+{controller}")
    # Linux does not take a controller from a cgroup that passes it on. So nobody can now lift the limit by turning
    # the controller off in the parent, as `remove` does in another program, or systemd when it reloads.
    (cgroup / "cgroup.subtree_control").write_text(f"+{controller}")


def remove(folder: str) -> None:
    """Remove a cgroup, if its processes have ended. If it was the last threaded child, make its parent plain again."""
    parent = Path(folder).parent
    with contextlib.suppress(OSError):
        Path(folder).rmdir()
        is_in_use = any(_type_of(child) == "threaded" for child in parent.iterdir())
        if _type_of(parent) == "domain threaded" and not is_in_use:
            (parent / "cgroup.subtree_control").write_text("-cpu -pids")


def _type_of(cgroup: Path) -> str | None:
    """Return a v2 cgroup's type, or None for any other path."""
    try:
        return (cgroup / "cgroup.type").read_text().strip()
    except OSError:
        return None
