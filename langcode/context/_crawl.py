"""A site, read breadth first from one address, without leaving that address's prefix."""

from __future__ import annotations

import contextlib
import mimetypes
import posixpath
from dataclasses import dataclass
from urllib.parse import urljoin

import anyio
import httpx2

from langcode.context._extract import FORMATS, Extractor, Format, extract, parse_html
from langcode.context._haul import Haul
from langcode.errors import DocsError, MissingExtraError

_CONNECTIONS = 8
_REDIRECTS = 10
_PAGE_SECONDS = 60
_MEDIA_TYPES: dict[str, Format] = {
    "text/html": "html",
    "application/xhtml+xml": "html",
    "application/pdf": "pdf",
    "application/x-ipynb+json": "notebook",
}


async def crawl(address: str, depth: int, extractor: Extractor | None, haul: Haul) -> None:
    try:
        start = httpx2.URL(address)
    except httpx2.InvalidURL as error:
        raise DocsError(f"A source is not a valid address: {error}") from error
    # As the client's own, credentials stay out of the pages' names, which a model reads.
    auth = (start.username, start.password) if start.userinfo else None
    headers = {"User-Agent": "langcode"}
    async with httpx2.AsyncClient(auth=auth, headers=headers, timeout=_PAGE_SECONDS) as client:
        await _Crawl(client, _plain(start), extractor, haul).run(depth)


@dataclass
class _Page:
    content: bytes
    form: Format
    encoding: str | None


class _Crawl:
    def __init__(
        self, client: httpx2.AsyncClient, start: httpx2.URL, extractor: Extractor | None, haul: Haul
    ) -> None:
        self._client = client
        self._start = start
        self._prefix = _prefix_of(start)
        self._extractor = extractor
        self._haul = haul
        self._seen = {_identity(start)}
        self._connections = anyio.Semaphore(_CONNECTIONS)

    async def run(self, depth: int) -> None:
        level = [self._start]
        for remaining in range(depth, -1, -1):
            links: set[str] = set()
            try:
                async with anyio.create_task_group() as group:
                    for url in level[: self._haul.admit(str(self._start), len(level))]:
                        group.start_soon(self._visit, url, links if remaining else None)
            except* MissingExtraError as errors:
                raise errors.exceptions[0] from None
            # Sorted, so that a limit cuts the same pages whichever answered first.
            level = [url for url in map(_parse, sorted(links)) if url and self._wanted(url)]
            if not level:
                break

    def _wanted(self, url: httpx2.URL) -> bool:
        suffix = posixpath.splitext(url.path)[1].lower()
        is_asset = suffix not in FORMATS and suffix in mimetypes.types_map
        return self._within(url) and not is_asset and self._is_new(url)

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
            with self._haul.reading(str(url)):
                if (found := await self._follow(url)) is None:
                    return
                url, page = found
                if links is not None and page.form == "html":
                    links |= _links(url, page)
                self._haul.add(
                    str(url), await extract(page.content, page.form, self._extractor, page.encoding)
                )

    async def _follow(self, url: httpx2.URL) -> tuple[httpx2.URL, _Page] | None:
        """The page at the end of the redirects, unless it is read under another address."""
        is_start, own = url is self._start, {_identity(url)}
        for _ in range(_REDIRECTS):
            answer = await self._fetch(url)
            if isinstance(answer, _Page):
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

    async def _fetch(self, url: httpx2.URL) -> _Page | str:
        """The page, or the address that it redirects to."""
        self._haul.spend(0, 0)
        async with self._client.stream("GET", url) as response:
            if response.has_redirect_location:
                return response.headers["location"]
            if not response.is_success:
                raise DocsError(f"HTTP {response.status_code} {response.reason_phrase}")
            form = _format_of(response)
            content = bytearray()
            async for chunk in response.aiter_bytes():
                content += chunk
                self._haul.spend(len(chunk), len(content))
        page = _Page(bytes(content), form, response.charset_encoding)
        if form == "html":
            refresh = parse_html(page.content, page.encoding).meta_refresh(str(url))
            if refresh is not None and refresh[0] <= 1 and _parse(refresh[1]) != url:
                return refresh[1]
        return page


def _format_of(response: httpx2.Response) -> Format:
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    form = _MEDIA_TYPES.get(media_type) or FORMATS.get(posixpath.splitext(response.url.path)[1].lower())
    if form is None and not media_type.startswith("text/"):
        raise DocsError(f"Its type, {media_type or 'which is not given'}, is not one that can be read.")
    return form or "text"


def _links(url: httpx2.URL, page: _Page) -> set[str]:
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
