"""The steps of a run, printed."""

from langcode._support.text import printable
from langcode.coa._placeholders import as_arguments, as_literal
from langcode.coa._records import Call, CoAEvent

_VALUE_CHARS = 200
_HEADINGS = {"plan_text": "Plan", "repair": "Repair", "filled_plan": "Filled plan", "answer_text": "Answer"}


class StepPrinter:
    """Prints text as it comes, and each call's start and end on a line of its own."""

    def __init__(self) -> None:
        self._section = ""
        self._in_line = False

    def show(self, event: CoAEvent) -> None:
        if event.call is not None:
            self.end_line()
            self._write(f"    {_describe(event.call)}\n")
            return
        if event.type != self._section:
            self._section = event.type
            self.end_line()
            self._write(f"== {_HEADINGS[event.type]} ==\n")
        self._write(event.text)

    def end_line(self) -> None:
        if self._in_line:
            self._write("\n")

    def _write(self, text: str) -> None:
        if text := printable(text):
            print(text, end="", flush=True)
            self._in_line = not text.endswith("\n")


def _describe(call: Call) -> str:
    name = call.placeholder or call.tool or "A call"
    if call.status == "running":
        return f"{name}: calling {call.tool}({as_arguments(call.args, call.kwargs, _VALUE_CHARS)})"
    if call.status == "ok":
        took = "reused" if call.reused else f"{call.duration.total_seconds():.2f} s"
        return f"{name} = {as_literal(call.result, _VALUE_CHARS)} ({took})"
    return f"{name} {call.status}: {call.error}"
