"""Placeholders in running text, and values as text."""

import contextlib
import json
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from langcode._support.text import clip
from langcode.coa._fields import field

RESULT_CHARS = 20_000
"""How much of a result a model is shown, at the call that gave it."""
MENTION_CHARS = 400
"""How much of it is repeated wherever else its placeholder stands."""

# Without braces, only a name that ends in a digit counts: a placeholder `city` must not rewrite that word.
NUMBERED = re.compile(r"\b[^\W\d]\w*[0-9]\b")
_FIELD = re.compile(r"""\.([^\W\d]\w*)|\[(?:(-?[0-9]{1,9})|"([^"\n]{0,200})"|'([^'\n]{0,200})')\]""")
_MENTION = re.compile(rf"\{{(?P<braced>[^\W\d]\w*)(?=[}}.\[])|(?P<bare>{NUMBERED.pattern})")
_MOST_FIELDS = 20
_RESERVED = re.compile(r"y[0-9]+")


def _find(text: str) -> Iterator[tuple[str, int, int, list[tuple[Any, int]], bool]]:
    """Each possible placeholder: its name and span, the fields after it with their ends, and if in braces."""
    for match in _MENTION.finditer(text):
        path: list[tuple[Any, int]] = []
        end = match.end()
        while len(path) < _MOST_FIELDS and (step := _FIELD.match(text, end)):
            end = step.end()
            path.append((int(step[2]) if step[2] else step[1] or step[3] or step[4], end))
        if match["bare"]:
            yield match["bare"], match.start(), match.end(), path, False
        elif text.startswith("}", end):
            yield match["braced"], match.start(), match.end(), path, True
        elif NUMBERED.fullmatch(match["braced"]):
            yield match["braced"], match.start() + 1, match.end(), path, False


def mentions(text: str, defined: Container[str]) -> list[str]:
    """The placeholders that a text uses: those that are defined, and any name like `y1`."""
    names = (name for name, *_ in _find(text))
    return [name for name in names if name in defined or _RESERVED.fullmatch(name)]


def fill(text: str, values: Mapping[str, Any], show: Callable[[Any], str]) -> str:
    """Replace whole names, in one pass, so that what a value holds is never replaced in its turn.

    What follows a name counts as a field only as far as the value has it, so `y1.txt` can name a file.
    """
    parts: list[str] = []
    position = 0
    for name, start, end, path, is_braced in _find(text):
        if name not in values or start < position:
            continue
        value = values[name]
        with contextlib.suppress(LookupError):
            for key, key_end in path:
                value, end = field(value, key), key_end
        if is_braced and not text.startswith("}", end):
            start, is_braced = start + 1, False
        parts += text[position:start], show(value)
        position = end + is_braced
    return "".join([*parts, text[position:]])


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
