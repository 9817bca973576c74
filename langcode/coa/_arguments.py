"""Works out the arguments of a call in a plan, such as `y1.price * 2, unit="kg"`.

The model wrote them, so they are never compiled or run. They are parsed into a syntax tree, checked against a
short list of allowed forms, and evaluated by walking the tree. The message of each `PlanError` is sent to the
model, so that it can correct its plan.
"""

from __future__ import annotations

import ast
import inspect
import operator
import re
from collections.abc import Callable, Container, Mapping
from itertools import chain, repeat
from numbers import Number
from typing import Any

from langcode._support.text import clip
from langcode.coa._placeholders import NUMBERED, as_literal, as_text, field, fields_of, fill, mentions
from langcode.errors import PlanError

MAX_SOURCE_CHARS = 100_000
MAX_NESTING = 100
MAX_TEXT_CHARS = 10_000_000
MAX_INTEGER_BITS = 10_000

_JSON_NAMES = {"true": True, "false": False, "null": None}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_STRING = (
    r"(?P<prefix>\b[rRbBfFuU]{1,2})?"
    r"""(?P<quote>"{3}|'{3}|"|')(?P<body>(?:\\.|(?!(?P=quote))[^\\])*+)(?P=quote)"""
)
_STRINGS = re.compile(_STRING, re.DOTALL)
_STRINGS_AND_NAMES = re.compile(rf"{_STRING}|(?P<name>\b\w++)(?!\s*=)", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:([\n\\'"abfnrtv]|[0-3]?[0-7]{1,2}(?![0-7])|x\w\w|u\w{4}|U0\w{7}|N\{)|(/))?""")
_THOUSANDS = re.compile(r"(?<![\w.,])\d{1,3}(?:,\d{3})++(?!\d)|\d,0\d\d")
_ALLOWED = "Arguments are literals, placeholders, their fields, and + - * / // % ** on them."
# Placeholders are not filled in inside raw strings, so we must recognise those in the syntax tree. `ast`
# forgets an `r` prefix but keeps a `u` prefix, so raw strings are rewritten with `u` before parsing.
_RAW = "u"


class Arguments:
    """The parsed and checked arguments of one call.

    Args:
        source: The text between the call's parentheses.
        defined: The placeholders that the plan has defined so far.
    """

    def __init__(self, source: str, defined: Container[str]) -> None:
        call = _parse(source)
        self._positional = call.args
        self._keywords = {each.arg or "": each.value for each in call.keywords}
        if "" in self._keywords or len(self._keywords) < len(call.keywords):
            raise PlanError("Give each keyword argument once, by its name.")
        self.needs: dict[str, bool] = {}
        """The placeholders that the arguments use, in order. The value is True if one is only inside strings."""
        for node in chain(self._positional, self._keywords.values()):
            self._check(node, defined, 0)

    def evaluate(
        self, values: Mapping[str, Any], signature: inspect.Signature, fill_strings: bool = True
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and keyword arguments for the tool.

        Args:
            values: The value of each placeholder in `needs`.
            signature: The tool's signature.
            fill_strings: Whether to replace placeholders inside strings too.
        """
        evaluator = _Evaluator(values, values if fill_strings else {})

        def argument(name: str, node: ast.expr) -> Any:
            value, parameter = evaluator.visit(node), signature.parameters.get(name)
            quoted = isinstance(node, ast.Constant) and isinstance(node.value, str)
            # A string that is only a placeholder, such as "y1", gives the result itself. Convert it to text
            # if the parameter is annotated as `str`.
            return as_text(value) if quoted and parameter and parameter.annotation is str else value

        args = tuple(map(argument, chain(signature.parameters, repeat("")), self._positional))
        return args, {name: argument(name, node) for name, node in self._keywords.items()}

    def _check(self, node: ast.expr, defined: Container[str], depth: int) -> None:
        """Raise `PlanError` if the expression is not allowed, and add its placeholders to `needs`."""
        if depth > MAX_NESTING:
            raise PlanError(f"The arguments nest more than {MAX_NESTING} deep.")
        children: list[Any] = []
        match node:
            case ast.Constant(value=str(text)) if node.kind != _RAW:
                for name in mentions(text, defined):
                    self.needs.setdefault(name, True)
            case ast.Name(id=name) if name not in _JSON_NAMES:
                self.needs[name] = False
            case ast.Constant() | ast.Name():
                pass
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                children = items
            case ast.Dict() if None not in node.keys:
                children = [*node.keys, *node.values]
            case ast.UnaryOp() if type(node.op) in _OPERATORS:
                children = [node.operand]
            case ast.BinOp() if type(node.op) in _OPERATORS:
                children = [node.left, node.right]
            case ast.Subscript():
                children = [node.value, node.slice]
            case ast.Attribute() if not node.attr.startswith("_"):
                children = [node.value]
            case ast.JoinedStr():
                children = [
                    part.value if isinstance(part, ast.FormattedValue) and not part.format_spec else part
                    for part in node.values
                ]
            case ast.Call():
                raise PlanError("Calls cannot nest. Make the inner one a [FUNC ...] and use its placeholder.")
            case _:
                raise PlanError(f"{clip(ast.unparse(node), 80)} is not allowed. {_ALLOWED}")
        for child in children:
            self._check(child, defined, depth + 1)


def read_arguments(source: str, defined: Container[str]) -> Arguments:
    try:
        return Arguments(source, defined)
    except (RecursionError, MemoryError):  # Python's parser raises MemoryError when its stack is full.
        raise PlanError(f"The arguments nest more than {MAX_NESTING} deep.") from None


def show_arguments(source: str, values: Mapping[str, Any], limit: int) -> str:
    """Return the arguments as written, with each placeholder replaced by its value, cut to `limit` characters."""

    def inside_quotes(value: Any) -> str:
        return as_literal(as_text(value), limit)[1:-1]

    def replace(match: re.Match[str]) -> str:
        if name := match["name"]:
            return as_literal(values[name], limit) if name in values else name
        return match[0] if "r" in (match["prefix"] or "").lower() else fill(match[0], values, inside_quotes)

    return _STRINGS_AND_NAMES.sub(replace, source)


def _parse(source: str) -> ast.Call:
    if len(source) > MAX_SOURCE_CHARS:
        raise PlanError(f"The arguments are longer than {MAX_SOURCE_CHARS:,} characters.")
    _refuse_misreadings(_STRINGS.sub('""', source))
    try:
        call = ast.parse(f"f({_STRINGS.sub(_as_python, source)}\n)", mode="eval").body
    except (SyntaxError, ValueError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise PlanError(
            f"The arguments cannot be read ({reason}). Put text in quotes, and write numbers without units."
        ) from None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise PlanError("Each [FUNC ...] holds one call and nothing else.")
    return call


def _refuse_misreadings(code: str) -> None:
    """Refuse text that is valid Python but probably means something else, such as `1,000` or `#3`."""
    if "#" in code:
        raise PlanError("A # is allowed only inside quotes.")
    # `max(100,200)` is read as two numbers. It is ambiguous only if other commas are followed by a space, as
    # in `add(1,200, 5)`, or if a group starts with a zero, as in `1,000`.
    spaced = ", " in code
    for match in _THOUSANDS.finditer(code):
        if spaced or ",0" in match[0]:
            raise PlanError(
                f"{match[0]} is ambiguous. Write numbers without thousands separators, "
                "and put a space after each comma between arguments."
            )


def _as_python(match: re.Match[str]) -> str:
    """Rewrite a string literal so that Python reads it as the model meant it.

    JSON's escaped slash becomes a slash. An unknown escape keeps its backslash, without Python's warning.
    """
    prefix, quote, body = (match["prefix"] or "").lower(), match["quote"], match["body"]
    if prefix == "r":
        return _RAW + repr(body)
    if "r" not in prefix:
        body = _ESCAPE.sub(lambda escape: escape[0] if escape[1] else escape[2] or r"\\", body)
    return f"{prefix.replace(_RAW, '')}{quote}{body}{quote}"


class _Evaluator:
    """Evaluates a tree that `Arguments` has checked, and limits how much text the arguments may grow to."""

    def __init__(self, values: Mapping[str, Any], in_strings: Mapping[str, Any]) -> None:
        self._values = values
        self._in_strings = in_strings
        self._chars_left = MAX_TEXT_CHARS

    def visit(self, node: Any) -> Any:
        match node:
            case ast.Constant(value=str(text)):
                return text if node.kind == _RAW else self._string(text)
            case ast.Constant():
                return node.value
            case ast.Name(id=name):
                return _JSON_NAMES[name] if name in _JSON_NAMES else self._values[name]
            case ast.List():
                return list(map(self.visit, node.elts))
            case ast.Tuple():
                return tuple(map(self.visit, node.elts))
            case ast.Set(elts=[ast.Name(id=name)]) if name in self._values:
                return self._values[name]  # The model wrote {y1} as it would in a string, and means no set.
            case ast.Set():
                return set(map(self.visit, node.elts))
            case ast.Dict():
                return dict(zip(map(self.visit, node.keys), map(self.visit, node.values), strict=True))
            case ast.JoinedStr():
                return "".join(self._text(self.visit(part)) for part in node.values)
            case ast.FormattedValue():
                return self.visit(node.value)
            case ast.Subscript():
                return _item(self.visit(node.value), self.visit(node.slice))
            case ast.Attribute():
                return _item(self.visit(node.value), node.attr)
            case ast.UnaryOp():
                return _calculate(node.op, self.visit(node.operand))
        left, right = self.visit(node.left), self.visit(node.right)
        if isinstance(node.op, ast.Add) and isinstance(left, str) and isinstance(right, str):
            return left + self._text(right)
        return _calculate(node.op, left, right)

    def _string(self, text: str) -> Any:
        if text in self._in_strings and NUMBERED.fullmatch(text):
            return self._in_strings[text]
        # JSON writes a character above U+FFFF as two escapes. Python keeps them as two, so join them.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return fill(text, self._in_strings, self._text)

    def _text(self, value: Any) -> str:
        text = as_text(value)
        self._chars_left -= len(text)
        if self._chars_left < 0:
            raise PlanError(f"The arguments come to more than {MAX_TEXT_CHARS:,} characters.")
        return text


def _item(whole: Any, key: Any) -> Any:
    try:
        return field(whole, key)
    except LookupError:
        fields = fields_of(whole)
    problem = f"There is no item {as_literal(key, 80)} in {as_literal(whole, 200)}."
    if isinstance(fields, Mapping):
        problem += f" Its fields are: {clip(', '.join(map(as_text, fields)), 200)}."
    raise PlanError(problem)


def _calculate(operation: ast.AST, *operands: Any) -> Any:
    for operand in operands:
        if not isinstance(operand, Number):
            raise PlanError(f"Arithmetic needs numbers, and {as_literal(operand, 80)} is not one.")
    too_large = PlanError(f"The arithmetic gives a number of more than {MAX_INTEGER_BITS:,} bits.")
    if isinstance(operation, ast.Pow):
        base, exponent = operands
        if isinstance(exponent, int) and (_bits(base) - 1) * abs(exponent) > MAX_INTEGER_BITS:
            raise too_large
    result = _OPERATORS[type(operation)](*operands)
    if _bits(result) > MAX_INTEGER_BITS:
        raise too_large
    return result


def _bits(number: Any) -> int:
    """Return the size in bits of an integer or a fraction. Other numbers have a fixed size, and give 0."""
    return max(int(getattr(number, part, 0)).bit_length() for part in ("numerator", "denominator"))
