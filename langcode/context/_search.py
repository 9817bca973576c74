"""The passages of some pages and their indexes, each made once, when it is first needed."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from pathlib import Path

from langcode._support.loops import call_user, wait
from langcode.context._archive import read_indexes, write_archive
from langcode.context._passages import Passage, split_page
from langcode.context._ranking import Embed, EmbeddingIndex, KeywordIndex


class Search:
    """Finds the passages of some pages that best match a query."""

    def __init__(self, pages: Mapping[str, str], embed: Embed | None) -> None:
        self._pages = pages
        self._embed = embed
        self._passages: list[Passage] | None = None
        self._keywords: KeywordIndex | None = None
        self._vectors: EmbeddingIndex | None = None
        self._holder: dict[None, Future[None]] = {}

    async def passages(self) -> list[Passage]:
        async with self._locked():
            if self._passages is None:
                self._passages = await call_user(self._split)
            return self._passages

    async def best(self, query: str, count: int) -> list[Passage]:
        if not (passages := await self.passages()) or not query.strip():
            return []
        if self._embed is None:
            ranked = (await self._keyword_index()).rank(query, count)
        else:
            ranked = await (await self._embedding_index(self._embed)).rank(query, count, self._embed)
        return [passages[index] for index in ranked]

    async def save(self, path: Path, failures: Mapping[str, str]) -> None:
        passages = await self.passages()
        indexes: list[KeywordIndex | EmbeddingIndex] = [await self._keyword_index()]
        if self._embed is not None and passages:
            indexes.append(await self._embedding_index(self._embed))
        await call_user(write_archive, path, self._pages, failures, passages, indexes)

    async def restore(self, path: Path) -> None:
        """Take the indexes from a file that was saved with these same pages."""
        self._passages, self._keywords, vectors = await call_user(read_indexes, path)
        if vectors and self._embed and await vectors.is_from(self._embed, _indexed(self._passages[0])):
            self._vectors = vectors

    def _split(self) -> list[Passage]:
        return [passage for source, text in self._pages.items() for passage in split_page(source, text)]

    async def _keyword_index(self) -> KeywordIndex:
        passages = await self.passages()
        async with self._locked():
            if self._keywords is None:
                self._keywords = await call_user(KeywordIndex.build, list(map(_indexed, passages)))
            return self._keywords

    async def _embedding_index(self, embed: Embed) -> EmbeddingIndex:
        passages = await self.passages()
        async with self._locked():
            if self._vectors is None:
                self._vectors = await EmbeddingIndex.build(list(map(_indexed, passages)), embed)
            return self._vectors

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """A lock for callers on any thread and loop. Unlike `Lock`, it pickles, as Dask needs."""
        mine: Future[None] = Future()
        while (holder := self._holder.setdefault(None, mine)) is not mine:
            await wait(holder)
        try:
            yield
        finally:
            self._holder.pop(None).set_result(None)


def _indexed(passage: Passage) -> str:
    return f"{passage.heading}\n{passage.text}"
