"""Documentation, and the part of it that a model is sent."""

from __future__ import annotations

import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import chain, zip_longest
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import anyio

from langcode._support.arguments import Duration, check_count, describe, to_seconds
from langcode._support.log import log
from langcode._support.loops import call_user, callers
from langcode._support.progress import progress_bar
from langcode.context._archive import is_archive
from langcode.context._collected import Collected
from langcode.context._extract import Extractor
from langcode.context._loading import Location, Source, read_source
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


class Docs:
    """Documentation for a model. It is sent whole if it fits, and otherwise as its best passages.

    Args:
        pages: The text of each page, by its name. `Docs.load` reads them from sources.
        max_chars: The most text that a model is sent.
        top_k: How many passages are sent when the whole does not fit.
        embedding: Ranks passages in place of BM25: a model's name, or a function from texts to vectors.
        retriever: Finds passages in place of `pages`: a function of the query and a count.

    Raises:
        UsageError: An option cannot be right.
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
        """Read sites, files, folders, modules and saved docs. Takes, returns and raises as `aload` does."""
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
        """Read sites, files, folders, modules and saved docs. The limits are for the load as a whole.

        Args:
            *sources: Addresses, paths, modules or their names, or `Source`s.
            depth: How far to follow links, subfolders or submodules. 0 is the page, folder or module alone.
            extractor: A CSS selector for an HTML page's content, or a function from a page's source to text.
            max_pages: The most pages to read.
            max_bytes: The most bytes to read.
            timeout: The longest time to take, in milliseconds or as a `timedelta`.
            progress: Whether to show a progress bar. None shows one in a terminal or a notebook.
            **settings: The options of `Docs`.

        Returns:
            What was read. `failures` says why each other page was not.

        Raises:
            DocsError: A source does not exist, or no text could be read at all.
        """
        if not sources:
            raise UsageError("Docs.load needs a source: an address, a file, a folder or a module.")
        check_count("max_pages", max_pages)
        check_count("max_bytes", max_bytes)
        seconds = to_seconds(timeout)
        cls(**settings)  # A bad setting is refused now, and not after a long crawl.
        listed = [each if isinstance(each, Source) else Source(each, depth, extractor) for each in sources]
        with progress_bar("Reading docs", progress) as on_progress:
            collected = Collected(max_pages, max_bytes, on_progress)
            unread = list(listed)
            with anyio.move_on_after(seconds):
                for source in listed:
                    own_depth = depth if source.depth is None else source.depth
                    await read_source(source.location, own_depth, source.extractor or extractor, collected)
                    unread.pop(0)
        for source in unread:
            collected.failures[str(source)] = (
                f"Not read to its end: the load reached its {describe(seconds or 0)}."
            )
        return await cls._from_collected(collected, listed, settings)

    @classmethod
    async def _from_collected(
        cls, collected: Collected, sources: list[Source], settings: dict[str, Any]
    ) -> Self:
        failures = dict(sorted(collected.failures.items()))
        reasons = "".join(f"\n  {name}: {why}" for name, why in list(failures.items())[:5])
        if not collected.pages:
            raise DocsError(f"No text could be read from {', '.join(map(str, sources))}.{reasons}")
        if failures:
            log.getChild("context").warning(
                "%d of the docs' pages failed, as `failures` lists:%s", len(failures), reasons
            )
        docs = cls(collected.pages, **settings)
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
        """Return up to `top_k` passages that match, the best first. Raises `DocsError` if ranking fails."""
        return callers.run(self.asearch, query, top_k)

    async def asearch(self, query: str, top_k: int | None = None) -> list[Passage]:
        """The async form of `search`."""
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
        """Return what a model is sent: all the text if it fits, else the best passages for both texts."""
        return callers.run(self.acontext, question, error)

    async def acontext(self, question: str, error: str | None = None) -> str:
        """The async form of `context`."""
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
        """Write the pages and their index to one file, which `load` takes as a source.

        Returns:
            The file's path.

        Raises:
            DocsError: The file cannot be written.
        """
        return callers.run(self.asave, path)

    async def asave(self, path: str | os.PathLike[str]) -> Path:
        """The async form of `save`."""
        target = Path(path).expanduser()
        await self._search.save(target, self.failures)
        return target

    def as_tool(
        self, name: str, description: str, *, model: ModelLike | None = None, top_k: int | None = None
    ) -> Tool:
        """Make an async tool that has a model answer a question from these docs.

        Args:
            name: The tool's name.
            description: What the model that calls the tool is told about it.
            model: The model that answers.
            top_k: How many passages that model is sent. By default it gets the `context`.

        Returns:
            A tool that raises `ModelError` unless it gets a whole answer.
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
            if not reply.is_whole or not reply.text.strip():
                raise ModelError(f"{name} has no answer. {reply.problem or 'The reply was empty.'}")
            return reply.text.strip()

        return Tool(answer, name, description, read_only=True)


def _joined(passages: Iterable[Passage]) -> str:
    return "\n\n".join(map(str, passages))
