"""Placeholders in running text, and values as text."""

import json
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

RESULT_CHARS = 20_000
"""How much of a result a model is shown, at the call that gave it."""
MENTION_CHARS = 400
"""How much of it is repeated wherever else its placeholder stands."""

# Without braces, only a name that ends in a digit counts: a placeholder `city` must not rewrite that word.
NUMBERED = re.compile(r"\b[^\W\d]\w*[0-9]\b")
_MENTION = re.compile(rf"\{{(?P<braced>[^\W\d]\w*)\}}|(?P<bare>{NUMBERED.pattern})")
_RESERVED = re.compile(r"y[0-9]+")


def mentions(text: str, defined: Container[str]) -> list[str]:
    """The placeholders that a text uses: those that are defined, and any name like `y1`."""
    names = (match["braced"] or match["bare"] for match in _MENTION.finditer(text))
    return [name for name in names if name in defined or _RESERVED.fullmatch(name)]


def fill(text: str, values: Mapping[str, Any], show: Callable[[Any], str]) -> str:
    """Replace whole names, in one pass, so that what a value holds is never replaced in its turn."""

    def replace(match: re.Match[str]) -> str:
        name = match["braced"] or match["bare"]
        return show(values[name]) if name in values else match[0]

    return _MENTION.sub(replace, text)


def as_text(value: Any) -> str:
    """A value as it reads in a sentence."""
    try:
        return str(value)
    except Exception:  # An integer past Python's limit on digits, or a broken __str__.
        return f"<{type(value).__name__} that cannot be shown>"


def as_literal(value: Any, limit: int) -> str:
    """A value as it reads in a call: text is quoted, so that it cannot pass for part of the plan."""
    text = clip(as_text(value), limit)
    return json.dumps(text, ensure_ascii=False) if isinstance(value, str) else text


def as_arguments(args: Sequence[Any], kwargs: Mapping[str, Any], limit: int) -> str:
    keywords = [f"{name}={as_literal(value, limit)}" for name, value in kwargs.items()]
    return ", ".join([as_literal(value, limit) for value in args] + keywords)


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters left out ...] {text[-half:]}"
