"""Jupyter messages as WebSocket frames: in the binary protocol, or as the JSON that older servers speak."""

from __future__ import annotations

import itertools
import json
import struct

from langcode.jupyter._backends.interface import Message

BINARY_PROTOCOL = "v1.kernel.websocket.jupyter.org"

_PARTS = ("header", "parent_header", "metadata", "content")
_NUMBER = struct.Struct("<Q")
"""A frame starts with a count, then where the channel's name, each part and each buffer begin, and its length."""


def encode(channel: str, message: Message, *, binary: bool) -> bytes:
    if not binary:
        return _dump({**message, "channel": channel})
    parts = [channel.encode(), *(_dump(message[part]) for part in _PARTS), *message.get("buffers", ())]
    offsets = itertools.accumulate(map(len, parts), initial=_NUMBER.size * (len(parts) + 2))
    return b"".join([*map(_NUMBER.pack, (len(parts) + 1, *offsets)), *parts])


def decode(frame: bytes, *, binary: bool) -> Message | None:
    """None for what is not a message, and for a JSON server's frames with buffers, which only widgets send."""
    try:
        if binary:
            offsets = sorted(struct.unpack_from(f"<{_NUMBER.unpack_from(frame)[0]}Q", frame, _NUMBER.size))
            pieces = (frame[start:end] for start, end in itertools.pairwise(offsets[1:]))
            message = {part: json.loads(next(pieces, b"").decode(errors="replace")) for part in _PARTS}
            message["buffers"] = list(pieces)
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
