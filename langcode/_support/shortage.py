"""A clear error for when the host runs out of file descriptors, disk space or memory."""

import contextlib
import errno
from collections.abc import Iterator

from langcode.errors import KernelError, LangcodeError, ResourceError

_LACKING = {
    errno.EMFILE: "file descriptors. Close some sessions, or raise the limit with `ulimit -n`",
    errno.ENFILE: "file descriptors, across the whole system",
    errno.ENOSPC: "disk space. Free some, or set TMPDIR to a folder that has room",
    errno.EDQUOT: "disk space within its quota",
    errno.ENOMEM: "memory",
}


@contextlib.contextmanager
def naming_shortage() -> Iterator[None]:
    """Turn a failure for lack of a resource, from the system or from ZeroMQ, into a `ResourceError`."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if type(error) is KernelError else error
        number = getattr(cause, "errno", None)
        if number not in _LACKING or isinstance(cause, LangcodeError):
            raise
        raise ResourceError(number, f"This process has run out of {_LACKING[number]}.") from error
