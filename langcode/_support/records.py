"""Versioned JSON records: the base class of events, and writing and reading a record with its `type` and `version`."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any

from langcode.errors import DataError

JSON_VERSION = 1


class Event:
    """Something that happened. Every event has a `type` that names it, and the `time` when it happened."""

    def to_json(self) -> str:
        """Return the event as one line of JSON, with its `type` and the format's `version`."""
        return to_record(getattr(self, "type"), self._json_fields())  # noqa: B009

    def _json_fields(self) -> dict[str, Any]:
        return vars(self)


def now() -> datetime:
    """The present time, in UTC."""
    return datetime.now(UTC)


def to_record(kind: str, fields: dict[str, Any]) -> str:
    """The JSON of an event or a result. Times are in ISO 8601, and durations in milliseconds."""
    # Not pydantic's encoder, which refuses the lone surrogates that output can hold.
    return json.dumps({"type": kind, "version": JSON_VERSION, **fields}, default=_simplify)


def _simplify(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value / timedelta(milliseconds=1)
    return value.model_dump() if hasattr(value, "model_dump") else vars(value)


def read_record(text: str | bytes, kind: str, version: int) -> dict[str, Any]:
    """Parse a record. Raises `DataError` if it has another type or a later version. Other errors are the caller's
    to explain.
    """
    record: dict[str, Any] = json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text)
    if record["type"] != kind:
        raise DataError(f"This JSON has the type {record['type']!r}, not {kind!r}.")
    check_version(f"This {kind}", record["version"], version)
    return record


def check_version(subject: str, found: int, version: int) -> None:
    if found > version:
        raise DataError(
            f"{subject} has version {found}, and this langcode reads up to {version}. Upgrade langcode."
        )
