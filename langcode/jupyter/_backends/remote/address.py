"""Where a server is and how to be let in, from a URL as people paste it."""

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
_PAGES = {"lab", "doc", "tree", "notebooks", "nbclassic", "edit", "consoles", "terminals", "login", "api"}
"""What can follow a server's prefix in the address bar."""
_MOST_PREFIXES = 8
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")


@dataclass(frozen=True)
class Address:
    roots: tuple[str, ...]
    """Where the server's API may be, longest first: a prefix can itself be called "lab"."""
    is_loopback: bool
    has_token: bool
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    def without_secrets(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "...")
        return text


def parse_address(url: str, token: str | None, headers: Mapping[str, str] | None) -> Address:
    """No message here repeats the URL, the token or a header's value, since each may be a secret."""
    parts = _parse_url(url)
    if token is not None and not isinstance(token, str):
        raise UsageTypeError(f"token must be a string, not {type(token).__name__}.")
    token = (token or "").strip() or parse_qs(parts.query.decode()).get("token", [""])[-1]
    if not _HEADER_VALUE.fullmatch(token):
        raise UsageError("The token has a line break or a character outside ASCII. Copy it again.")
    given = _checked({} if headers is None else headers)
    own = {}
    if token and "authorization" in given:
        raise UsageError("The token travels in the Authorization header. Pass one of the two, not both.")
    if token:
        own["authorization"] = f"token {token}"  # Kernel Gateway refuses "Bearer".
    elif "cookie" not in given:  # A server without a token wants a browser's guard against forged requests.
        guard = secrets.token_hex(16)
        own = {"cookie": f"_xsrf={guard}", "x-xsrftoken": guard}
    hidden = (token, given.get("authorization", "").rpartition(" ")[2])
    return Address(
        _roots(parts), _is_loopback(parts.host), bool(token), own | given, (*filter(None, hidden),)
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


def _roots(url: httpx2.URL) -> tuple[str, ...]:
    steps = [step for step in url.raw_path.decode().partition("?")[0].split("/") if step]
    cuts = [index for index, step in enumerate(steps) if step in _PAGES][:_MOST_PREFIXES]
    origin = f"{_SCHEMES[url.scheme]}://{url.netloc.decode()}"
    return tuple("/".join([origin, *steps[:cut]]) for cut in [len(steps), *reversed(cuts)])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise UsageTypeError(f"headers must be a mapping of names to strings, not {type(headers).__name__}.")
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise UsageError(
                "A name in headers is not a header's name: it must be one word, without a colon."
            )
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value.strip()):
            raise UsageError(f"headers[{name!r}] must be one line of ASCII text.")
    return {name.lower(): value.strip() for name, value in headers.items()}
