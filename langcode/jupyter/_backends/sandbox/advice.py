"""Says what keeps bubblewrap from making a sandbox on this machine, and what to change.

Several causes can hold at once. For example, a Docker container on Ubuntu 24.04 has both Docker's restrictions and
Ubuntu's. So every cause that the system reports is listed.
"""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path

PROC = Path("/proc")

_DOCKER_OPTIONS = " ".join(
    f"--security-opt {name}=unconfined" for name in ("seccomp", "apparmor", "systempaths")
)
_TURNED_OFF_BY = {"kernel.unprivileged_userns_clone": 1, "user.max_user_namespaces": 10000}
"""Settings that turn user namespaces off when they are 0, each with a value that turns them on."""


def advice_after_failure(bwrap: str) -> str:
    """Return a line for each restriction that may have stopped the program `bwrap`, with its cure."""
    lines = []
    if restrictions := _container_restrictions():
        lines.append(
            f"This program runs under {' and '.join(restrictions)}. Docker's default profiles forbid the user "
            f"namespaces and mounts that a sandbox needs. Run the container with {_DOCKER_OPTIONS}, or use a "
            "remote kernel."
        )
    if _read_setting("kernel.apparmor_restrict_unprivileged_userns") == "1":
        profile = f'abi <abi/4.0>, profile bwrap "{os.path.realpath(bwrap)}" flags=(unconfined) {{ userns, }}'
        lines.append(
            "AppArmor restricts user namespaces here, as on Ubuntu 24.04. To allow them for bubblewrap, run: "
            f"echo {shlex.quote(profile)} | sudo tee /etc/apparmor.d/bwrap && sudo systemctl reload apparmor\n"
            "To allow them for every program, run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
        )
    for name, value in _TURNED_OFF_BY.items():
        if _read_setting(name) == "0":
            lines.append(f"User namespaces are turned off here. Run: sudo sysctl {name}={value}")
    return "\n".join(lines) or (
        "Sandboxes need user namespaces, and sysctl user.max_user_namespaces limits how many there can be. "
        f"In Docker, they also need {_DOCKER_OPTIONS}."
    )


def _container_restrictions() -> list[str]:
    """Name the restrictions on this process that a container usually brings."""
    restrictions = []
    if re.search(r"^Seccomp:\s+2$", _read("self/status"), re.MULTILINE):
        restrictions.append("a seccomp filter")
    if profile := re.fullmatch(r"(.+) \(enforce\)", _read("self/attr/current")):
        restrictions.append(f"the AppArmor profile {profile[1]}")
    return restrictions


def _read_setting(name: str) -> str:
    return _read(f"sys/{name.replace('.', '/')}")


def _read(name: str) -> str:
    """Return the text of a file in /proc, or "" if this Linux does not have it."""
    try:
        return (PROC / name).read_text(errors="replace").strip()
    except OSError:
        return ""
