"""Telling prose from code in a reply that is still being written."""

from __future__ import annotations

import re

from langcode.agent._prompts.blocks import find_blocks

_FENCE = re.compile(r"```|~~~")
_MAY_OPEN_CODE = re.compile(r"```|~~~|<[a-z|]|\[(?:PYTHON|TOOL_CALLS)\]|\n[ \t]*+\[?\{")
"""Matches wherever `blocks.py` or `replies.py` could find code: at a fence, a tag, or a tool call in JSON."""
_UNFINISHED_MARK = re.compile(r"(?:[`~]{1,2}|<|\[[A-Z_]{0,10})\Z")
_LONGEST_MARK = 11
_LONGEST_OPENING = 200


class LiveReply:
    """Finds the prose at the start of a reply, and the Python in the fenced block that follows it.

    Only the whole reply can tell what anything else is, so nothing after those two is given out.

    Args:
        may_be_bare: Whether a reply without a fence may be a program. Prose is then held back until a fence.
    """

    def __init__(self, *, may_be_bare: bool) -> None:
        self._may_be_bare = may_be_bare
        self._place = "prose"
        self._unread = "\n"
        self._held: list[str] = []
        self._has_prose = False

    def feed(self, text: str) -> tuple[str, str]:
        """Take the next piece of the reply, and return what is newly known to be prose, and to be code."""
        if self._place == "rest":
            return "", ""
        self._unread += text
        if self._place == "prose":
            self._held.append(self._read_until(_MAY_OPEN_CODE, then="opening"))
        if self._place == "opening":
            self._read_opening()
        prose = ""
        if self._place == "code" or not self._may_be_bare:
            prose, self._held = "".join(self._held), []
            prose = prose if self._has_prose else prose.lstrip()
            self._has_prose |= bool(prose)
        return prose, self._read_until(_FENCE, then="rest") if self._place == "code" else ""

    def _read_until(self, mark: re.Pattern[str], then: str) -> str:
        """Read up to the mark, or up to what may be its beginning. White space at the end stays unread."""
        unread = self._unread
        if found := mark.search(unread):
            self._place = then
        else:
            found = _UNFINISHED_MARK.search(unread, max(0, len(unread) - _LONGEST_MARK))
        read = unread[: found.start() if found else None].rstrip()
        self._unread = unread[len(read) :]
        return read

    def _read_opening(self) -> None:
        line, is_whole, rest = self._unread.lstrip().partition("\n")
        if not _FENCE.match(line) or len(line) > _LONGEST_OPENING:
            self._place = "rest"
        elif is_whole:
            is_python = any(block.is_python for block in find_blocks(f"{line.rstrip()}\n"))
            self._place, self._unread = "code" if is_python else "rest", rest
