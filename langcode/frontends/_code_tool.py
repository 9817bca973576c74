"""The `run_code` tool as a model meets it, whichever protocol carries it."""

from collections.abc import Mapping
from datetime import timedelta

from langcode.jupyter import ExecutionResult, ImageString
from langcode.tools import Catalog, Tool

NAME = "run_code"
DESCRIPTION = (
    "Run Python in a Jupyter kernel. Variables and imports last from one call to the next. "
    "You get what the code prints, the value of its last expression, any traceback, and its plots as images."
)
CODE_DESCRIPTION = "The Python source of one cell."
DEFAULT_TIMEOUT = timedelta(minutes=1)

MAX_IMAGES = 8
MAX_IMAGE_CHARS = 5_000_000
"""Of base64. A provider refuses a whole request for one image that is too large."""


def describe_run_code(exposed: Mapping[str, Tool]) -> str:
    """The tool's description, with the functions that cells can call."""
    if not exposed:
        return DESCRIPTION
    return f"{DESCRIPTION}\n\nThe code can call these functions, with no import:\n\n{Catalog(exposed).describe()}"


def for_model(result: ExecutionResult) -> tuple[str, list[ImageString]]:
    """Text that is never empty, and the images that a request can carry."""
    images = [image for image in result.images if len(image.content) <= MAX_IMAGE_CHARS][-MAX_IMAGES:]
    text = result.text if result.text.strip() else "[The cell ran, and had no output.]"
    if left_out := len(result.images) - len(images):
        text += (
            f"\n[{left_out} of {len(result.images)} images left out: only the last {MAX_IMAGES} "
            f"are sent, of up to {MAX_IMAGE_CHARS // 1_000_000} MB each in base64.]"
        )
    return text, images
