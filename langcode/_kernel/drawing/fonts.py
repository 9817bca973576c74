"""Finds an installed font for labels that matplotlib's default font cannot draw, such as those in Chinese."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import unicodedata
import warnings
from importlib import import_module
from typing import Any

_seen_characters: set[str] = set()
_fallback_fonts: list[str] = []
_missing_characters: set[str] = set()


def install() -> None:
    """Patch matplotlib to look for a fallback font whenever a label has a new character outside ASCII."""
    manager = import_module("matplotlib.font_manager").fontManager
    text_class = sys.modules["matplotlib.text"].Text
    # Since matplotlib 3.6, every backend gets a text's fonts from this method. We patch it instead of setting
    # `rcParams`, which a style would override.
    if (find_fonts := getattr(manager, "_find_fonts_by_props", None)) is None:
        return
    set_text = text_class.set_text

    @functools.wraps(set_text)
    def set_text_and_find_fonts(artist: Any, s: Any) -> None:
        set_text(artist, s)
        if isinstance(s, str) and not s.isascii() and (new := set(s) - _seen_characters):
            _seen_characters.update(new)
            _find_fallbacks({char for char in new if unicodedata.category(char)[0] not in "CZ"})

    text_class.set_text = set_text_and_find_fonts
    manager._find_fonts_by_props = lambda *args, **kwargs: [*find_fonts(*args, **kwargs), *_fallback_fonts]


def _find_fallbacks(chars: set[str]) -> None:
    """Add installed fonts that have these characters to the fallbacks, and record the characters that none has."""
    fonts = import_module("matplotlib.font_manager")
    chars = _lacking([fonts.findfont("DejaVu Sans"), *_fallback_fonts], chars)
    # matplotlib's own list of fonts is cached, and would miss a font that was installed later.
    for path in sorted(fonts.findSystemFonts(), key=_preference) if chars else ():
        if (left := _lacking([path], chars)) != chars:
            _fallback_fonts.append(path)
            if not (chars := left):
                break
    if chars:
        _missing_characters.update(chars)
        # Search again next time, as a font may be installed by then.
        _seen_characters.difference_update(chars)
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")  # `report_missing` says it once.


def _preference(path: str) -> tuple[bool, bool, str]:
    """A sort key that puts regular sans-serif fonts first."""
    name = os.path.basename(path).lower()
    return "bold" in name or "italic" in name, "serif" in name, name


def _lacking(paths: list[str], chars: set[str]) -> set[str]:
    """Return the characters that none of these font files has."""
    for path in paths:
        has = _characters(path)
        chars = {char for char in chars if ord(char) not in has}
    return chars


@functools.cache
def _characters(path: str) -> frozenset[int]:
    """Return the code points that a font has. A bitmap font, as for emoji, has none, as matplotlib cannot draw it."""
    with contextlib.suppress(Exception):
        font = import_module("matplotlib.ft2font").FT2Font(path)
        return frozenset(font.get_charmap() if font.scalable and "LastResort" not in path else ())
    return frozenset()


def report_missing() -> None:
    """At the end of a cell, print which characters no installed font has."""
    if _missing_characters:
        examples = "".join(sorted(_missing_characters)[:12])
        sys.stderr.write(
            f"[No installed font has {examples}, so they are drawn as boxes. Install one, such "
            "as Noto (on Debian or Ubuntu: apt install fonts-noto-cjk fonts-noto-core), or use other labels.]\n"
        )
        _missing_characters.clear()
