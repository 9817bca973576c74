"""Finds the passages that best match a query, by keywords (BM25) or by embeddings."""

from __future__ import annotations

import functools
import logging
import os
import re
import warnings
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from langcode._support.clear_errors import needs_extra
from langcode._support.loops import call_user, wait
from langcode.context._passages import Passage, split_page
from langcode.errors import DocsError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Embed = Callable[[list[str]], Any]
"""A function, sync or async, that takes a list of texts and returns one vector for each."""

_BATCH = 64
_WORD = re.compile(r"\w+")
_NAME_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
# Chinese and Japanese have no spaces between words, so they are indexed by pairs of characters.
_UNSPACED_PAIR = re.compile(r"(?=([\u3040-\u30ff\u3400-\u9fff]{2}))")


@functools.cache
def _bm25s() -> ModuleType:
    """Import bm25s on first use, without its warning and its debug logging."""
    with needs_extra("docs", "Searching docs"), warnings.catch_warnings():
        # bm25s imports tqdm, which warns in a notebook without ipywidgets. We never show its progress bars.
        warnings.filterwarnings("ignore", "IProgress not found")
        import bm25s
        import Stemmer  # noqa: F401

    # The library sets its own logger to DEBUG, which an application's handlers would then print.
    logging.getLogger("bm25s").setLevel(logging.NOTSET)
    module: ModuleType = bm25s
    return module


def _terms(texts: Sequence[str]) -> list[list[str]]:
    """Split each text into stemmed search terms, without stop words.

    A name such as `read_csv` or `KernelPool` gives a term for the whole name and a term for each part.
    """
    stopwords = frozenset(_bm25s().stopwords.STOPWORDS_EN)
    from Stemmer import Stemmer

    stemmer = Stemmer("english")

    @functools.cache
    def expand(word: str) -> list[str]:
        parts = _NAME_PART.findall(word) if word.isascii() else _UNSPACED_PAIR.findall(word)
        forms = dict.fromkeys(form.casefold() for form in (word, *parts))
        return [stemmer.stemWord(form) for form in forms if form not in stopwords]

    return [[term for word in _WORD.findall(text) for term in expand(word)] for text in texts]


def _best(scores: NDArray[Any], count: int) -> list[int]:
    """Return the positions of the `count` highest scores, highest first."""
    return [int(index) for index in (-scores).argsort(kind="stable")[:count]]


class KeywordIndex:
    """A BM25 index of the passages' words."""

    def __init__(self, bm25: Any) -> None:
        self._bm25 = bm25

    @classmethod
    def build(cls, texts: Sequence[str]) -> Self:
        bm25 = _bm25s().BM25()
        # bm25s fails if no text has any term, so "-" stands in for an empty text.
        bm25.index([terms or ["-"] for terms in _terms(texts)] or [["-"]], show_progress=False)
        return cls(bm25)

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(_bm25s().BM25.load(folder, show_progress=False))

    def save(self, folder: Path) -> None:
        self._bm25.save(folder, show_progress=False)

    def rank(self, query: str, count: int) -> list[int]:
        """Return the positions of the best passages. One that shares no term with the query is left out."""
        terms = list(dict.fromkeys(_terms([query])[0]))
        scores = self._bm25.get_scores_from_ids(self._bm25.get_tokens_ids(terms))
        return [index for index in _best(scores, count) if scores[index] > 0]


class EmbeddingIndex:
    """One vector of length 1 for each passage, so that a dot product gives the cosine similarity."""

    _FILE = "embeddings.npy"

    def __init__(self, vectors: NDArray[Any]) -> None:
        self._vectors = vectors

    @classmethod
    async def build(cls, texts: Sequence[str], embed: Embed) -> Self:
        return cls(await _unit_vectors(texts, embed))

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        import numpy as np

        return cls(np.load(folder / cls._FILE)) if (folder / cls._FILE).exists() else None

    def save(self, folder: Path) -> None:
        import numpy as np

        np.save(folder / self._FILE, self._vectors)

    async def is_from(self, embed: Embed, first_text: str) -> bool:
        """Whether `embed` is the function that made these vectors.

        A function has no reliable name to compare, so we embed the first passage again and compare the
        vectors.
        """
        (vector,) = await _unit_vectors([first_text], embed)
        return bool(vector.shape == self._vectors[0].shape and vector @ self._vectors[0] > 0.999)

    async def rank(self, query: str, count: int, embed: Embed) -> list[int]:
        (vector,) = await _unit_vectors([query], embed)
        return _best(self._vectors @ vector, count)


async def _unit_vectors(texts: Sequence[str], embed: Embed) -> NDArray[Any]:
    with needs_extra("docs", "Searching docs"):
        import numpy as np

    batches = []
    for start in range(0, len(texts), _BATCH):
        batch = list(texts[start : start + _BATCH])
        answer = await call_user(embed, batch)
        try:
            vectors = np.asarray(list(answer), dtype=np.float32)
        except (TypeError, ValueError) as error:
            raise DocsError(f"The embedding must return vectors of one length: {error}") from error
        if vectors.ndim != 2 or len(vectors) != len(batch):
            raise DocsError(
                f"The embedding gave shape {vectors.shape} for {len(batch)} texts. It must give a row each."
            )
        batches.append(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))
    return np.concatenate(batches)


def embed_with_openai(model: str, texts: list[str]) -> list[list[float]]:
    import openai

    # The SDK insists on a key, even for a local server that needs none.
    key = os.environ.get("OPENAI_API_KEY") or ("none" if os.environ.get("OPENAI_BASE_URL") else None)
    try:
        with openai.OpenAI(api_key=key) as client:
            answer = client.embeddings.create(model=model, input=texts, encoding_format="float")
    except openai.AuthenticationError:  # The SDK's message may contain the key, so it is left out.
        raise DocsError(f"The embedding model {model!r} refused the key in OPENAI_API_KEY.") from None
    except openai.OpenAIError as error:
        raise DocsError(f"The embedding model {model!r} failed: {error}") from error
    return [each.embedding for each in sorted(answer.data, key=lambda each: each.index)]


class PassageSearch:
    """Searches a set of pages. The passages and each index are built once, when they are first needed."""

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

    async def indexes(self) -> list[KeywordIndex | EmbeddingIndex]:
        """Return the indexes to save: the keyword index, and the embeddings if they are in use."""
        indexes: list[KeywordIndex | EmbeddingIndex] = [await self._keyword_index()]
        if self._embed is not None and await self.passages():
            indexes.append(await self._embedding_index(self._embed))
        return indexes

    async def use_saved(
        self, passages: list[Passage], keywords: KeywordIndex, vectors: EmbeddingIndex | None
    ) -> None:
        """Use indexes that were saved with these same pages. Vectors from another embedding are ignored."""
        self._passages, self._keywords = passages, keywords
        if vectors and self._embed and await vectors.is_from(self._embed, _text_to_index(self._passages[0])):
            self._vectors = vectors

    def _split(self) -> list[Passage]:
        return [passage for source, text in self._pages.items() for passage in split_page(source, text)]

    async def _keyword_index(self) -> KeywordIndex:
        passages = await self.passages()
        async with self._locked():
            if self._keywords is None:
                self._keywords = await call_user(KeywordIndex.build, list(map(_text_to_index, passages)))
            return self._keywords

    async def _embedding_index(self, embed: Embed) -> EmbeddingIndex:
        passages = await self.passages()
        async with self._locked():
            if self._vectors is None:
                self._vectors = await EmbeddingIndex.build(list(map(_text_to_index, passages)), embed)
            return self._vectors

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Hold a lock that works across threads and event loops.

        Dask pickles `Docs`, and ordinary locks cannot be pickled. This lock is a dict that is empty while it
        is free. The atomic `setdefault` decides who holds it, and the others wait on the holder's future.
        """
        mine: Future[None] = Future()
        while (holder := self._holder.setdefault(None, mine)) is not mine:
            await wait(holder)
        try:
            yield
        finally:
            self._holder.pop(None).set_result(None)


def _text_to_index(passage: Passage) -> str:
    return f"{passage.heading}\n{passage.text}"
