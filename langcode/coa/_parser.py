"""Finds calls such as `[FUNC name(arguments) = y1]` in a plan, in one pass, while the plan is streaming."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

_OPENER = r"\[ {0,4}(?i:FUNC)[\s:]"
_IN_PROSE = re.compile(_OPENER)
_IN_CALL = re.compile(rf"""(?P<opener>{_OPENER})|"{{3}}|'{{3}}|["'()\[\]{{}}]""")
_IN_STRING = {
    quote: re.compile(rf"\\.|{quote}" + (r"|\n" if len(quote) == 1 else ""), re.DOTALL)
    for quote in ('"', "'", '"""', "'''")
}
_HEAD = re.compile(rf"{_OPENER}\s*([\w.-]+)\s*\(")
_TAIL = re.compile(r"\s*=\s*(\w+)\s*\]")
_FORM = "Write a call as [FUNC name(arguments) = y1]."
_OPEN_STRING = (
    "A string is not closed on its line. Check its quotes, and use triple quotes for several lines."
)


@dataclass(frozen=True)
class Step:
    """One call as a plan writes it.

    Attributes:
        tool: The function's name.
        arguments: The text between the call's parentheses.
        placeholder: The name that stands for its result.
        start: Where the call begins in the plan's text.
        end: The position just after the call's last character.
        problem: Why the call could not be parsed, or None if it could.
    """

    tool: str
    arguments: str
    placeholder: str
    start: int
    end: int
    problem: str | None = None


Parser = Callable[[str], Iterable[Step]]


def parse_plan(plan: str) -> list[Step]:
    """Return every call in a plan, in order. A malformed call gives a `Step` whose `problem` says why."""
    scanner = Scanner()
    return scanner.feed(plan) + scanner.close()


class Scanner:
    """Parses a plan piece by piece, and returns each call as soon as its closing bracket has arrived."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._offset = 0
        self._start: int | None = None
        self._source: list[str] = []
        self._depth = 0
        self._quote: str | None = None

    def feed(self, text: str) -> list[Step]:
        """Take the next piece of the plan, and return the calls that it completes."""
        # Scan up to the last "]", and keep the rest for later. No token continues past a "]", so this never
        # splits a token in two.
        head, bracket, rest = text.rpartition("]")
        if not bracket:
            self._unread.append(text)
            return []
        ready, self._unread = "".join([*self._unread, head, bracket]), [rest]
        return self._scan(ready)

    def close(self) -> list[Step]:
        """Return the remaining calls at the end of the plan, including one that was never closed."""
        steps = self._scan("".join(self._unread))
        if self._start is not None:
            steps.append(self._end("", _OPEN_STRING if self._quote else f"It is not closed. {_FORM}"))
        return steps

    def _scan(self, text: str) -> list[Step]:
        steps = []
        position = begin = 0
        while match := self._tokens.search(text, position):
            token, position = match[0], match.end()
            if self._start is None or match.lastgroup == "opener":
                if self._start is not None:
                    problem = f"It is not closed before the next call, and calls cannot nest. {_FORM}"
                    steps.append(self._end(text[begin : match.start()], problem))
                begin = match.start()
                self._start = self._offset + begin
            elif self._quote:
                if token == self._quote:
                    self._quote = None
                elif token == "\n":
                    steps.append(self._end(text[begin : match.start()], _OPEN_STRING))
            elif token in "([{":
                self._depth += 1
            elif token not in ")]}":
                self._quote = token
            elif self._depth:
                self._depth -= 1
            elif token == "]":
                steps.append(self._end(text[begin:position]))
        if self._start is not None:
            self._source.append(text[begin:])
        self._offset += len(text)
        return steps

    @property
    def _tokens(self) -> re.Pattern[str]:
        """The pattern of the tokens that matter at the current position: in prose, in a call, or in a string."""
        if self._start is None:
            return _IN_PROSE
        return _IN_STRING[self._quote] if self._quote else _IN_CALL

    def _end(self, last: str, problem: str | None = None) -> Step:
        """Finish the current call, whose text ends with `last`, and return it as a step."""
        assert self._start is not None
        source, start = "".join([*self._source, last]), self._start
        self._start, self._source, self._depth, self._quote = None, [], 0, None
        span = start, start + len(source)
        head = _HEAD.match(source)
        if problem or not head:
            return Step(head[1] if head else "", "", "", *span, problem or f"It names no function. {_FORM}")
        arguments, _, rest = source[head.end() :].rpartition(")")
        tail = _TAIL.fullmatch(rest)
        if not tail or not tail[1].isidentifier():
            problem = f"It must end in a new placeholder, and not in a value. {_FORM}"
            return Step(head[1], arguments, "", *span, problem)
        return Step(head[1], arguments, tail[1], *span)
