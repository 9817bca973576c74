"""Serves the page and its scripts and styles. They hold no secret, so these routes need no token."""

import functools
import secrets
import subprocess
import sys
import threading
import zlib
from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

from langcode._support.clear_errors import needs_extra

_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'nonce-{nonce}'; style-src-attr 'unsafe-inline'; "
    "connect-src 'self'; img-src 'self' data:; frame-src 'self'; frame-ancestors 'none'; base-uri 'none'; "
    "form-action 'none'"
)
# For the frames that show a kernel's HTML. Its scripts may run, but cannot reach the page or the network.
_FRAME_POLICY = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; "
    "style-src 'unsafe-inline'; img-src data: blob:; media-src data: blob:; font-src data:; "
    "frame-ancestors 'self'; base-uri 'none'; form-action 'none'"
)
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATIC = Path(__file__).parent / "static"
_FILES = {file.relative_to(_STATIC).as_posix(): file for file in _STATIC.rglob("*.*")}
_BUNDLE_VEGA = "import sys, vl_convert; sys.stdout.buffer.write(vl_convert.javascript_bundle().encode())"
_bundling = threading.Lock()

router = APIRouter(include_in_schema=False)


@router.get("/")
def page() -> Response:
    """Serve the page. The editor adds a style sheet of its own, and the nonce is what allows that."""
    nonce = secrets.token_urlsafe()
    html = _FILES["index.html"].read_text("utf-8").replace("{nonce}", nonce)
    headers = _HEADERS | {"Content-Security-Policy": _PAGE_POLICY.format(nonce=nonce)}
    return Response(html, headers=headers, media_type="text/html")


@router.get("/static/{name:path}")
def asset(request: Request, name: str) -> Response:
    content = _content(name)
    headers = _HEADERS | {"Content-Security-Policy": _FRAME_POLICY, "ETag": f'"{zlib.crc32(content)}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES.get(Path(name).suffix, "text/plain"))


def _content(name: str) -> bytes:
    """Return a file from `static/`, or one of the two chart libraries, which come from Python packages."""
    if name == "vendor/plotly.js":
        with needs_extra("web", "Drawing a Plotly chart"):
            return files("plotly").joinpath("package_data", "plotly.min.js").read_bytes()
    if name == "vendor/vega.js":
        with _bundling:
            return _vega()
    if name not in _FILES:
        raise HTTPException(404, "There is no such file.")
    return _FILES[name].read_bytes()


@functools.cache
def _vega() -> bytes:
    """Build Vega's JavaScript bundle. That takes seconds and 150 MB of memory, so it is done in another process."""
    bundling = subprocess.run([sys.executable, "-P", "-c", _BUNDLE_VEGA], capture_output=True)
    if bundling.returncode:
        raise HTTPException(
            503, "Drawing an Altair chart needs vl-convert-python, from langcode's 'web' extra."
        )
    return bundling.stdout
