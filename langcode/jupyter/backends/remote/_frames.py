"""Jupyter messages as WebSocket frames: in the binary protocol, or as the JSON that older servers speak."""

from __future__ import annotations

import itertools
import json
import struct

from langcode.jupyter.backends._interface import Message

BINARY_PROTOCOL = "v1.kernel.websocket.jupyter.org"

_PARTS = ("header", "parent_header", "metadata", "content")
_OFFSETS = struct.Struct("<7Q")
"""A count, then where the channel's name and each part begin, and where the last ends. Buffers add more."""


def encode(channel: str, message: Message, *, binary: bool) -> bytes:
    if not binary:
        return _dump({**message, "channel": channel})
    parts = [channel.encode(), *(_dump(message[part]) for part in _PARTS)]
    offsets = itertools.accumulate(map(len, parts), initial=_OFFSETS.size)
    return b"".join([_OFFSETS.pack(len(parts) + 1, *offsets), *parts])


def decode(frame: bytes, *, binary: bool) -> Message | None:
    """None for what is not a message, and for a JSON server's frames with buffers, which only widgets send."""
    try:
        if binary:
            spans = itertools.pairwise(_OFFSETS.unpack_from(frame)[2:])
            parts = (json.loads(frame[start:end].decode(errors="replace")) for start, end in spans)
            message = dict(zip(_PARTS, parts, strict=True))
        else:
            message = json.loads(frame.decode(errors="replace"))
        message["msg_type"] = message["header"]["msg_type"]
        message["parent_header"] = message.get("parent_header") or {}
        is_whole = isinstance(message["parent_header"], dict) and isinstance(message["content"], dict)
    except (ValueError, TypeError, KeyError, RecursionError, struct.error):
        return None
    return message if is_whole else None


def _dump(value: object) -> bytes:
    # Servers limit a frame's size, and escapes would triple some scripts. A lone surrogate still gets one.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
