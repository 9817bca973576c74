"""`Docs`: the loaded pages, and the choice of which text is sent to a model."""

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
from langcode._support.loops import call_user, callers
from langcode._support.progress import progress_bar
from langcode._support.telemetry import log
from langcode.context._archive import is_archive, read_indexes, write_archive
from langcode.context._loading import Location, Source, read_source
from langcode.context._pages import Extractor, LoadedPages
from langcode.context._passages import Passage
from langcode.context._search import Embed, PassageSearch, embed_with_openai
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
    """Documentation for a model. All of it is sent if it fits, and otherwise the best matching passages.

    Args:
        pages: The text of each page, by the page's name. To read pages from sources, use `Docs.load`.
        max_chars: The most characters that are sent to a model.
        top_k: How many passages are sent when the whole text does not fit.
        embedding: Ranks passages by embeddings instead of by keywords (BM25). Give the name of an embedding
            model, or a function that returns a vector for each text in a list.
        retriever: Your own search, used instead of searching `pages`. It is called with a query and the
            number of passages wanted.

    Raises:
        UsageError: An option has an invalid value.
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
        """The reason why each missing page could not be read, by the page's name."""
        self.max_chars = max_chars
        self.top_k = top_k
        self._retriever = retriever
        embed = functools.partial(embed_with_openai, embedding) if isinstance(embedding, str) else embedding
        self._search = PassageSearch(self.pages, embed)

    def __repr__(self) -> str:
        return f"<Docs pages={len(self.pages)} characters={len(self.text)} failures={len(self.failures)}>"

    @classmethod
    def load(cls, *sources: Location | Source, **options: Any) -> Self:
        """Read sites, files, folders, modules and saved docs. See `aload` for the options and errors."""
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
        """Read sites, files, folders, modules and saved docs. The limits apply to all sources together.

        Args:
            *sources: Web addresses, paths, modules, names of modules, or `Source` objects.
            depth: How far to follow links, subfolders or submodules. 0 follows none.
            extractor: A CSS selector for an HTML page's content, or a function from a page's source to text.
            max_pages: The most pages to read.
            max_bytes: The most bytes to read.
            timeout: The longest time to take, in milliseconds or as a `timedelta`.
            progress: Whether to show a progress bar. None shows one in a terminal or a notebook.
            **settings: The options of `Docs`.

        Returns:
            The docs. Their `failures` lists the pages that could not be read, with the reasons.

        Raises:
            DocsError: A source does not exist, or no text could be read at all.
        """
        if not sources:
            raise UsageError("Docs.load needs a source: an address, a file, a folder or a module.")
        check_count("max_pages", max_pages)
        check_count("max_bytes", max_bytes)
        seconds = to_seconds(timeout)
        cls(**settings)  # Raises for a bad setting now, and not after a long crawl.
        listed = [each if isinstance(each, Source) else Source(each, depth, extractor) for each in sources]
        with progress_bar("Reading docs", progress) as on_progress:
            loaded = LoadedPages(max_pages, max_bytes, on_progress)
            unread = list(listed)
            with anyio.move_on_after(seconds):
                for source in listed:
                    own_depth = depth if source.depth is None else source.depth
                    await read_source(source.location, own_depth, source.extractor or extractor, loaded)
                    unread.pop(0)
        for source in unread:
            loaded.failures[str(source)] = (
                f"Not read to its end: the load reached its {describe(seconds or 0)}."
            )
        return await cls._from_loaded(loaded, listed, settings)

    @classmethod
    async def _from_loaded(cls, loaded: LoadedPages, sources: list[Source], settings: dict[str, Any]) -> Self:
        failures = dict(sorted(loaded.failures.items()))
        reasons = "".join(f"\n  {name}: {why}" for name, why in list(failures.items())[:5])
        if not loaded.pages:
            raise DocsError(f"No text could be read from {', '.join(map(str, sources))}.{reasons}")
        if failures:
            log.getChild("context").warning(
                "%d of the docs' pages could not be read. See `docs.failures` for all of them.%s",
                len(failures),
                reasons,
            )
        docs = cls(loaded.pages, **settings)
        docs.failures = failures
        first = sources[0].location
        if len(sources) == 1 and not isinstance(first, ModuleType):
            path = Path(first).expanduser()
            if is_archive(path):
                await docs._search.use_saved(*await call_user(read_indexes, path))
        return docs

    @functools.cached_property
    def text(self) -> str:
        """The text of all pages, sorted by name. Each page starts with its name in square brackets."""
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
        """Return the text to send to a model: all of it if it fits, and otherwise the best passages.

        Args:
            question: The text that passages are searched for.
            error: The error of a failed attempt. Passages are searched for this too.
        """
        return callers.run(self.acontext, question, error)

    async def acontext(self, question: str, error: str | None = None) -> str:
        """The async form of `context`."""
        if self.pages and len(self.text) <= self.max_chars:
            return self.text
        return await self._excerpts(question, error, self.top_k)

    async def _excerpts(self, question: str, error: str | None, count: int) -> str:
        """Return up to `count` passages that match the question or the error, within `max_chars`."""
        found = await self.asearch(question, count)
        if error:
            # The question and the error are searched separately, or the longer text would decide the ranking.
            # Only the end of the error is used, since a traceback names its cause last.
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
        """Write the pages and their search index to one file, which `Docs.load` can read.

        Returns:
            The file's path.

        Raises:
            DocsError: The file cannot be written.
        """
        return callers.run(self.asave, path)

    async def asave(self, path: str | os.PathLike[str]) -> Path:
        """The async form of `save`."""
        target = Path(path).expanduser()
        passages, indexes = await self._search.passages(), await self._search.indexes()
        await call_user(write_archive, target, self.pages, self.failures, passages, indexes)
        return target

    def as_tool(
        self, name: str, description: str, *, model: ModelLike | None = None, top_k: int | None = None
    ) -> Tool:
        """Make an async tool that has a model answer a question from these docs.

        Args:
            name: The tool's name.
            description: What the model that calls the tool is told about it.
            model: The model that answers.
            top_k: How many passages that model is sent. By default it is sent what `context` returns.

        Returns:
            The tool. It raises `ModelError` if the model's answer is empty or incomplete.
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
