"""Opening the JSON of a stored format, which names its type and its version."""

import json
from typing import Any

from langcode.errors import DataError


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
