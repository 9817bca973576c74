"""Events as the outputs of a notebook."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from langcode._support.files import replacing
from langcode._support.shortage import naming_shortage
from langcode.jupyter._output.events import ExecutionEvent


class Outputs:
    """One for a whole notebook, since a cell can update an earlier cell's display."""

    def __init__(self) -> None:
        self._displays: dict[str, list[dict[str, Any]]] = {}

    def of_cell(self, events: Iterable[ExecutionEvent], count: int | None = None) -> list[dict[str, Any]]:
        outputs: list[dict[str, Any]] = []
        clear_due = False
        for event in events:
            shown = {"data": event.data or {"text/plain": event.content}, "metadata": event.metadata}
            for earlier in self._displays.get(event.display_id or "", ()):
                earlier.update(shown)
            if event.msg_type == "update_display_data":
                continue
            is_clear = event.msg_type == "clear_output"
            waits = is_clear and bool(event.metadata.get("wait"))
            if (is_clear or clear_due) and not waits:
                outputs.clear()
            clear_due = waits
            if event.msg_type == "stream":
                name = event.stream or "stdout"
                if not outputs or outputs[-1].get("name") != name:
                    outputs.append({"output_type": "stream", "name": name, "text": []})
                outputs[-1]["text"].append(event.content)
            elif event.msg_type == "error":
                blank = {"ename": "Error", "evalue": "", "traceback": [event.content]}
                outputs.append({"output_type": "error", **blank, **event.metadata})
            elif not is_clear:
                number = {"execution_count": count} if event.msg_type == "execute_result" else {}
                outputs.append({"output_type": event.msg_type, **shown, **number})
                if event.display_id is not None:
                    self._displays.setdefault(event.display_id, []).append(outputs[-1])
        for output in outputs:
            if "text" in output:
                output["text"] = "".join(output["text"])
        return outputs


def write_notebook(notebook: dict[str, Any], path: str | os.PathLike[str]) -> Path:
    import nbformat

    text = nbformat.writes(nbformat.from_dict(notebook))
    with naming_shortage(), replacing(path) as file:
        file.write(text.encode() + b"\n")
    return Path(path)
