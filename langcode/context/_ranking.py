"""Ranking passages for a query: by BM25, or by the cosine of embeddings."""

from __future__ import annotations

import functools
import logging
import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from langcode._support.extras import needs_extra
from langcode._support.loops import call_user
from langcode.errors import DocsError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Embed = Callable[[list[str]], Any]
"""Sync or async: texts in, one vector for each out."""

_BATCH = 64
_WORD = re.compile(r"\w+")
_NAME_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
# Scripts written without spaces are indexed by pairs of characters.
_UNSPACED_PAIR = re.compile(r"(?=([\u3040-\u30ff\u3400-\u9fff]{2}))")


@functools.cache
def _bm25s() -> ModuleType:
    with needs_extra("docs", "Searching docs"), warnings.catch_warnings():
        # In a notebook, bm25s's import of tqdm asks for ipywidgets, for bars that are never shown here.
        warnings.filterwarnings("ignore", "IProgress not found")
        import bm25s
        import Stemmer  # noqa: F401

    # The library sets its own logger to DEBUG, which an application's handlers would then print.
    logging.getLogger("bm25s").setLevel(logging.NOTSET)
    module: ModuleType = bm25s
    return module


def _terms(texts: Sequence[str]) -> list[list[str]]:
    """Stemmed words. `read_csv` and `KernelPool` count whole and by their parts."""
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
    return [int(index) for index in (-scores).argsort(kind="stable")[:count]]


class KeywordIndex:
    def __init__(self, bm25: Any) -> None:
        self._bm25 = bm25

    @classmethod
    def build(cls, texts: Sequence[str]) -> Self:
        bm25 = _bm25s().BM25()
        # bm25s cannot index a corpus that has no term at all.
        bm25.index([terms or ["-"] for terms in _terms(texts)] or [["-"]], show_progress=False)
        return cls(bm25)

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(_bm25s().BM25.load(folder, show_progress=False))

    def save(self, folder: Path) -> None:
        self._bm25.save(folder, show_progress=False)

    def rank(self, query: str, count: int) -> list[int]:
        """The best passages among those that share a term with the query."""
        terms = list(dict.fromkeys(_terms([query])[0]))
        scores = self._bm25.get_scores_from_ids(self._bm25.get_tokens_ids(terms))
        return [index for index in _best(scores, count) if scores[index] > 0]


class EmbeddingIndex:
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
        """Whether `embed` made these vectors. A function has no name to go by, so it is tried."""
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
                f"The embedding gave shape {vectors.shape} for {len(batch)} texts, not a row each."
            )
        batches.append(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))
    return np.concatenate(batches)


def embed_with_openai(model: str, texts: list[str]) -> list[list[float]]:
    import openai

    # A local server wants no key, but the SDK does.
    key = os.environ.get("OPENAI_API_KEY") or ("none" if os.environ.get("OPENAI_BASE_URL") else None)
    try:
        with openai.OpenAI(api_key=key) as client:
            answer = client.embeddings.create(model=model, input=texts, encoding_format="float")
    except openai.AuthenticationError:  # Its message may quote the key.
        raise DocsError(f"The embedding model {model!r} refused the key in OPENAI_API_KEY.") from None
    except openai.OpenAIError as error:
        raise DocsError(f"The embedding model {model!r} failed: {error}") from error
    return [each.embedding for each in sorted(answer.data, key=lambda each: each.index)]
