"""Builds Jupyter messages, on the host and in a forked kernel.

jupyter_client's `Session.msg` does the same job. But the host builds a message for every cell, and a session with a
forked kernel would otherwise never need that slow import.
"""

from __future__ import annotations

import hmac
import json
import os
from datetime import datetime, timezone
from typing import Any

_DELIMITER = b"<IDS|MSG>"
_PARTS = ("header", "parent_header", "metadata", "content")


def compose(
    session: str,
    kind: str,
    content: dict[str, Any],
    metadata: dict[str, Any] | None = None,
    parent: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Return a message of the type `kind`, such as "execute_request". `parent` is the message that it answers."""
    header = {
        "msg_id": os.urandom(16).hex(),
        "msg_type": kind,
        "session": session,
        "username": "langcode",
        "date": datetime.now(timezone.utc).isoformat(),
        "version": "5.3",
    }
    parent_header = parent.get("header", {}) if parent else {}
    return {"header": header, "parent_header": parent_header, "metadata": metadata or {}, "content": content}


def _sign(key: bytes, parts: list[bytes]) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256").hex().encode()


def pack(key: bytes, message: dict[str, Any], encoder: json.JSONEncoder | None = None) -> list[bytes]:
    encode = encoder.encode if encoder else json.dumps
    parts = [encode(message[part]).encode() for part in _PARTS]
    return [_DELIMITER, _sign(key, parts), *parts]


def unpack(key: bytes, frames: list[bytes]) -> tuple[list[bytes], dict[str, Any]]:
    """The sender's identities and the message. Raises ValueError if it is malformed or wrongly signed."""
    start = frames.index(_DELIMITER)
    signature, *parts = frames[start + 1 : start + 6]
    if len(parts) != len(_PARTS) or not hmac.compare_digest(signature, _sign(key, parts)):
        raise ValueError("wrong signature")
    message = {name: json.loads(part.decode(errors="replace")) for name, part in zip(_PARTS, parts)}
    message.update(msg_type=message["header"]["msg_type"], buffers=frames[start + 6 :])
    return frames[:start], message
