"""Checks of the arguments that many public calls share."""

from langcode.errors import UsageError, UsageTypeError


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return `value` if it is a whole number within the bounds, or raise a `UsageError` that names it."""
    bounds = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
    message = f"{name} must be a whole number {bounds}, not {value!r}."
    if not isinstance(value, int) or isinstance(value, bool):
        raise UsageTypeError(message)
    if value < least or (most is not None and value > most):
        raise UsageError(message)
    return value
