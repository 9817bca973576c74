"""Images that are too large for a model or a client are scaled to fit, and that is said."""

import base64
import io
import random
import struct
import subprocess
import sys
import zlib

import pytest
from PIL import Image

from langcode._support.images import fit_images


def as_url(image, kind="png"):
    file = io.BytesIO()
    image.save(file, kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def opened(url):
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    assert url.startswith(f"data:image/{image.format.lower()};")
    return image


def noise(side, seed=0):
    return as_url(Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side * side)))


def test_images_within_the_limits_are_untouched():
    urls = [
        noise(20),
        as_url(Image.new("RGB", (8000, 2)), "jpeg"),
        "data:image/png;base64,AAAA",
        "https://a/b",
    ]
    assert fit_images(urls, total_bytes=sum(map(len, urls))) == (urls, "")
    assert fit_images([], total_bytes=0) == ([], "")


def test_a_plot_that_fits_needs_no_pillow():
    code = (
        "import sys; from langcode._support.images import fit_images\n"
        f"fit_images([{noise(4)!r}], total_bytes=1000); assert 'PIL' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_a_long_image_keeps_its_shape(kind):
    [url], said = fit_images([as_url(Image.new("RGB", (60, 12_000), "red"), kind)], total_bytes=10**6)
    assert (opened(url).size, opened(url).format) == ((40, 8000), kind.upper())
    assert said == "[To fit the limits, image 1 was scaled from 60 x 12000 to 40 x 8000 pixels.]"


def test_large_images_share_what_the_small_ones_leave():
    urls = [noise(300, 1), noise(10), noise(300, 2), noise(200, 3)]
    fitted, said = fit_images(urls, total_bytes=60_000)
    assert 40_000 < sum(map(len, fitted)) <= 60_000
    assert fitted[1] == urls[1]
    assert all(opened(fitted[index]).width > 100 for index in (0, 2, 3))
    assert [f"image {number} was" in said for number in (1, 2, 3, 4)] == [True, False, True, True]


def test_pixels_are_kept_if_compression_is_enough():
    [url], said = fit_images([noise(100)], total_bytes=30_000)
    assert opened(url).size == (100, 100)
    assert "compressed" in said


@pytest.mark.parametrize(
    ("mode", "colour", "seen"), [("RGBA", (0, 0, 0, 0), 255), ("I;16", 0x8000, 128), ("1", 0, 0)]
)
def test_a_scaled_image_looks_the_same(mode, colour, seen):
    [url], _ = fit_images([as_url(Image.new(mode, (40, 40), colour))], total_bytes=10**6, longest_side=10)
    assert opened(url).getpixel((5, 5)) == (seen, seen, seen)


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_an_image_with_too_many_pixels_is_not_decoded(side):
    data = bytearray(base64.b64decode(noise(1).partition(",")[2]))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    small = noise(2)
    fitted, said = fit_images(
        [f"data:image/png;base64,{base64.b64encode(data).decode()}", small], total_bytes=9999
    )
    assert fitted == [small]
    assert "image 1 was left out, since it has over 80,000,000 pixels" in said


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("data:image/png;base64," + "A" * 999, "cannot be read"),
        (noise(50)[:2002], "cannot be read"),
        (noise(50), "no room"),
    ],
    ids=["no image", "cut short", "no room"],
)
def test_what_cannot_be_made_to_fit_is_left_out(url, reason):
    fitted, said = fit_images([url], total_bytes=100)
    assert fitted == []
    assert reason in said
