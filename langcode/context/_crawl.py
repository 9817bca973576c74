"""Reads a website breadth first from a start address, following only links under that address's folder."""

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
from protego import Protego

from langcode.context._pages import FORMATS, Extractor, Format, LoadedPages, extract, parse_html
from langcode.errors import DocsError, MissingExtraError

_USER_AGENT = "langcode"
_MAX_ROBOTS_BYTES = 500 * 2**10  # RFC 9309 lets a crawler ignore the rest of a longer robots.txt.
_CONNECTIONS = 8
_MAX_REDIRECTS = 10
_PAGE_SECONDS = 60
_FORBIDDEN = "The site's robots.txt forbids it."
_RETRIES = 3
_LONGEST_WAIT_SECONDS = 120
# Links with these suffixes are never requested. For any other suffix the server's content type decides,
# because names such as `numpy.dot` and `Response.json` can be HTML pages.
_NEVER_PAGES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".ico", ".mp4", ".gz", ".whl", ".exe")
_MEDIA_TYPES: dict[str, Format] = {
    "text/html": "html",
    "application/xhtml+xml": "html",
    "application/pdf": "pdf",
    "application/x-ipynb+json": "notebook",
}


async def crawl(address: str, depth: int, extractor: Extractor | None, loaded: LoadedPages) -> None:
    """Add the page at `address` to `loaded`, with the pages that are up to `depth` links away from it."""
    try:
        start = httpx2.URL(address)
    except httpx2.InvalidURL as error:
        raise DocsError(f"A source is not a valid web address: {error}") from error
    # A user name and password move from the address to the client. Addresses become page names, which are
    # sent to the model.
    auth = (start.username, start.password) if start.userinfo else None
    headers = {"User-Agent": _USER_AGENT}
    async with httpx2.AsyncClient(auth=auth, headers=headers, timeout=_PAGE_SECONDS) as client:
        await _Crawl(client, _without_fragment_or_login(start), extractor, loaded).run(depth)


@dataclass
class _Download:
    content: bytes
    form: Format
    encoding: str | None


class _Crawl:
    """One crawl of one site: the addresses seen so far, the site's robots.txt, and its rate limit."""

    def __init__(
        self,
        client: httpx2.AsyncClient,
        start: httpx2.URL,
        extractor: Extractor | None,
        loaded: LoadedPages,
    ) -> None:
        self._client = client
        self._start = start
        self._prefix = _prefix_of(start)
        self._extractor = extractor
        self._loaded = loaded
        self._seen = {_identity(start)}
        self._connections = anyio.Semaphore(_CONNECTIONS)
        self._robots: Protego | None = None
        self._next_request = 0.0
        """No request may be sent before this time, because of `Crawl-delay` or `Retry-After`."""

    async def run(self, depth: int) -> None:
        level = [self._start]
        for remaining in range(depth, -1, -1):
            links: set[str] = set()
            if remaining < depth:
                level = await self._allowed(level)
            try:
                async with anyio.create_task_group() as group:
                    for url in level[: self._loaded.reserve_pages(str(self._start), len(level))]:
                        group.start_soon(self._visit, url, links if remaining else None)
            except* MissingExtraError as errors:
                raise errors.exceptions[0] from None
            # Sorting makes `max_pages` keep the same pages, whatever order the responses came in.
            level = [url for url in map(_parse, sorted(links)) if url and self._should_visit(url)]
            if not level:
                break

    async def _allowed(self, links: list[httpx2.URL]) -> list[httpx2.URL]:
        """Return the links that robots.txt allows, and list the others as failures.

        robots.txt is fetched only when the first links are followed, so the start address is always read.
        """
        if self._robots is None:
            self._robots = await self._read_robots()
        allowed = []
        for url in links:
            if not self._is_forbidden(url):
                allowed.append(url)
            else:
                self._loaded.failures[str(url)] = _FORBIDDEN
        return allowed

    def _is_forbidden(self, url: httpx2.URL) -> bool:
        return self._robots is not None and not self._robots.can_fetch(str(url), _USER_AGENT)

    async def _read_robots(self) -> Protego:
        url, content = self._prefix.copy_with(raw_path=b"/robots.txt"), bytearray()
        # If robots.txt cannot be fetched, nothing is forbidden. If the whole site is down, each page reports
        # its own failure.
        with contextlib.suppress(httpx2.HTTPError, httpx2.InvalidURL, DocsError):
            for _ in range(_MAX_REDIRECTS):
                async with self._get(url) as response:
                    if response.has_redirect_location:
                        url = url.join(response.headers["location"])
                        if url.netloc == self._prefix.netloc:
                            continue
                    elif response.is_success:
                        async for chunk in response.aiter_bytes():
                            content += chunk
                            if len(content) >= _MAX_ROBOTS_BYTES:
                                break
                break
        return _parse_robots(content[:_MAX_ROBOTS_BYTES].decode("utf-8-sig", "replace"))

    @contextlib.asynccontextmanager
    async def _get(self, url: httpx2.URL) -> AsyncIterator[httpx2.Response]:
        """Request an address, keeping to the site's rate limit, and retry if the site says that it is busy.

        A 429, or a 503 with `Retry-After`, delays all of the crawl's requests and not only this one.
        """
        for retries in range(_RETRIES + 1):
            while (wait := self._next_request - anyio.current_time()) > 0:
                await anyio.sleep(wait)
            crawl_delay = self._robots.crawl_delay(_USER_AGENT) if self._robots else None
            self._next_request = anyio.current_time() + (crawl_delay or 0)
            async with self._client.stream("GET", url) as response:
                retry_after = _retry_after(response)
                is_busy = response.status_code == 429 or (
                    response.status_code == 503 and retry_after is not None
                )
                if not is_busy or retries == _RETRIES:
                    yield response
                    return
            wait = 2.0**retries if retry_after is None else retry_after
            if wait > _LONGEST_WAIT_SECONDS:
                raise DocsError(f"HTTP {response.status_code}: the site asks for a wait of {wait:,.0f} s.")
            self._next_request = max(self._next_request, anyio.current_time() + wait)

    def _should_visit(self, url: httpx2.URL) -> bool:
        return (
            self._is_under_prefix(url) and not url.path.lower().endswith(_NEVER_PAGES) and self._is_new(url)
        )

    def _is_new(self, url: httpx2.URL) -> bool:
        """Note the address as seen, and return whether this is the first time."""
        known = len(self._seen)
        self._seen.add(_identity(url))
        return len(self._seen) > known

    def _is_under_prefix(self, url: httpx2.URL) -> bool:
        path = posixpath.normpath(url.path.replace("\\", "/")).rstrip("/") + "/"
        prefix = self._prefix
        return (url.scheme, url.netloc) == (prefix.scheme, prefix.netloc) and path.startswith(prefix.path)

    async def _visit(self, url: httpx2.URL, links: set[str] | None) -> None:
        """Read one page, and add its links to `links`. At the last level of the crawl, `links` is None."""
        async with self._connections:
            with self._loaded.reading(str(url)):
                if (found := await self._follow(url)) is None:
                    return
                url, page = found
                if links is not None and page.form == "html":
                    links |= _links(url, page)
                self._loaded.add(
                    str(url), await extract(page.content, page.form, self._extractor, page.encoding)
                )

    async def _follow(self, url: httpx2.URL) -> tuple[httpx2.URL, _Download] | None:
        """Follow redirects, and return the final address with its page.

        Returns None if the address is a download, or redirects to a page that the crawl has already seen.
        """
        is_start, redirect_chain = url is self._start, {_identity(url)}
        for _ in range(_MAX_REDIRECTS):
            if (answer := await self._fetch(url, is_start)) is None:
                return None
            if isinstance(answer, _Download):
                return url, answer
            target = _without_fragment_or_login(url.join(answer))
            if not self._is_under_prefix(target):
                # Only the start address may redirect out of its folder, and only on the same host: for
                # example to HTTPS, or from `/docs/` to `/v2/`. The crawl then stays in the new folder.
                if not (is_start and target.netloc == url.netloc and target.scheme in (url.scheme, "https")):
                    raise DocsError(f"It redirects to {target}, which is outside {self._prefix}.")
                self._prefix = _prefix_of(target)
            if _identity(target) not in redirect_chain and not self._is_new(target):
                return None
            redirect_chain.add(_identity(target))
            url = target
        raise DocsError(f"It redirects more than {_MAX_REDIRECTS} times.")

    async def _fetch(self, url: httpx2.URL, is_start: bool) -> _Download | str | None:
        """Request one address. Return its page, the address that it redirects to, or None for a download."""
        self._loaded.count_bytes(0, 0)  # Raises before the request if the load is already over max_bytes.
        if self._is_forbidden(url):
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
                self._loaded.count_bytes(len(chunk), len(content))
        page = _Download(bytes(content), form, response.charset_encoding)
        if form == "html":
            refresh = parse_html(page.content, page.encoding).meta_refresh(str(url))
            if refresh is not None and refresh[0] <= 1 and _parse(refresh[1]) != url:
                return refresh[1]
        return page


def _retry_after(response: httpx2.Response) -> float | None:
    """Return the wait in seconds that the Retry-After header asks for. The header is a number or a date."""
    value = response.headers.get("retry-after", "")
    if date := email.utils.parsedate_tz(value):
        return email.utils.mktime_tz(date) - time.time()
    return float(value) if re.fullmatch(r"\d+(\.\d+)?", value) else None


def _media_type(response: httpx2.Response) -> str:
    return str(response.headers.get("content-type", "").partition(";")[0].strip().lower())


def _is_download(response: httpx2.Response) -> bool:
    """Whether the response is a data file, such as a CSV or a ZIP, and not a page of documentation."""
    suffix = posixpath.splitext(response.url.path)[1].lower()
    return (
        suffix in mimetypes.types_map and suffix not in FORMATS and _media_type(response) not in _MEDIA_TYPES
    )


def _parse_robots(text: str) -> Protego:
    """Parse a robots.txt, in which a group applies to us only if it names `langcode`, with any version, or `*`.

    Protego looks for a group's name at the start of ours, so by itself it would skip "langcode/1.0" and obey "lang".
    """
    lines = []
    for line in text.splitlines():
        field, _, value = line.partition("#")[0].lower().partition(":")
        if field.strip() == "user-agent":
            name = value.partition("/")[0].strip()
            lines.append(f"User-agent: {name if name in (_USER_AGENT, '*') else 'other'}")
        else:
            lines.append(line)
    return Protego.parse("\n".join(lines))


def _format_of(response: httpx2.Response) -> Format:
    media_type = _media_type(response)
    form = _MEDIA_TYPES.get(media_type) or FORMATS.get(posixpath.splitext(response.url.path)[1].lower())
    if form is None and not media_type.startswith("text/"):
        raise DocsError(
            f"Its content type ({media_type or 'not given'}) is not HTML, PDF, a notebook or text."
        )
    return form or "text"


def _links(url: httpx2.URL, page: _Download) -> set[str]:
    document = parse_html(page.content, page.encoding)
    base, links = document.base_url(str(url)), set()
    anchors = document.select("a[href]:not([rel~=nofollow]):not([download])")
    for href in {str(anchor.attrs["href"]).strip().partition("#")[0] for anchor in anchors}:
        with contextlib.suppress(ValueError):  # A malformed link is skipped, and does not fail the page.
            links.add(urljoin(base, href))
    return links


def _parse(link: str) -> httpx2.URL | None:
    try:
        return _without_fragment_or_login(httpx2.URL(link))
    except httpx2.InvalidURL:
        return None


def _without_fragment_or_login(url: httpx2.URL) -> httpx2.URL:
    return url.copy_with(fragment=None, userinfo=b"")


def _identity(url: httpx2.URL) -> tuple[str, bytes, str, bytes]:
    """Return a key that is equal for addresses of the same page, such as `/a`, `/a/` and `/a/index.html`."""
    return url.scheme, url.netloc, url.path.removesuffix("index.html").rstrip("/"), url.query


def _prefix_of(url: httpx2.URL) -> httpx2.URL:
    """Return the folder that a crawl from this address stays in: `/docs/` for `/docs` or `/docs/a.html`."""
    path = url.raw_path.partition(b"?")[0].decode()
    if posixpath.splitext(path)[1].lower() in {*FORMATS, ".php", ".aspx"}:
        path = posixpath.dirname(path)
    return url.copy_with(raw_path=f"{path.rstrip('/')}/".encode())
