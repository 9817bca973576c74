"""The file that `Docs.save` writes: a ZIP of JSON files and NumPy arrays. Reading it runs no code."""

import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from langcode._support.files import replacing
from langcode._support.records import check_version
from langcode.context._passages import Passage
from langcode.context._search import EmbeddingIndex, KeywordIndex
from langcode.errors import DataError, DocsError

_VERSION = 1
_MANIFEST = "langcode-docs.json"
_MAX_UNPACKED_BYTES = 4 * 2**30


def is_archive(path: Path) -> bool:
    """Whether the path is a ZIP file. `read_pages` checks later that `Docs.save` wrote it."""
    return os.path.isfile(path) and zipfile.is_zipfile(path)


def write_archive(
    path: Path,
    pages: Mapping[str, str],
    failures: Mapping[str, str],
    passages: Sequence[Passage],
    indexes: Sequence[KeywordIndex | EmbeddingIndex],
) -> None:
    manifest = {"version": _VERSION, "pages": dict(pages), "failures": dict(failures)}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / _MANIFEST).write_text(json.dumps(manifest))
            (folder / "passages.json").write_text(json.dumps(list(map(vars, passages))))
            for index in indexes:
                index.save(folder)
            with replacing(path) as packed, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
                for file in sorted(folder.iterdir()):
                    archive.write(file, file.name)
    except OSError as error:
        raise DocsError(f"Cannot save the docs to {path}: {error.strerror}.") from error


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open an archive, and report any damage that is found while reading it as a `DocsError`."""
    try:
        with zipfile.ZipFile(path) as archive:
            if _MANIFEST not in archive.namelist():
                raise DocsError(f"{path} is a ZIP file that Docs.save did not write. Unpack or convert it.")
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise DocsError(f"{path} unpacks to more than the limit of {_MAX_UNPACKED_BYTES >> 30} GiB.")
            yield archive
    except (zipfile.BadZipFile, zlib.error, OSError, KeyError, TypeError, ValueError) as error:
        raise DocsError(f"The saved docs in {path} are damaged: {error}") from error


def read_pages(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Return the text of each page, and the reason why each failed page was not read. Both are by page name."""
    with _opened(path) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        try:
            check_version(str(path), manifest["version"], _VERSION)
        except DataError as error:
            raise DocsError(str(error)) from None
        return dict(manifest["pages"]), dict(manifest["failures"])


def read_indexes(path: Path) -> tuple[list[Passage], KeywordIndex, EmbeddingIndex | None]:
    """Return the saved passages, their keyword index, and their embeddings if any were saved."""
    with _opened(path) as archive, tempfile.TemporaryDirectory() as scratch:
        archive.extractall(scratch)
        folder = Path(scratch)
        passages = [Passage(**fields) for fields in json.loads((folder / "passages.json").read_bytes())]
        return passages, KeywordIndex.open(folder), EmbeddingIndex.open(folder)
