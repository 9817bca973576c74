"""`Sandbox`: the user's description of which files and hosts a confined kernel may reach."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from langcode.errors import UsageError, UsageTypeError
from langcode.jupyter._backends.sandbox.hosts import parse_rule

Paths = Sequence[str | os.PathLike[str]]

secret_folders: set[str] = set()
"""The real paths of folders that no sandbox of this process may see, even inside a folder that it is given."""


@dataclass(frozen=True)
class Sandbox:
    """Confines a local kernel, on Linux with bubblewrap.

    The kernel sees the system's libraries and its interpreter read-only, and can write only its working folder
    and a private `/tmp`. It sees no other processes, and has no network.

    Attributes:
        network: True for all of the host's network, or the hosts to allow, as in
            `["api.example.com", "*.example.org", "127.0.0.1:5432"]`. A host without a port means ports 80 and
            443. If a name resolves to a private address, that address or its range must be listed too.
        read: Files or folders that the kernel can read. They have the same paths as on the host.
        write: Files or folders that the kernel can read and write. They have the same paths as on the host.
        seccomp: Whether to refuse system calls that exploits often use and data analysis does not need.

    Raises:
        UsageError: If an entry of `network` is not a host.
    """

    network: bool | Sequence[str] = False
    read: Paths = ()
    write: Paths = ()
    seccomp: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.seccomp, bool):
            raise UsageTypeError(f"Sandbox.seccomp must be True or False, not {self.seccomp!r}.")
        if not isinstance(self.network, bool):
            if not isinstance(self.network, Iterable):
                raise UsageError(
                    f"Sandbox.network must be True, False or a list of hosts, not {self.network!r}."
                )
            hosts = (self.network,) if isinstance(self.network, str) else tuple(self.network)
            for host in hosts:
                parse_rule(host)
            object.__setattr__(self, "network", hosts)
        for name in ("read", "write"):
            paths = getattr(self, name)
            paths = [paths] if isinstance(paths, str | os.PathLike) else paths
            object.__setattr__(self, name, tuple(os.path.abspath(os.path.expanduser(path)) for path in paths))
