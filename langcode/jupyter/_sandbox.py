"""What a sandboxed kernel may reach."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from langcode.errors import UsageError

Paths = Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Sandbox:
    """Confines a local kernel with bubblewrap, on Linux.

    The kernel sees the system's libraries and its interpreter read-only, and can write only its working
    folder and a private `/tmp`. `read` and `write` add files or folders, at their own paths.
    """

    network: bool = False
    read: Paths = ()
    write: Paths = ()

    def __post_init__(self) -> None:
        if not isinstance(self.network, bool):
            raise UsageError(
                f"Sandbox.network is True or False, not {self.network!r}. It cannot filter by host."
            )
        for name in ("read", "write"):
            paths = getattr(self, name)
            paths = [paths] if isinstance(paths, str | os.PathLike) else paths
            object.__setattr__(self, name, tuple(os.path.abspath(os.path.expanduser(path)) for path in paths))
