"""Sources of documentation, each read by the reader for its kind."""

import importlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from langcode._support.arguments import check_count
from langcode._support.extras import needs_extra
from langcode._support.loops import call_user
from langcode.context._archive import is_archive, read_pages
from langcode.context._collected import Collected
from langcode.context._extract import FORMATS, Extractor, extract
from langcode.context._modules import describe_module, submodules
from langcode.errors import DocsError, UsageTypeError

Location = str | os.PathLike[str] | ModuleType

# Beside hidden folders and virtual environments. Sphinx keeps a copy of every page in `_sources`.
_SKIPPED_FOLDERS = {"node_modules", "__pycache__", "_sources", "_static"}


@dataclass(frozen=True)
class Source:
    """An address, a path or a module, with a depth or an extractor of its own.

    Attributes:
        location: What to read.
        depth: In place of the `depth` given to `Docs.load`.
        extractor: In place of its `extractor`.
    """

    location: Location
    depth: int | None = None
    extractor: Extractor | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.location, str | os.PathLike | ModuleType):
            raise UsageTypeError(
                f"A source is an address, a path or a module, not {type(self.location).__name__}. "
                "Pass several as separate arguments."
            )
        if self.depth is not None:
            check_count("depth", self.depth, least=0)
        if not (self.extractor is None or isinstance(self.extractor, str) or callable(self.extractor)):
            raise UsageTypeError(f"An extractor is a CSS selector or a function, not {self.extractor!r}.")

    def __str__(self) -> str:
        name = self.location.__name__ if isinstance(self.location, ModuleType) else os.fspath(self.location)
        return re.sub(r"(?<=://)[^/]*@", "", name)


async def read_source(
    location: Location, depth: int, extractor: Extractor | None, collected: Collected
) -> None:
    if isinstance(location, ModuleType):
        await _read_modules(location, depth, collected)
    elif isinstance(location, str) and re.match("https?://", location, re.IGNORECASE):
        with needs_extra("docs", "Reading a site"):
            from langcode.context._crawl import crawl

        await crawl(location, depth, extractor, collected)
    elif is_archive(path := Path(location).expanduser()):
        pages, failures = await call_user(read_pages, path)
        collected.pages |= pages
        collected.failures |= failures
    elif location and os.path.exists(path):
        await _read_files(path, depth, extractor, collected)
    elif isinstance(location, str) and all(map(str.isidentifier, location.split("."))):
        await _read_modules(await call_user(_import, location), depth, collected)
    else:
        raise DocsError(
            f"There is no file or folder {str(location)!r}. A site starts with http:// or https://."
        )


async def _read_files(root: Path, depth: int, extractor: Extractor | None, collected: Collected) -> None:
    paths = list(_walk(root, depth, collected)) if root.is_dir() else [root]
    if not paths:
        collected.failures[str(root)] = f"The folder has no file that ends in {', '.join(FORMATS)}."
    for path in paths[: collected.reserve_pages(str(root), len(paths))]:
        with collected.reading(path.as_posix()):
            if not path.is_file():
                raise DocsError("This is not a regular file.")
            size = path.stat().st_size
            collected.count_bytes(size, size)
            form = FORMATS.get(path.suffix.lower(), "text")
            collected.add(
                path.as_posix(), await extract(await call_user(path.read_bytes), form, extractor, None)
            )


def _walk(root: Path, depth: int, collected: Collected) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        collected.failures[error.filename] = str(error.strerror)

    for folder, folders, files in os.walk(root, onerror=unreadable):
        here = Path(folder)
        folders[:] = sorted(
            name
            for name in folders
            if len(here.relative_to(root).parts) < depth
            and name[0] != "."
            and name not in _SKIPPED_FOLDERS
            and not os.path.exists(here / name / "pyvenv.cfg")
        )
        yield from (here / n for n in sorted(files) if n[0] != "." and Path(n).suffix.lower() in FORMATS)


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise DocsError(f"{name!r} is not a file or a folder, and importing it failed: {error}.") from error


async def _read_modules(root: ModuleType, depth: int, collected: Collected) -> None:
    described: dict[int, object] = {}
    level = [root.__name__]
    for _ in range(depth + 1):
        names, level = level[: collected.reserve_pages(root.__name__, len(level))], []
        for name in names:
            with collected.reading(name):
                module = root if name == root.__name__ else await call_user(importlib.import_module, name)
                text = await call_user(describe_module, module, described)
                collected.count_bytes(len(text), len(text))
                collected.add(name, text)
                level += submodules(module)
        if not level:
            break
