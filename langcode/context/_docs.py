"""Documentation, and the part of it that a model is sent."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import chain, zip_longest
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import anyio

from langcode._concurrency import call_user, callers
from langcode._durations import Duration, describe, to_seconds
from langcode._progress import progress_bar
from langcode.context._archive import is_archive
from langcode.context._extract import Extractor
from langcode.context._haul import Haul
from langcode.context._loading import Location, Source, check_count, read_source
from langcode.context._passages import Passage
from langcode.context._ranking import Embed, embed_with_openai
from langcode.context._search import Search
from langcode.errors import DocsError, ModelError, UsageError, UsageTypeError
from langcode.models import ModelLike, ModelRequest, as_model
from langcode.tools import Tool

Retriever = Callable[[str, int], Iterable[str | Passage] | Awaitable[Iterable[str | Passage]]]

_ERROR_CHARS = 600
_ANSWER_FROM_DOCS = (
    "Answer the question from the documents below, briefly, with their figures and units as they stand. "
    "If they do not hold the answer, say so."
)

logger = logging.getLogger("langcode.context")


class Docs:
    """Pages of text by name. They are sent whole if they fit in `max_chars`, else as `top_k` passages.

    Passages are ranked by BM25, by `embedding` (a model's name, or a function from texts to vectors), or by
    `retriever` (a function of the query and a count, that returns strings or `Passage`s).
    """

    def __init__(
        self,
        pages: Mapping[str, str] | None = None,
        *,
        max_chars: int = 240_000,
        top_k: int = 8,
        embedding: str | Embed | None = None,
        retriever: Retriever | None = None,
    ) -> None:
        check_count("max_chars", max_chars)
        check_count("top_k", top_k)
        pages = {} if pages is None else pages
        if not isinstance(pages, Mapping) or not all(isinstance(x, str) for x in chain(*pages.items())):
            raise UsageTypeError("Docs takes a dict of names and texts. To read sources, use Docs.load(...).")
        if embedding is not None and retriever is not None:
            raise UsageError("Give an embedding or a retriever, not both.")
        self.pages: Mapping[str, str] = dict(sorted(pages.items()))
        self.failures: Mapping[str, str] = {}
        """Why each page that could not be read is missing, by its name."""
        self.max_chars = max_chars
        self.top_k = top_k
        self._retriever = retriever
        embed = functools.partial(embed_with_openai, embedding) if isinstance(embedding, str) else embedding
        self._search = Search(self.pages, embed)

    def __repr__(self) -> str:
        return f"<Docs pages={len(self.pages)} characters={len(self.text)} failures={len(self.failures)}>"

    @classmethod
    def load(cls, *sources: Location | Source, **options: Any) -> Self:
        """Read sites, files, folders, modules and saved docs. The options are those of `aload`."""
        return callers.run(functools.partial(cls.aload, *sources, **options))

    @classmethod
    async def aload(
        cls,
        *sources: Location | Source,
        depth: int = 20,
        extractor: Extractor | None = None,
        max_pages: int = 5000,
        max_bytes: int = 512 * 2**20,
        timeout: Duration = 600_000,
        progress: bool | None = None,
        **settings: Any,
    ) -> Self:
        """Read the sources. `settings` go to `Docs`, and the three limits are for the load as a whole.

        `depth` counts links, subfolders or submodules: 0 is the page, folder or module alone. `extractor` is
        a CSS selector for an HTML page's content, or a function from a page's source to its text.
        """
        if not sources:
            raise UsageError("Docs.load needs a source: an address, a file, a folder or a module.")
        check_count("max_pages", max_pages)
        check_count("max_bytes", max_bytes)
        seconds = to_seconds(timeout)
        cls(**settings)  # A bad setting is refused now, and not after a long crawl.
        listed = [each if isinstance(each, Source) else Source(each, depth, extractor) for each in sources]
        with progress_bar("Reading docs", progress) as on_progress:
            haul = Haul(max_pages, max_bytes, on_progress)
            unread = list(listed)
            with anyio.move_on_after(seconds):
                for source in listed:
                    own_depth = depth if source.depth is None else source.depth
                    await read_source(source.location, own_depth, source.extractor or extractor, haul)
                    unread.pop(0)
        for source in unread:
            haul.failures[str(source)] = (
                f"Not read to its end: the load reached its {describe(seconds or 0)}."
            )
        return await cls._from_haul(haul, listed, settings)

    @classmethod
    async def _from_haul(cls, haul: Haul, sources: list[Source], settings: dict[str, Any]) -> Self:
        failures = dict(sorted(haul.failures.items()))
        reasons = "".join(f"\n  {name}: {why}" for name, why in list(failures.items())[:5])
        if not haul.pages:
            raise DocsError(f"No text could be read from {', '.join(map(str, sources))}.{reasons}")
        if failures:
            logger.warning("%d of the docs' pages failed, as `failures` lists:%s", len(failures), reasons)
        docs = cls(haul.pages, **settings)
        docs.failures = failures
        first = sources[0].location
        if len(sources) == 1 and not isinstance(first, ModuleType):
            path = Path(first).expanduser()
            if is_archive(path):
                await docs._search.restore(path)
        return docs

    @functools.cached_property
    def text(self) -> str:
        """Every page under its name, in the order of the names."""
        return _joined(Passage(text, source) for source, text in self.pages.items())

    def search(self, query: str, top_k: int | None = None) -> list[Passage]:
        """The passages that match best, the best first."""
        return callers.run(self.asearch, query, top_k)

    async def asearch(self, query: str, top_k: int | None = None) -> list[Passage]:
        count = self.top_k if top_k is None else top_k
        check_count("top_k", count)
        if self._retriever is None:
            return await self._search.best(query, count)
        found: object = await call_user(self._retriever, query, count)
        if not isinstance(found, str) and isinstance(found, Iterable):
            found = [Passage(each) if isinstance(each, str) else each for each in found][:count]
            if all(isinstance(each, Passage) for each in found):
                return found
        raise DocsError(f"A retriever must return a list of strings or Passages, not {found!r:.100}.")

    def context(self, question: str, error: str | None = None) -> str:
        """What a model is sent: all the text if it fits, else the best passages for question and error."""
        return callers.run(self.acontext, question, error)

    async def acontext(self, question: str, error: str | None = None) -> str:
        if self.pages and len(self.text) <= self.max_chars:
            return self.text
        return await self._excerpts(question, error, self.top_k)

    async def _excerpts(self, question: str, error: str | None, count: int) -> str:
        found = await self.asearch(question, count)
        if error:
            # Searched apart, or the longer of the two would drown the other. A traceback ends in its cause.
            pairs = zip_longest(found, await self.asearch(error[-_ERROR_CHARS:], count))
            found = list(dict.fromkeys(filter(None, chain(*pairs))))[:count]
        if not found and self._retriever is None:
            found = (await self._search.passages())[:count]
        kept: list[Passage] = []
        for passage in found:
            if len(_joined([*kept, passage])) <= self.max_chars:
                kept.append(passage)
        return _joined(kept or found[:1])[: self.max_chars]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the pages and their index to one file, which `load` takes as a source."""
        return callers.run(self.asave, path)

    async def asave(self, path: str | os.PathLike[str]) -> Path:
        target = Path(path).expanduser()
        await self._search.save(target, self.failures)
        return target

    def as_tool(
        self, name: str, description: str, *, model: ModelLike | None = None, top_k: int | None = None
    ) -> Tool:
        """An async tool that has `model` answer a question from these docs.

        With `top_k` the model is sent that many passages, and otherwise the `context`.
        """
        if top_k is not None:
            check_count("top_k", top_k)
        answerer = as_model(model)

        async def answer(question: str) -> str:
            text = await (self.acontext(question) if top_k is None else self._excerpts(question, None, top_k))
            request = ModelRequest(
                [
                    {"role": "system", "content": f"{_ANSWER_FROM_DOCS}\n\n{text}"},
                    {"role": "user", "content": question},
                ]
            )
            reply = await answerer.generate(request)
            if reply.finish != "stop" or not reply.text.strip():
                cause = {"length": "was cut off by the token limit", "refusal": "was a refusal"}
                raise ModelError(f"The answer from {name} {cause.get(reply.finish, 'was empty')}.")
            return reply.text.strip()

        return Tool(answer, name, description)


def _joined(passages: Iterable[Passage]) -> str:
    return "\n\n".join(map(str, passages))
