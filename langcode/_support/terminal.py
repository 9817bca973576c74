"""Works out what a terminal would show of text that contains control codes.

For example, a progress bar that redraws itself a thousand times becomes its last frame, without colours.
"""

import re
from collections.abc import Callable

_EDITABLE_ROWS = 200
"""How many rows the cursor can move up. Rows above those are final."""
_COLUMNS = 1 << 16
"""In a longer line, each stretch of this many characters becomes final. No line break is added."""
_ERASED = "\0"
"""Stands for a space that overwrote something. Progress bars pad with these, so they are dropped at a line's end."""

# CSI sequences ("ESC [") move the cursor and set colours. OSC sequences ("ESC ]") set titles and make links.
_CSI = r"\[([0-?]{0,32})[ -/]{0,4}"
_OSC = r"\][^\x07\x1b]{0,2048}"
_CONTROL = re.compile(
    rf"\x1b(?:{_CSI}([@-~])|{_OSC}(?:\x07|\x1b\\)|[()][0-~]|[0-Z\\^-~])|[\x00-\x08\x0b-\x1f]"
)
_UNFINISHED = re.compile(rf"\x1b(?:{_CSI}|{_OSC}\x1b?|[()])?\Z")
"""Matches an escape sequence that is cut off by the end of the text."""
_LONGEST_SEQUENCE = 2100
_UNSAFE_CODES = re.compile(r"\x1b(?!\[[0-9;]*[mKA]|\[\?25[hl])|[\x80-\x9f]")
"""Matches the start of any escape sequence except colours, erasing a line, moving up and hiding the cursor."""


class Terminal:
    """A small terminal emulator. It calls `commit` with each stretch of text that can no longer be overwritten.

    The outcome is the same however the input is divided among calls of `write`.
    """

    def __init__(self, commit: Callable[[str], object]) -> None:
        self._commit = commit
        self._rows = [""]
        self._row = self._column = 0
        self._unfinished = ""

    def write(self, text: str) -> None:
        text, self._unfinished = self._unfinished + text, ""
        if "\x1b" in text and (match := _UNFINISHED.search(text, max(0, len(text) - _LONGEST_SEQUENCE))):
            text, self._unfinished = text[: match.start()], match[0]
        position = 0
        for match in _CONTROL.finditer(text):
            if match.start() > position:
                self._write_lines(text[position : match.start()])
            self._apply_control(match)
            position = match.end()
        if position < len(text):
            self._write_lines(text[position:])

    @property
    def screen(self) -> str:
        """The text that has not been committed yet."""
        rows = [_visible(row) for row in self._rows]
        while len(rows) > self._row + 1 and not rows[-1]:
            rows.pop()
        return "\n".join(rows)

    def finish(self) -> None:
        """Commit all the remaining text, and start again with an empty screen."""
        self._commit(self.screen)
        self._rows, self._row, self._column, self._unfinished = [""], 0, 0, ""

    def _write_lines(self, text: str) -> None:
        first, newline, rest = text.partition("\n")
        self._write_in_row(first)
        if not newline:
            return
        lines = rest.rsplit("\n", _EDITABLE_ROWS)
        # Lines that would only scroll out of the cursor's reach are committed at once.
        if self._row == len(self._rows) - 1 and len(lines) > _EDITABLE_ROWS:
            self._commit("".join(f"{_visible(row)}\n" for row in self._rows) + lines[0] + "\n")
            self._rows, self._row, self._column = [""], 0, 0
            self._write_in_row(lines[1])
            lines = lines[2:]
        elif len(lines) > _EDITABLE_ROWS:
            lines = rest.split("\n")
        for line in lines:
            self._line_feed()
            self._write_in_row(line)

    def _line_feed(self) -> None:
        self._row, self._column = self._row + 1, 0
        if self._row == len(self._rows):
            self._rows.append("")
            if len(self._rows) > _EDITABLE_ROWS:
                self._commit(_visible(self._rows.pop(0)) + "\n")
                self._row -= 1

    def _write_in_row(self, text: str) -> None:
        start = 0
        while start < len(text):
            if self._column >= _COLUMNS:
                above, self._rows = self._rows[: self._row + 1], ["", *self._rows[self._row + 1 :]]
                self._commit("\n".join(map(_visible, above)))
                self._row = self._column = 0
            piece = text[start : start + _COLUMNS - self._column]
            start += len(piece)
            row, column = self._rows[self._row], self._column
            if column < len(row):
                covered = len(row) - column
                piece = piece[:covered].replace(" ", _ERASED) + piece[covered:]
            self._column += len(piece)
            self._rows[self._row] = row[:column].ljust(column, _ERASED) + piece + row[self._column :]

    def _apply_control(self, match: re.Match[str]) -> None:
        if match[0] == "\r":
            self._column = 0
        elif match[0] == "\b":
            self._column = max(0, self._column - 1)
        elif match[2] not in (None, "m"):
            self._apply_csi(match[2], int(match[1]) if match[1].isdecimal() else 0)

    def _apply_csi(self, letter: str, number: int) -> None:
        """Carry out `ESC [ number letter`. A to G move the cursor, K erases in a line, and J erases the screen."""
        count, row, column = max(1, number), self._rows[self._row], self._column
        if letter in "AF":
            self._row = max(0, self._row - count)
        elif letter in "BE":
            self._row = min(len(self._rows) - 1, self._row + count)
        elif letter in "CDG":
            column = {"C": column + count, "D": column - count, "G": count - 1}[letter]
            self._column = max(0, min(column, max(len(row), 1000), _COLUMNS - 1))
        elif letter == "K":
            self._rows[self._row] = {0: row[:column], 1: _ERASED * (column + 1) + row[column + 1 :]}.get(
                number, ""
            )
        elif letter == "J" and number == 0:
            self._rows[self._row :] = [row[:column]]
        elif letter == "J" and number == 2:
            self._rows, self._row, self._column = [""], 0, 0
        if letter in "EF":
            self._column = 0


def _visible(row: str) -> str:
    return row.rstrip(" " + _ERASED).replace(_ERASED, " ") if _ERASED in row else row


def without_codes(text: str) -> str:
    """Return the text as a terminal would finally show it, with no control codes left."""
    if not _CONTROL.search(text):
        return text
    pieces: list[str] = []
    terminal = Terminal(pieces.append)
    terminal.write(text)
    terminal.finish()
    return "".join(pieces)


def only_styles(text: str) -> str:
    """Make a cell's output safe to print to a real terminal.

    Colours and progress bars still work. Other escape sequences, which could set the clipboard or the window's
    title, lose their first character and so become plain text.
    """
    return _UNSAFE_CODES.sub("", text)
