"""A preview hands its cell's output to a handler while the cell runs."""

import threading

import pytest

from langcode.errors import UsageError

ENDLESS = "rows = 1; print('begun', flush=True)\nimport threading\nthreading.Event().wait()"


def test_the_handler_gets_output_in_the_callers_thread_and_its_error_undoes_the_cell(jupyter):
    seen = []

    def stop(event):
        seen.append((event, threading.current_thread()))
        jupyter.stop_execution()

    preview = jupyter.preview(ENDLESS, event_handler=stop)
    assert (preview.result.status, preview.result.stdout) == ("stopped", "begun\n")
    assert seen == [(event, threading.current_thread()) for event in preview.result.events]
    with pytest.raises(UsageError, match="own event handler"):
        jupyter.preview(ENDLESS, event_handler=lambda event: jupyter.variables())
    assert "rows" not in jupyter.variables()


@pytest.mark.anyio
async def test_the_handler_may_be_async(jupyter):
    seen = []

    async def stop(event):
        seen.append(event.content)
        jupyter.stop_execution()

    preview = await jupyter.as_async().preview(ENDLESS, event_handler=stop)
    assert (seen[0].strip(), preview.result.status, preview.report.complete) == ("begun", "stopped", True)
    with pytest.raises(UsageError, match="needs AsyncJupyter"):
        jupyter.preview("1", event_handler=stop)
