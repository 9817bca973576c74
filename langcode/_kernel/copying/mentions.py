"""The names that code has mentioned since they were last asked for.

Code can change a variable that nothing else refers to only by mentioning its name, or by looking into the
namespace as a whole. So this listens wherever code enters the kernel: cells, queries and langcode's own calls.
"""

from __future__ import annotations

import contextlib
import gc
import json
import re
import sys
import traceback
import unicodedata
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

EVERYTHING = "globals"
"""Mentioning this counts as mentioning every variable."""
# fmt: off
REFLECTIVE = frozenset({
    EVERYTHING, "locals", "vars", "eval", "exec", "get_ipython", "user_ns", "__main__", "modules", "__globals__",
    "f_globals", "f_locals", "getargvalues", "get_objects", "get_referrers", "__subclasses__", "ctypes",
    "last_value", "last_exc", "last_traceback",
})
# fmt: on
_PACKAGE = __name__.partition(".")[0]
_READERS = ("copying.", "changes.")
"""Modules whose arguments name variables that they do not change."""
_CHANGES_ANY = "shell.seeding"
"""A module that changes variables without naming them."""
_RUN_ONCE = ("<module>", "<listcomp>", "<setcomp>", "<dictcomp>")
"""Code that a traceback may keep alive, but that nothing can call again."""
_WORD = re.compile(r"[^\W\d]\w*")


def nested_code(code: CodeType) -> list[CodeType]:
    """The code of the functions, classes and comprehensions that are written directly in this code."""
    return [constant for constant in code.co_consts if type(constant) is CodeType]


def all_code(code: CodeType) -> Iterator[CodeType]:
    """This code, and all that is nested in it at any depth."""
    yield code
    for inner in nested_code(code):
        yield from all_code(inner)


def names_in(code: CodeType) -> set[str]:
    """Words in strings count too, since libraries look variables up by them, as in `query("a > @limit")`."""
    words = set(words_in(code.co_consts))
    if "__name__" in code.co_names:
        words.discard("__main__")
    return words.union(code.co_names, *map(names_in, nested_code(code)))


def words_in(value: Any) -> Iterator[str]:
    """The words that could be names, in a string or in nested collections of strings."""
    if isinstance(value, str):
        yield from _WORD.findall(unicodedata.normalize("NFKC", value))
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from words_in(item)


class Mentions:
    """Listens to one shell.

    Attributes:
        names: What has been mentioned. Whoever acts on them clears them.
        code: By id, the code from cells that something still holds, and that can therefore still run.
        on_code: Each is called before a statement of a cell or a caller's expression runs, with its code, or
            with None for code that could not be heard.
        on_expressions: Each is called before a request's expressions are evaluated. ipykernel does that last in
            every request that succeeds, and langcode's own calls are such expressions.
        on_request_end: Each is called after that.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._hears_this_query = False
        self.names = {EVERYTHING}
        self.code: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
        self.on_code: list[Callable[[CodeType | None], None]] = []
        self.on_expressions: list[Callable[[], None]] = []
        self.on_request_end: list[Callable[[], None]] = []
        loader: Any = sys.modules[_PACKAGE]
        loader.call = self._before(loader.call, self._hear_call)

    def listen(self) -> None:
        """Call this once in a query. Whoever wrapped the shell's methods earlier may have unwrapped them."""
        if not self._hears_this_query:
            self._hear_cell()
            self._shell.run_code = self._before(self._shell.run_code, self._hear_cell)
            evaluate = self._shell.user_expressions
            self._shell.user_expressions = lambda expressions: self._evaluate(evaluate, expressions)

    def remember(self, code: CodeType) -> None:
        """Note code that runs in the namespace."""
        self.code.update({id(each): each for each in all_code(code) if each.co_name not in _RUN_ONCE})

    def find_functions(self) -> None:
        """Search the heap for functions that were defined unheard: before listening began, or by `exec`."""
        this_query = {id(frame.f_code) for frame, _ in traceback.walk_stack(sys._getframe())}
        for each in gc.get_objects():
            is_from_cell = type(each) is FunctionType and each.__globals__ is self._shell.user_ns
            if is_from_cell and id(each.__code__) not in this_query:
                self.remember(each.__code__)

    @staticmethod
    def _before(function: Callable[..., Any], hear: Callable[..., None]) -> Callable[..., Any]:
        def heard(*args: Any, **kwargs: Any) -> Any:
            hear(*args)
            return function(*args, **kwargs)

        return heard

    def _hear_cell(self, code: Any = None, *_: object) -> None:
        if type(code) is CodeType:
            self.names |= names_in(code)
            self.remember(code)
        else:
            code = None
            self.names.add(EVERYTHING)
        for hear in self.on_code:
            hear(code)

    def _hear_call(self, namespace: object, module: str, function: str, request: str) -> None:
        if module == _CHANGES_ANY:
            self.names.add(EVERYTHING)
        elif not module.startswith(_READERS):
            given = json.loads(request)
            self.names.update(words_in([given["args"], given["kwargs"]]))

    def _evaluate(self, evaluate: Callable[[Any], Any], expressions: dict[str, str]) -> Any:
        for hear in self.on_expressions:
            hear()
        for expression in expressions.values():
            if _PACKAGE not in expression:
                with contextlib.suppress(SyntaxError, ValueError):
                    self._hear_cell(compile(expression.strip(), "<expression>", "eval", dont_inherit=True))
        self._hears_this_query = True
        try:
            return evaluate(expressions)
        finally:
            self._hears_this_query = False
            for hear in self.on_request_end:
                hear()
