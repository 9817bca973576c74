import base64
import json
import pickle
from datetime import timedelta
from pathlib import Path

import pytest

from langcode.errors import CellTimeoutError, DataError
from langcode.jupyter import ExecutionEvent, ExecutionResult, ImageString
from langcode.jupyter._output.inert import inert

FIXTURES = Path(__file__).parent / "fixtures"


def test_results_and_events_round_trip(jupyter):
    result = jupyter.run_cell(
        "print('é'); display({'text/plain': 'p', 'image/png': 'AAAA'}, raw=True); 1 / 0"
    )
    assert ExecutionResult.from_json(result.to_json()) == result
    assert [ExecutionEvent.from_json(event.to_json()) for event in result.events] == result.events
    assert pickle.loads(pickle.dumps(CellTimeoutError("late", result))).result == result


def test_version_1_still_opens():
    event = ExecutionEvent.from_json((FIXTURES / "event-v1.json").read_text())
    result = ExecutionResult.from_json((FIXTURES / "result-v1.json").read_text())
    assert (event.msg_type, event.display_id, event.data["text/plain"]) == ("display_data", "plot", "p")
    assert event in result.events
    assert (result.status, result.exception.name, result.stdout) == ("error", "ZeroDivisionError", "é\n")
    assert (result.images, result.duration) == (
        [ImageString("base64.png", "AAAA")],
        timedelta(milliseconds=12),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not the JSON"),
        ("[]", "not the JSON"),
        (json.dumps({"type": "execution_event", "version": 1}), "msg_type"),
        (json.dumps({"type": "execution_event", "version": 99}), "Upgrade"),
        (json.dumps({"type": "execution_result", "version": 1}), "has the type 'execution_result'"),
    ],
)
def test_other_json_is_refused_with_the_reason(text, message):
    with pytest.raises(DataError, match=message):
        ExecutionEvent.from_json(text)


def test_an_image_gives_its_bytes(tmp_path):
    image = ImageString("base64.jpeg", base64.b64encode(b"jpeg").decode())
    assert image.save(tmp_path / "a.jpg").read_bytes() == image.to_bytes() == b"jpeg"
    assert image.data_url == "data:image/jpeg;base64,anBlZw=="


def test_a_displayed_result_keeps_tables_and_pictures_but_no_scripts():
    table = '<table class="dataframe"><tbody><tr><td>1</td></tr></tbody></table>'
    html = f'<script>go()</script><img src="x" onerror="go()">{table}'
    shown = inert({"text/html": html, "application/javascript": "go()", "image/png": "AAAA"})
    assert shown == {"text/plain": "[image]", "image/png": "AAAA", "text/html": table}
    assert inert({"image/svg+xml": "<svg onload='go()'/>"})["text/html"].startswith(
        '<img src="data:image/svg+xml;'
    )
