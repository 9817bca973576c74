"""Makes ipywidgets work without a browser, so that `langcode run` can save them in a notebook file.

In a live notebook, the browser moves the output of `with widget:` into an `Output` widget. Here the kernel
does.
"""

from __future__ import annotations

import contextlib
import io
import json
import sys
from importlib import import_module
from typing import Any


def capture() -> bool:
    """Make each `Output` widget keep the output of its `with` block. Returns False if ipywidgets is not installed."""
    try:
        kind = import_module("ipywidgets").Output
    except ImportError:
        return False
    enter, leave = kind.__enter__, kind.__exit__
    shell = sys.modules["IPython"].get_ipython()
    entered: list[_OutputCapture] = []

    def divert(message: dict[str, Any]) -> Any:
        return entered[-1].take(message["header"]["msg_type"], message["content"]) if entered else message

    def start(widget: Any) -> Any:
        value = enter(widget)
        entered.append(_OutputCapture(widget, shell))
        return value

    def end(widget: Any, *error: Any) -> Any:
        try:
            return leave(widget, *error)  # ipywidgets shows the traceback here, and suppresses the error.
        finally:
            entered.pop().close()

    kind.__enter__, kind.__exit__ = start, end
    shell.display_pub.register_hook(divert)
    return True


def state() -> Any:
    """Return the state of all widgets in the form that a notebook file stores, or None if there are no widgets."""
    whole = sys.modules["ipywidgets"].Widget.get_manager_state()
    return json.loads(json.dumps(whole, default=str)) if whole["state"] else None


class _OutputCapture:
    """Collects the output of one `with widget:` block."""

    def __init__(self, widget: Any, shell: Any) -> None:
        self._widget = widget
        # Nested blocks share one list of outputs, because `widget.clear_output()` enters the widget again.
        self._is_outermost = "_captured" not in vars(widget)
        self._outputs = vars(widget).setdefault("_captured", list(widget.outputs))
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(contextlib.redirect_stdout(_CapturedStream(self, "stdout")))
        self._stack.enter_context(contextlib.redirect_stderr(_CapturedStream(self, "stderr")))
        self._stack.callback(setattr, shell, "_showtraceback", shell._showtraceback)
        shell._showtraceback = lambda kind, message, lines: self.take(
            "error", {"ename": kind.__name__, "evalue": str(message), "traceback": lines}
        )

    def take(self, kind: str, content: dict[str, Any]) -> None:
        """Add an iopub message of this type to the widget's outputs, as a browser would."""
        fields = vars(self._widget)
        if kind == "clear_output" and content.get("wait"):
            fields["_is_clear_due"] = True
            return
        if fields.pop("_is_clear_due", False) or kind == "clear_output":
            self._outputs.clear()
        last = self._outputs[-1] if self._outputs else {}
        if kind == "stream" and last.get("name") == content["name"]:
            self._outputs[-1] = {**last, "text": last["text"] + content["text"]}
        elif kind in ("stream", "error", "display_data"):
            self._outputs.append(
                {"output_type": kind, **{k: v for k, v in content.items() if k != "transient"}}
            )

    def close(self) -> None:
        self._stack.close()
        if self._is_outermost:
            self._widget.outputs = tuple(vars(self._widget).pop("_captured"))


class _CapturedStream(io.TextIOBase):
    def __init__(self, capture: _OutputCapture, name: str) -> None:
        self._capture, self._name = capture, name

    def write(self, text: str) -> int:
        if text:
            self._capture.take("stream", {"name": self._name, "text": text})
        return len(text)
