"""Labels in scripts that matplotlib's own font lacks, such as Chinese: an installed font that has them is used."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import unicodedata
import warnings
from importlib import import_module
from typing import Any

_seen: set[str] = set()
_fallbacks: list[str] = []
_missing: set[str] = set()


def install() -> None:
    manager, text_class = (
        import_module("matplotlib.font_manager").fontManager,
        sys.modules["matplotlib.text"].Text,
    )
    # Every backend asks this for a text's fonts, since matplotlib 3.6. A style cannot override it.
    if (find_fonts := getattr(manager, "_find_fonts_by_props", None)) is None:
        return
    set_text = text_class.set_text

    @functools.wraps(set_text)
    def set_text_and_find_fonts(artist: Any, s: Any) -> None:
        set_text(artist, s)
        if isinstance(s, str) and not s.isascii() and (new := set(s) - _seen):
            _seen.update(new)
            _cover({char for char in new if unicodedata.category(char)[0] not in "CZ"})

    text_class.set_text = set_text_and_find_fonts
    manager._find_fonts_by_props = lambda *args, **kwargs: [*find_fonts(*args, **kwargs), *_fallbacks]


def _cover(chars: set[str]) -> None:
    fonts = import_module("matplotlib.font_manager")
    chars = _lacking([fonts.findfont("DejaVu Sans"), *_fallbacks], chars)
    # Not matplotlib's list, which is cached and misses a font that was installed since.
    for path in sorted(fonts.findSystemFonts(), key=_preference) if chars else ():
        if (left := _lacking([path], chars)) != chars:
            _fallbacks.append(path)
            if not (chars := left):
                break
    if chars:
        _missing.update(chars)
        _seen.difference_update(chars)
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")  # One note takes their place.


def _preference(path: str) -> tuple[bool, bool, str]:
    name = os.path.basename(path).lower()
    return "bold" in name or "italic" in name, "serif" in name, name


def _lacking(paths: list[str], chars: set[str]) -> set[str]:
    for path in paths:
        has = _characters(path)
        chars = {char for char in chars if ord(char) not in has}
    return chars


@functools.cache
def _characters(path: str) -> frozenset[int]:
    """A font of coloured bitmaps counts as empty, since matplotlib cannot draw it."""
    with contextlib.suppress(Exception):
        font = import_module("matplotlib.ft2font").FT2Font(path)
        return frozenset(font.get_charmap() if font.scalable and "LastResort" not in path else ())
    return frozenset()


def report_missing() -> None:
    """At the end of a cell."""
    if _missing:
        sys.stderr.write(
            f"[No installed font has {''.join(sorted(_missing)[:12])}, so they are drawn as boxes. Install one, such "
            "as Noto (on Debian or Ubuntu: apt install fonts-noto-cjk fonts-noto-core), or use other labels.]\n"
        )
        _missing.clear()
