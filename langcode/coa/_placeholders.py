"""Finds placeholders such as `y1` or `{y1.price}` in text, and replaces them with the tools' results."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from langcode._support.text import clip

RESULT_CHARS = 20_000
"""The most characters of a result that the model is shown at the call that produced it."""
MENTION_CHARS = 400
"""The most characters of a result that the model is shown anywhere else that its placeholder is used."""

# Outside braces, only a name that ends in a digit can be a placeholder. Otherwise a placeholder called `city`
# would replace that word throughout the prose.
NUMBERED = re.compile(r"\b[^\W\d]\w*[0-9]\b")
_FIELD = re.compile(r"""\.([^\W\d]\w*)|\[(?:(-?[0-9]{1,9})|"([^"\n]{0,200})"|'([^'\n]{0,200})')\]""")
_MENTION = re.compile(rf"\{{(?P<braced>[^\W\d]\w*)(?=[}}.\[])|(?P<bare>{NUMBERED.pattern})")
_MOST_FIELDS = 20
_RESERVED = re.compile(r"y[0-9]+")


class _Mention(NamedTuple):
    """A place in a text that may be a placeholder."""

    name: str
    start: int
    end: int
    fields: list[tuple[Any, int]]
    """The key and end position of each field that follows the name, as in `y1.items[0]`."""
    is_braced: bool


def _find(text: str) -> Iterator[_Mention]:
    """Yield everything in the text that has the form of a placeholder, whether or not it is defined."""
    for match in _MENTION.finditer(text):
        path: list[tuple[Any, int]] = []
        end = match.end()
        while len(path) < _MOST_FIELDS and (step := _FIELD.match(text, end)):
            end = step.end()
            path.append((int(step[2]) if step[2] else step[1] or step[3] or step[4], end))
        if match["bare"]:
            yield _Mention(match["bare"], match.start(), match.end(), path, is_braced=False)
        elif text.startswith("}", end):
            yield _Mention(match["braced"], match.start(), match.end(), path, is_braced=True)
        elif NUMBERED.fullmatch(match["braced"]):
            yield _Mention(match["braced"], match.start() + 1, match.end(), path, is_braced=False)


def mentions(text: str, defined: Container[str]) -> list[str]:
    """Return the placeholders that a text uses. Names like `y1` count even if they are not in `defined`."""
    names = (name for name, *_ in _find(text))
    return [name for name in names if name in defined or _RESERVED.fullmatch(name)]


def fill(text: str, values: Mapping[str, Any], show: Callable[[Any], str]) -> str:
    """Replace each placeholder in the text with `show(value)`.

    This takes one pass, so a result that happens to contain "y2" is not changed again. What follows a
    placeholder is read as a field only if the value has that field, so `y1.txt` can be a file's name.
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
        position = end + 1 if is_braced else end
    return "".join([*parts, text[position:]])


def as_text(value: Any) -> str:
    """Return `str(value)`, or a short description if that fails."""
    try:
        return str(value)
    except Exception:  # An integer past Python's limit on digits, or a broken __str__.
        return f"<{type(value).__name__} that cannot be shown>"


def as_literal(value: Any, limit: int) -> str:
    """Show a value inside a call. Strings are quoted, so that the model cannot mistake them for the plan."""
    text = clip(as_text(value), limit)
    return json.dumps(text, ensure_ascii=False) if isinstance(value, str) else text


def as_arguments(args: Sequence[Any], kwargs: Mapping[str, Any], limit: int) -> str:
    keywords = [f"{name}={as_literal(value, limit)}" for name, value in kwargs.items()]
    return ", ".join([as_literal(value, limit) for value in args] + keywords)


def fields_of(value: Any) -> Any:
    """Return an object to index for `y1.price`, `y1["price"]` or `y1[0]`, or None if the value has no fields.

    A plan can reach only data. It cannot reach methods, properties, private attributes, or fields that are
    declared with `repr=False`.
    """
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):  # Many tools return their records as JSON.
            return json.loads(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(enumerate(value, -len(value))) | dict(enumerate(value)) | value._asdict()  # type: ignore[attr-defined]
    if callable(value) or isinstance(value, ModuleType):
        return None
    if isinstance(value, Mapping | list | tuple) or all(hasattr(value, it) for it in ("keys", "__getitem__")):
        return value
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.repr]
    elif isinstance(declared := getattr(type(value), "model_fields", None), dict):
        names = [name for name, field in declared.items() if field.repr]
    else:
        names = list(getattr(value, "__dict__", ()))
    return {name: getattr(value, name) for name in names if not name.startswith("_")} or None


def field(value: Any, key: Any) -> Any:
    """Return one field or item, or raise `LookupError`."""
    try:
        return fields_of(value)[key]
    except TypeError:
        raise LookupError(key) from None
