"""The `run_code` tool that the MCP server and the adapters offer to a model.

This has the tool's name and description, how its cells are run and undone, and what the model is told of each.
"""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from langcode._support.arguments import Duration
from langcode._support.images import fit_images
from langcode._support.loops import call_user
from langcode.errors import CellTimeoutError, CheckpointError
from langcode.jupyter import AsyncJupyter, Checkpoint, ExecutionResult, ImageString, RestoreReport
from langcode.tools import Catalog, Tool

NAME = "run_code"
DESCRIPTION = (
    "Run Python in a Jupyter kernel. Variables and imports last from one call to the next. "
    "You get what the code prints, the value of its last expression, any traceback, and its plots as images."
)
CODE_DESCRIPTION = "The Python source of one cell."
DEFAULT_TIMEOUT = timedelta(minutes=1)

MAX_IMAGES = 8
IMAGE_BYTES = 5_000_000
"""The size of one cell's images together, in base64. A provider refuses a request with too large an image."""


def describe_run_code(exposed: Mapping[str, Tool]) -> str:
    """Return the tool's description, followed by the signatures of the functions that cells can call."""
    if not exposed:
        return DESCRIPTION
    return f"{DESCRIPTION}\n\nThe code can call these functions, with no import:\n\n{Catalog(exposed).describe()}"


async def run_to_result(jupyter: AsyncJupyter, code: str, timeout: Duration | None) -> ExecutionResult:
    """Run a cell. A timeout is returned as a result, since the model should hear of it like any other failure."""
    try:
        return await jupyter.run_cell(code, timeout)
    except CellTimeoutError as error:
        result: ExecutionResult = error.result
        return result


def for_model(result: ExecutionResult, image_bytes: int = IMAGE_BYTES) -> tuple[str, list[ImageString]]:
    """Return a cell's output as text that is never empty, and its images as `fitted` gives them."""
    text = result.text if result.text.strip() else "[The cell ran, and had no output.]"
    images, note = fitted(result.images, image_bytes)
    return f"{text}\n{note}" if note else text, images


async def afor_model(
    result: ExecutionResult, image_bytes: int = IMAGE_BYTES
) -> tuple[str, list[ImageString]]:
    """The async form of `for_model`. Scaling an image can take a second, so it is done in a thread."""
    if not result.images:
        return for_model(result)
    return await call_user(for_model, result, image_bytes)


def fitted(images: Sequence[ImageString], total_bytes: int = IMAGE_BYTES) -> tuple[list[ImageString], str]:
    """Return the last few images, scaled down if a model would refuse them, and a note of any change, or ""."""
    urls, note = fit_images([image.data_url for image in images[-MAX_IMAGES:]], total_bytes=total_bytes)
    if len(images) > MAX_IMAGES:
        left_out = len(images) - MAX_IMAGES
        note = f"[{left_out} of {len(images)} images left out: only the last {MAX_IMAGES} are sent.] {note}"
    return [
        ImageString(
            "base64.png" if url.startswith("data:image/png") else "base64.jpeg", url.partition(",")[2]
        )
        for url in urls
    ], note.strip()


async def checkpoint_for_undo(jupyter: AsyncJupyter, *, provisional: bool = False) -> Checkpoint:
    """Take the best checkpoint that the session allows.

    It is a copy of the variables if the kernel cannot be forked. It covers files, unless the session has
    `track_files=False` or its files cannot be tracked. `provisional` is as for `Jupyter.checkpoint`.
    """
    try:
        return await jupyter.checkpoint(
            exact=False, files=jupyter.attempts_cover_files, provisional=provisional
        )
    except CheckpointError:
        return await jupyter.checkpoint(exact=False, files=False)


def describe_restore(point: Checkpoint, report: RestoreReport) -> str:
    """Tell the model, in a sentence or two, what a restore put back and what it did not."""
    if not report.complete:
        rest = "All else went back." if point.covers_files else "Other variables went back, and no files did."
        return f"{report} {rest}"
    what = "Variables and files are" if point.covers_files else "Variables, but not files, are"
    return f"{what} as they were. {report}".strip()
