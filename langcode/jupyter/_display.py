"""Showing events and results in the host's own notebook."""

import sys
from collections.abc import Iterable

from IPython.display import publish_display_data

from langcode.jupyter._events import ExecutionEvent, ExecutionResult
from langcode.jupyter._notebook import Outputs


def show_events(events: Iterable[ExecutionEvent]) -> None:
    """Show the final state. `clear_output` and updates apply to these events alone, not to the host's cell."""
    for output in Outputs().of_cell(events):
        if output["output_type"] == "stream":
            (sys.stderr if output["name"] == "stderr" else sys.stdout).write(output["text"])
        elif output["output_type"] == "error":
            print("\n".join(output["traceback"]), file=sys.stderr)
        else:
            publish_display_data(output["data"], output["metadata"])


def show_result(result: ExecutionResult) -> None:
    if result.events:
        show_events(result.events)
    else:
        print(result.text or f"[{result.status}, no output]")
