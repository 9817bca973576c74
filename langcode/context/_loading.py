"""Reads one source of documentation: a website, an archive, a file, a folder or a Python module."""

import importlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from langcode._support.arguments import check_count
from langcode._support.clear_errors import needs_extra
from langcode._support.loops import call_user
from langcode.context._archive import is_archive, read_pages
from langcode.context._modules import describe_module, submodules
from langcode.context._pages import FORMATS, Extractor, LoadedPages, extract
from langcode.errors import DocsError, UsageTypeError

Location = str | os.PathLike[str] | ModuleType

# Hidden folders and virtual environments are skipped too. `_sources` is where Sphinx keeps a second copy of
# every page.
_SKIPPED_FOLDERS = {"node_modules", "__pycache__", "_sources", "_static"}


@dataclass(frozen=True)
class Source:
    """A source for `Docs.load` that has its own depth or extractor.

    Attributes:
        location: A web address, a path, a module or a module's name.
        depth: Overrides the `depth` given to `Docs.load`, for this source.
        extractor: Overrides the `extractor` given to `Docs.load`, for this source.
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
        return re.sub(r"(?<=://)[^/]*@", "", name)  # Messages must not show `user:password@`.


async def read_source(
    location: Location, depth: int, extractor: Extractor | None, loaded: LoadedPages
) -> None:
    """Work out what kind of source `location` is, and add its pages to `loaded`."""
    if isinstance(location, ModuleType):
        await _read_modules(location, depth, loaded)
    elif isinstance(location, str) and re.match("https?://", location, re.IGNORECASE):
        with needs_extra("docs", "Reading a site"):
            from langcode.context._crawl import crawl

        await crawl(location, depth, extractor, loaded)
    elif is_archive(path := Path(location).expanduser()):
        pages, failures = await call_user(read_pages, path)
        loaded.pages |= pages
        loaded.failures |= failures
    elif location and os.path.exists(path):
        await _read_files(path, depth, extractor, loaded)
    elif isinstance(location, str) and all(map(str.isidentifier, location.split("."))):
        await _read_modules(await call_user(_import, location), depth, loaded)
    else:
        raise DocsError(
            f"There is no file or folder {str(location)!r}. A site starts with http:// or https://."
        )


async def _read_files(root: Path, depth: int, extractor: Extractor | None, loaded: LoadedPages) -> None:
    paths = list(_walk(root, depth, loaded)) if root.is_dir() else [root]
    if not paths:
        loaded.failures[str(root)] = f"The folder has no file that ends in {', '.join(FORMATS)}."
    for path in paths[: loaded.reserve_pages(str(root), len(paths))]:
        with loaded.reading(path.as_posix()):
            if not path.is_file():
                raise DocsError("The path is not a regular file.")
            size = path.stat().st_size
            loaded.count_bytes(size, size)
            form = FORMATS.get(path.suffix.lower(), "text")
            loaded.add(
                path.as_posix(), await extract(await call_user(path.read_bytes), form, extractor, None)
            )


def _walk(root: Path, depth: int, loaded: LoadedPages) -> Iterator[Path]:
    """Yield the files of known formats that are up to `depth` folders below `root`, in sorted order."""

    def unreadable(error: OSError) -> None:
        loaded.failures[error.filename] = str(error.strerror)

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


async def _read_modules(root: ModuleType, depth: int, loaded: LoadedPages) -> None:
    """Add a page for the module, and for each public submodule up to `depth` levels below it."""
    described: dict[int, object] = {}
    level = [root.__name__]
    for _ in range(depth + 1):
        names, level = level[: loaded.reserve_pages(root.__name__, len(level))], []
        for name in names:
            with loaded.reading(name):
                module = root if name == root.__name__ else await call_user(importlib.import_module, name)
                text = await call_user(describe_module, module, described)
                loaded.count_bytes(len(text), len(text))
                loaded.add(name, text)
                level += submodules(module)
        if not level:
            break
