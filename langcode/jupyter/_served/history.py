"""The numbers and the code of a notebook's cells. The front keeps them, since an undo takes the inner kernel's back."""

from __future__ import annotations

import fnmatch
from typing import Any

_SENT_INPUTS = 200
_KEPT_RESULT_CHARS = 10_000
_SESSION = 1


class InputHistory:
    """The cells that have run since the kernel started.

    Attributes:
        is_ahead: Whether the inner kernel may lack some of them.
    """

    def __init__(self) -> None:
        self._inputs: list[str] = []
        self._results: dict[int, str] = {}
        self.is_ahead = False

    @property
    def next_count(self) -> int:
        return len(self._inputs) + 1

    def add(self, code: str) -> None:
        self._inputs.append(code.rstrip("\n"))

    def add_result(self, content: dict[str, Any]) -> None:
        """Keep the text of an `execute_result`, for the running cell."""
        self._results[self.next_count] = str(content["data"].get("text/plain", ""))[:_KEPT_RESULT_CHARS]

    def details(self) -> dict[str, Any]:
        """Return what the inner kernel needs to know before the next cell."""
        first = max(0, len(self._inputs) - _SENT_INPUTS) if self.is_ahead else len(self._inputs)
        self.is_ahead = False
        return {"count": self.next_count, "inputs": list(enumerate(self._inputs[first:], first + 1))}

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Return the content of the reply to a `history_request`, with which a console recalls earlier cells."""
        found = list(enumerate(self._inputs, 1))
        if request.get("hist_access_type") == "range":
            is_ours = request.get("session", 0) in (0, _SESSION)
            start, stop = request.get("start") or 1, request.get("stop") or self.next_count
            found = [(number, code) for number, code in found if is_ours and start <= number < stop]
        else:
            found = [each for each in found if fnmatch.fnmatchcase(each[1], request.get("pattern") or "*")]
            if request.get("unique"):
                found = sorted({code: (number, code) for number, code in found}.values())
            found = found[-(request.get("n") or len(found)) :]
        entries = [
            (_SESSION, number, (code, self._results.get(number)) if request.get("output") else code)
            for number, code in found
        ]
        return {"status": "ok", "history": entries}
