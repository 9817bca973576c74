"""The page's files. They hold no secret, so they need no token."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "frame-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
)
# A kernel's HTML may run its own scripts, but has no origin, and may fetch nothing.
_FRAME_POLICY = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; "
    "style-src 'unsafe-inline'; img-src data: blob:; media-src data: blob:; font-src data:; "
    "frame-ancestors 'self'; base-uri 'none'; form-action 'none'"
)
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {file.name: file for file in files(__package__).joinpath("static").iterdir()}

router = APIRouter(include_in_schema=False)


@router.get("/")
def page() -> Response:
    return asset("index.html")


@router.get("/static/{name}")
def asset(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404, "There is no such file.")
    headers = {
        "Content-Security-Policy": _FRAME_POLICY if name == "frame.html" else _PAGE_POLICY,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",
    }
    return Response(_FILES[name].read_bytes(), headers=headers, media_type=_TYPES[name.rpartition(".")[2]])
