"""Scaling images down to what a model's API, or an MCP client, accepts."""

from __future__ import annotations

import base64
import contextlib
import io
import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

LONGEST_SIDE = 8_000
"""Anthropic's API refuses an image with more pixels than this on either side."""

_MOST_PIXELS = 80_000_000
"""A larger image is not decoded: a file of a few kilobytes can hold gigabytes of pixels."""
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def fit_images(
    urls: Sequence[str], *, total_bytes: int, longest_side: int = LONGEST_SIDE
) -> tuple[list[str], str]:
    """Scale down the images that pass the limits. This can take a second, so async code calls it in a thread.

    Args:
        urls: The images, as data URLs in base64.
        total_bytes: The most that the URLs may take together. Small images stay as they are, and the large ones
            share the rest equally.
        longest_side: The most pixels that an image may have on either side.

    Returns:
        The URLs in the same order, and a sentence in brackets that tells a model what was changed, or "" if nothing
        was. A scaled image is a PNG or a JPEG. One that is too large and cannot be scaled is left out.
    """
    fitted: dict[int, str] = {}
    changes: dict[int, str] = {}
    room = total_bytes
    for done, (index, url) in enumerate(sorted(enumerate(urls), key=lambda pair: len(pair[1]))):
        share = room // (len(urls) - done)
        if len(url) > share or _longest_side(url) > longest_side:
            url, changes[index] = _shrink(url, share, longest_side)
        fitted[index] = url
        room -= len(url)
    said = "; ".join(f"image {index + 1} {changes[index]}" for index in sorted(changes))
    return [
        fitted[index] for index in sorted(fitted) if fitted[index]
    ], said and f"[To fit the limits, {said}.]"


def _longest_side(url: str) -> float:
    """0 if that cannot be read, which leaves it to the receiver to judge the image."""
    with contextlib.suppress(ValueError, struct.error):
        head = base64.b64decode(url[:200].partition(",")[2][:32])
        if head.startswith(_PNG_SIGNATURE):  # Nearly every plot is a PNG, and its size needs no Pillow.
            return int(max(struct.unpack(">II", head[16:24])))
    try:
        return max(_open(url).size)
    except OverflowError:
        return math.inf
    except (OSError, ValueError):
        return 0


def _open(url: str) -> Image:
    """Read an image's header. Raises `OverflowError` if it has too many pixels to decode."""
    from PIL import Image

    file = io.BytesIO(base64.b64decode(url.partition(",")[2]))
    try:
        image = Image.open(file, formats=["PNG", "JPEG", "GIF", "WEBP"])
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise OverflowError from None
    if image.width * image.height > _MOST_PIXELS:
        raise OverflowError
    return image


def _shrink(url: str, most_bytes: int, longest_side: int) -> tuple[str, str]:
    """Return the new URL, or "" to leave the image out, and the words for what happened to it."""
    from PIL import Image

    try:
        original = _on_white(_open(url))
    except OverflowError:
        return "", f"was left out, since it has over {_MOST_PIXELS:,} pixels"
    except (OSError, ValueError, SyntaxError):  # Pillow raises SyntaxError for a broken PNG.
        return "", "was left out, since it is too large and cannot be read"

    scale = min(1, longest_side / max(original.size))
    # PNG keeps lines and text sharp, so it is tried first if the file was small enough.
    kind = "png" if len(url) <= most_bytes and url.startswith("data:image/png") else "jpeg"
    while True:
        width, height = (max(1, round(side * scale)) for side in original.size)
        file = io.BytesIO()
        original.resize((width, height), Image.Resampling.LANCZOS).save(file, kind, quality=85)
        url = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
        if len(url) <= most_bytes:
            break
        if width == height == 1:
            return "", "was left out, since there is no room for it"
        if kind == "jpeg":
            scale *= 0.9 * math.sqrt(most_bytes / len(url))
        kind = "jpeg"
    if scale == 1:
        return url, "was compressed as a JPEG"
    return url, f"was scaled from {original.width} x {original.height} to {width} x {height} pixels"


def _on_white(image: Image) -> Image:
    """The image upright and in RGB. What was transparent is white, so that a plot's black text still shows."""
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Converting 16 bits of grey would clip them at 255.
        image = image.point(lambda value: value / 256)
    image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
