"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from langcode.errors import MissingExtraError


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that gives the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{feature} needs the package {error.name!r}, which comes with langcode's {extra!r} extra. "
            f'In the langcode checkout, run: pip install ".[{extra}]"'
        ) from error
