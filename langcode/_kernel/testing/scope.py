"""The namespace that tests run in. They can read the kernel's current variables, but add none to them."""

from __future__ import annotations
import __future__

import ast
import builtins
import inspect
import linecache
from types import ModuleType
from typing import Any

from ..inspecting import asserts

MODULE_NAME = "__tests__"
YIELDS = "a test that yields is never run"


class Scope(dict[str, Any]):
    """The tests' globals. A name that the tests do not define is looked up in the kernel's variables.

    Its keys are only what the tests define, so test functions in the solution are not collected.

    Args:
        namespace: The kernel's variables.
        candidate: The name of the solution's function that HumanEval's `check(candidate)` is to test.
    """

    def __init__(self, namespace: dict[str, Any], candidate: str | None) -> None:
        super().__init__(
            __name__=MODULE_NAME, __builtins__=_Builtins(namespace), __candidate__=self._candidate
        )
        self.user_ns = namespace
        self._candidate_name = candidate
        self._flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self._count = 0

    def __missing__(self, name: str) -> Any:
        return self.user_ns[name]

    def run(self, source: str) -> None:
        """Run some of the tests' statements, with their asserts rewritten to keep their values."""
        self._count += 1
        filename = f"<test {self._count}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        tree = ast.fix_missing_locations(_KeepValues().visit(ast.parse(source)))
        code = compile(tree, filename, "exec", self._flags, dont_inherit=True, optimize=0)
        self._flags |= code.co_flags & __future__.annotations.compiler_flag
        self.forget_values()
        complete(eval(code, self))

    def forget_values(self) -> None:
        """Drop the values that a failed assert at the top level kept."""
        asserts.tidy(self)
        asserts.tidy({})  # `tidy` keeps the values that it removed until its next call.

    def as_module(self) -> ModuleType:
        """A module whose attributes are this scope's names, for pytest and `sys.modules`."""
        scope = self

        class TestModule(ModuleType):
            __dict__ = property(lambda _: scope)

            def __getattr__(self, name: str) -> Any:
                if name not in scope:
                    raise AttributeError(name)
                return scope[name]

            def __setattr__(self, name: str, value: Any) -> None:
                scope[name] = value

            def __delattr__(self, name: str) -> None:
                del scope[name]

        return TestModule(MODULE_NAME)

    def _candidate(self) -> Any:
        if self._candidate_name not in self.user_ns:
            raise NameError("the solution defines no function for check(candidate) to test")
        return self.user_ns[self._candidate_name or ""]


class _Builtins(dict[str, Any]):
    """The tests' builtins, extended with the kernel's variables.

    Class bodies, and the conditions that `skipif` evaluates from strings, bypass `Scope.__missing__`. They do
    look in the builtins.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(vars(builtins))
        self._user_ns = namespace

    def __getitem__(self, name: str) -> Any:
        return self._user_ns[name] if name in self._user_ns else vars(builtins)[name]


class _KeepValues(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> Any:
        return asserts.keeping_values(node)


def complete(returned: object) -> None:
    """Take what a test function returned. Run it if it is a coroutine, and raise `TypeError` if it is a generator.

    Calling an async or generator function runs none of its body, so such a test would otherwise always pass.
    """
    if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
        raise TypeError(YIELDS)
    if inspect.iscoroutine(returned):
        import asyncio

        asyncio.run(returned)
