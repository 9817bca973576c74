"""Context managers that turn two common failures into errors that say what to do: a missing extra, and a shortage."""

import contextlib
import errno
from collections.abc import Iterator
from contextlib import contextmanager

from langcode.errors import KernelError, LangcodeError, MissingExtraError, ResourceError


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that gives the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        from langcode._support.install_advice import advise_extra

        raise MissingExtraError(
            f"{feature} needs the package {error.name!r}, which comes with langcode's {extra!r} extra. "
            f"{advise_extra(extra)}"
        ) from error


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
