"""Works out a Jupyter server's address and login headers from a URL, which may be pasted from a browser."""

from __future__ import annotations

import ipaddress
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qs

import httpx2

from langcode.errors import UsageError, UsageTypeError

_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_JUPYTER_PAGES = {
    "lab",
    "doc",
    "tree",
    "notebooks",
    "nbclassic",
    "edit",
    "consoles",
    "terminals",
    "login",
    "api",
}
"""The path segments that can follow a server's prefix in a browser, such as "lab" in /user/ann/lab/tree/a.ipynb."""
_MOST_PREFIXES = 8
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")


@dataclass(frozen=True)
class Address:
    """Where a server may be, the headers to send it, and the secrets that error messages must not contain."""

    roots: tuple[str, ...]
    """The URLs under which the server's API may be, longest first.

    There can be several, because in /user/lab/tree we cannot tell whether "lab" is a page or a user's name.
    """
    is_loopback: bool
    has_token: bool
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    def without_secrets(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "...")
        return text


def parse_address(url: str, token: str | None, headers: Mapping[str, str] | None) -> Address:
    """Check the arguments of `Jupyter.remote`, and combine them. The token may also be in the URL's query.

    No error message here repeats the URL, the token or a header's value, because each may be a secret.
    """
    parts = _parse_url(url)
    if token is not None and not isinstance(token, str):
        raise UsageTypeError(f"token must be a string, not {type(token).__name__}.")
    token = (token or "").strip() or parse_qs(parts.query.decode()).get("token", [""])[-1]
    if not _HEADER_VALUE.fullmatch(token):
        raise UsageError("The token has a line break or a character outside ASCII. Copy it again.")
    given = _checked_headers({} if headers is None else headers)
    automatic = {}
    if token and "authorization" in given:
        raise UsageError("The token travels in the Authorization header. Pass one of the two, not both.")
    if token:
        automatic["authorization"] = f"token {token}"  # Kernel Gateway refuses "Bearer".
    elif "cookie" not in given:
        # A server without a token requires a cookie and a header that match, as a browser would send.
        xsrf = secrets.token_hex(16)
        automatic = {"cookie": f"_xsrf={xsrf}", "x-xsrftoken": xsrf}
    hidden = (token, given.get("authorization", "").rpartition(" ")[2])
    return Address(
        _possible_roots(parts),
        _is_loopback(parts.host),
        bool(token),
        automatic | given,
        (*filter(None, hidden),),
    )


def _parse_url(url: str) -> httpx2.URL:
    if not isinstance(url, str):
        raise UsageTypeError(f"url must be a string, not {type(url).__name__}.")
    url = url.strip()
    try:
        parts = httpx2.URL(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in _SCHEMES and parts.host and 0 < (parts.port or 80) < 1 << 16
    except (httpx2.InvalidURL, UnicodeError):
        is_valid = False
    if not is_valid or not ("://" in url or _is_loopback(parts.host)):
        raise UsageError(
            "url must be a server's address with http:// or https://, such as http://localhost:8888."
        )
    if parts.userinfo:
        raise UsageError("url cannot hold a user name or password. Pass a token, or headers.")
    return parts


def _possible_roots(url: httpx2.URL) -> tuple[str, ...]:
    """Return the whole URL, and then each shorter one that ends just before the name of a Jupyter page."""
    steps = [step for step in url.raw_path.decode().partition("?")[0].split("/") if step]
    cuts = [index for index, step in enumerate(steps) if step in _JUPYTER_PAGES][:_MOST_PREFIXES]
    origin = f"{_SCHEMES[url.scheme]}://{url.netloc.decode()}"
    return tuple("/".join([origin, *steps[:cut]]) for cut in [len(steps), *reversed(cuts)])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Check the user's headers, and return them with their names in lower case."""
    if not isinstance(headers, Mapping):
        raise UsageTypeError(f"headers must be a mapping of names to strings, not {type(headers).__name__}.")
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise UsageError(
                "headers has a key that is not a header's name. A name is one word, without a colon."
            )
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value.strip()):
            raise UsageError(f"headers[{name!r}] must be one line of ASCII text.")
    return {name.lower(): value.strip() for name, value in headers.items()}
