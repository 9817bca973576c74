"""Showing events and results in the host's own notebook."""

import base64
import sys
from collections.abc import Iterable
from typing import Any

import nh3
from IPython.display import publish_display_data

from langcode.jupyter.output._events import ExecutionEvent, ExecutionResult
from langcode.jupyter.output.bundles import readable
from langcode.jupyter.output.notebook import Outputs

_ATTRIBUTES = {**nh3.ALLOWED_ATTRIBUTES, "table": {"class", "border"}}


def inert(data: dict[str, Any]) -> dict[str, Any]:
    """A MIME bundle without scripts. A notebook trusts its cells' output, which could then run code in it."""
    forms = {mime: value for mime, value in data.items() if isinstance(value, str)}
    kept: dict[str, str] = {mime: forms[mime] for mime in ("image/png", "image/jpeg") if mime in forms}
    if "image/svg+xml" in forms:  # As an image, its scripts do not run.
        source = base64.b64encode(forms["image/svg+xml"].encode()).decode()
        kept["text/html"] = f'<img src="data:image/svg+xml;base64,{source}">'
    elif (
        "text/html" in forms
    ):  # Without <img>, which would fetch an address for a kernel that has no network.
        kept["text/html"] = nh3.clean(
            forms["text/html"], tags=nh3.ALLOWED_TAGS - {"img"}, attributes=_ATTRIBUTES
        )
    return {"text/plain": readable(data), **kept}


def show_events(events: Iterable[ExecutionEvent]) -> None:
    """Show the final state. `clear_output` and updates apply to these events alone, not to the host's cell."""
    for output in Outputs().of_cell(events):
        if output["output_type"] == "stream":
            (sys.stderr if output["name"] == "stderr" else sys.stdout).write(output["text"])
        elif output["output_type"] == "error":
            print("\n".join(output["traceback"]), file=sys.stderr)
        else:
            publish_display_data(inert(output["data"]), output["metadata"])


def show_result(result: ExecutionResult) -> None:
    if result.events:
        show_events(result.events)
    else:
        print(result.text or f"[{result.status}, no output]")
