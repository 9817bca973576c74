"""A site, read breadth first from one address, without leaving that address's prefix."""

from __future__ import annotations

import contextlib
import email.utils
import mimetypes
import posixpath
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import urljoin

import anyio
import httpx2

from langcode.context._collected import Collected
from langcode.context._extract import FORMATS, Extractor, Format, extract, parse_html
from langcode.context._robots import MAX_BYTES, USER_AGENT, Robots
from langcode.errors import DocsError, MissingExtraError

_CONNECTIONS = 8
_REDIRECTS = 10
_PAGE_SECONDS = 60
_FORBIDDEN = "The site's robots.txt forbids it."
_RETRIES = 3
_LONGEST_WAIT_SECONDS = 120
# Any other suffix may end a page's name, as in `numpy.dot` or `Response.json`, so the server is asked.
_NEVER_PAGES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".ico", ".mp4", ".gz", ".whl", ".exe")
_MEDIA_TYPES: dict[str, Format] = {
    "text/html": "html",
    "application/xhtml+xml": "html",
    "application/pdf": "pdf",
    "application/x-ipynb+json": "notebook",
}


async def crawl(address: str, depth: int, extractor: Extractor | None, collected: Collected) -> None:
    try:
        start = httpx2.URL(address)
    except httpx2.InvalidURL as error:
        raise DocsError(f"A source is not a valid address: {error}") from error
    # As the client's own, credentials stay out of the pages' names, which a model reads.
    auth = (start.username, start.password) if start.userinfo else None
    headers = {"User-Agent": USER_AGENT}
    async with httpx2.AsyncClient(auth=auth, headers=headers, timeout=_PAGE_SECONDS) as client:
        await _Crawl(client, _plain(start), extractor, collected).run(depth)


@dataclass
class _Download:
    content: bytes
    form: Format
    encoding: str | None


class _Crawl:
    def __init__(
        self, client: httpx2.AsyncClient, start: httpx2.URL, extractor: Extractor | None, collected: Collected
    ) -> None:
        self._client = client
        self._start = start
        self._prefix = _prefix_of(start)
        self._extractor = extractor
        self._collected = collected
        self._seen = {_identity(start)}
        self._connections = anyio.Semaphore(_CONNECTIONS)
        self._robots: Robots | None = None
        self._next_request = 0.0
        """The time before which the site has asked not to be sent anything."""

    async def run(self, depth: int) -> None:
        level = [self._start]
        for remaining in range(depth, -1, -1):
            links: set[str] = set()
            if remaining < depth:
                level = await self._allowed(level)
            try:
                async with anyio.create_task_group() as group:
                    for url in level[: self._collected.reserve_pages(str(self._start), len(level))]:
                        group.start_soon(self._visit, url, links if remaining else None)
            except* MissingExtraError as errors:
                raise errors.exceptions[0] from None
            # Sorted, so that a limit cuts the same pages whichever answered first.
            level = [url for url in map(_parse, sorted(links)) if url and self._wanted(url)]
            if not level:
                break

    async def _allowed(self, links: list[httpx2.URL]) -> list[httpx2.URL]:
        """Those that robots.txt allows. It is about following links, so the address given is always read."""
        if self._robots is None:
            self._robots = await self._read_robots()
        allowed = []
        for url in links:
            if self._robots.allows(url.raw_path.decode()):
                allowed.append(url)
            else:
                self._collected.failures[str(url)] = _FORBIDDEN
        return allowed

    async def _read_robots(self) -> Robots:
        url, content = self._prefix.copy_with(raw_path=b"/robots.txt"), bytearray()
        # A site that cannot give the file has no rules, and each page will report its own failure.
        with contextlib.suppress(httpx2.HTTPError, httpx2.InvalidURL, DocsError):
            for _ in range(_REDIRECTS):
                async with self._get(url) as response:
                    if response.has_redirect_location:
                        url = url.join(response.headers["location"])
                        if url.netloc == self._prefix.netloc:
                            continue
                    elif response.is_success:
                        async for chunk in response.aiter_bytes():
                            content += chunk
                            if len(content) >= MAX_BYTES:
                                break
                break
        return Robots(content[:MAX_BYTES].decode("utf-8-sig", "replace"))

    @contextlib.asynccontextmanager
    async def _get(self, url: httpx2.URL) -> AsyncIterator[httpx2.Response]:
        """Request a page, as slowly as the site asks. One answer to slow down holds back every request."""
        for retries in range(_RETRIES + 1):
            while (wait := self._next_request - anyio.current_time()) > 0:
                await anyio.sleep(wait)
            self._next_request = anyio.current_time() + (self._robots.delay_seconds if self._robots else 0)
            async with self._client.stream("GET", url) as response:
                asked = _retry_after(response)
                is_busy = response.status_code == 429 or (response.status_code == 503 and asked is not None)
                if not is_busy or retries == _RETRIES:
                    yield response
                    return
            wait = 2.0**retries if asked is None else asked
            if wait > _LONGEST_WAIT_SECONDS:
                raise DocsError(f"HTTP {response.status_code}: the site asks for a wait of {wait:,.0f} s.")
            self._next_request = max(self._next_request, anyio.current_time() + wait)

    def _wanted(self, url: httpx2.URL) -> bool:
        return self._within(url) and not url.path.lower().endswith(_NEVER_PAGES) and self._is_new(url)

    def _is_new(self, url: httpx2.URL) -> bool:
        known = len(self._seen)
        self._seen.add(_identity(url))
        return len(self._seen) > known

    def _within(self, url: httpx2.URL) -> bool:
        path = posixpath.normpath(url.path.replace("\\", "/")).rstrip("/") + "/"
        prefix = self._prefix
        return (url.scheme, url.netloc) == (prefix.scheme, prefix.netloc) and path.startswith(prefix.path)

    async def _visit(self, url: httpx2.URL, links: set[str] | None) -> None:
        async with self._connections:
            with self._collected.reading(str(url)):
                if (found := await self._follow(url)) is None:
                    return
                url, page = found
                if links is not None and page.form == "html":
                    links |= _links(url, page)
                self._collected.add(
                    str(url), await extract(page.content, page.form, self._extractor, page.encoding)
                )

    async def _follow(self, url: httpx2.URL) -> tuple[httpx2.URL, _Download] | None:
        """The page at the end of the redirects, unless it is a download or is read under another address."""
        is_start, own = url is self._start, {_identity(url)}
        for _ in range(_REDIRECTS):
            if (answer := await self._fetch(url, is_start)) is None:
                return None
            if isinstance(answer, _Download):
                return url, answer
            target = _plain(url.join(answer))
            if not self._within(target):
                # The address given may lead to its site's HTTPS form, or to the current version's folder.
                if not (is_start and target.netloc == url.netloc and target.scheme in (url.scheme, "https")):
                    raise DocsError(f"It redirects to {target}, which is outside {self._prefix}.")
                self._prefix = _prefix_of(target)
            if _identity(target) not in own and not self._is_new(target):
                return None
            own.add(_identity(target))
            url = target
        raise DocsError(f"It redirects more than {_REDIRECTS} times.")

    async def _fetch(self, url: httpx2.URL, is_start: bool) -> _Download | str | None:
        """The page, the address that it redirects to, or None for a linked file such as a CSV or a ZIP."""
        self._collected.count_bytes(0, 0)
        if self._robots is not None and not self._robots.allows(url.raw_path.decode()):
            raise DocsError(_FORBIDDEN)
        async with self._get(url) as response:
            if response.has_redirect_location:
                return response.headers["location"]
            if not response.is_success:
                raise DocsError(f"HTTP {response.status_code} {response.reason_phrase}")
            if not is_start and _is_download(response):
                return None
            form = _format_of(response)
            content = bytearray()
            async for chunk in response.aiter_bytes():
                content += chunk
                self._collected.count_bytes(len(chunk), len(content))
        page = _Download(bytes(content), form, response.charset_encoding)
        if form == "html":
            refresh = parse_html(page.content, page.encoding).meta_refresh(str(url))
            if refresh is not None and refresh[0] <= 1 and _parse(refresh[1]) != url:
                return refresh[1]
        return page


def _retry_after(response: httpx2.Response) -> float | None:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    value = response.headers.get("retry-after", "")
    if date := email.utils.parsedate_tz(value):
        return email.utils.mktime_tz(date) - time.time()
    return float(value) if re.fullmatch(r"\d+(\.\d+)?", value) else None


def _media_type(response: httpx2.Response) -> str:
    return str(response.headers.get("content-type", "").partition(";")[0].strip().lower())


def _is_download(response: httpx2.Response) -> bool:
    suffix = posixpath.splitext(response.url.path)[1].lower()
    return (
        suffix in mimetypes.types_map and suffix not in FORMATS and _media_type(response) not in _MEDIA_TYPES
    )


def _format_of(response: httpx2.Response) -> Format:
    media_type = _media_type(response)
    form = _MEDIA_TYPES.get(media_type) or FORMATS.get(posixpath.splitext(response.url.path)[1].lower())
    if form is None and not media_type.startswith("text/"):
        raise DocsError(f"Its type, {media_type or 'which is not given'}, is not one that can be read.")
    return form or "text"


def _links(url: httpx2.URL, page: _Download) -> set[str]:
    document = parse_html(page.content, page.encoding)
    base, links = document.base_url(str(url)), set()
    anchors = document.select("a[href]:not([rel~=nofollow]):not([download])")
    for href in {str(anchor.attrs["href"]).strip().partition("#")[0] for anchor in anchors}:
        with contextlib.suppress(ValueError):  # One malformed link must not cost the page.
            links.add(urljoin(base, href))
    return links


def _parse(link: str) -> httpx2.URL | None:
    try:
        return _plain(httpx2.URL(link))
    except httpx2.InvalidURL:
        return None


def _plain(url: httpx2.URL) -> httpx2.URL:
    return url.copy_with(fragment=None, userinfo=b"")


def _identity(url: httpx2.URL) -> tuple[str, bytes, str, bytes]:
    return url.scheme, url.netloc, url.path.removesuffix("index.html").rstrip("/"), url.query


def _prefix_of(url: httpx2.URL) -> httpx2.URL:
    """A file's folder, or the address itself as a folder."""
    path = url.raw_path.partition(b"?")[0].decode()
    if posixpath.splitext(path)[1].lower() in {*FORMATS, ".php", ".aspx"}:
        path = posixpath.dirname(path)
    return url.copy_with(raw_path=f"{path.rstrip('/')}/".encode())
