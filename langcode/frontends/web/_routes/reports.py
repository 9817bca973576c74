"""The answer of a route that goes back to a checkpoint, or closes a preview."""

import json
from typing import Any

from fastapi import Response

from langcode.frontends.web._events import Report
from langcode.jupyter import RestoreReport

REPORTING: dict[str, Any] = {
    "status_code": 204,
    "responses": {200: {"model": Report, "description": "Something remains, or a file was set aside."}},
}


def answer_with(report: RestoreReport) -> Response:
    """No content if the report has nothing to say, and else the report."""
    if report.complete and not report.kept:
        return Response(status_code=204)
    # `json` escapes the lone surrogates in the name of a file that is not UTF-8.
    return Response(json.dumps(Report(**vars(report)).model_dump()), media_type="application/json")
