"""Records what runs in the kernel: the names that code mentions, and which client sent each cell.

Suppose that only the namespace refers to a variable's value. Then code can change the value only by mentioning
the variable's name, or by reading the whole namespace, as `globals()` does. So `CodeListener` collects the names
in all code that enters the kernel, and `groups.py` skips the variables that were not mentioned.

`ClientLog` uses the same hooks to keep a restore from undoing the cells of someone who shares the kernel.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import sys
import traceback
import uuid
import weakref
from collections.abc import Callable
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any

from ..introspection import listed_variables
from ..reachability import EVERYTHING, all_code, has_inert_arguments, names_in, words_in
from ..shell.seeding import reseed
from ..transfer.wire import Refusal

_PACKAGE = __name__.partition(".")[0]
_RUN_ONCE = ("<module>", "<listcomp>", "<setcomp>", "<dictcomp>")
"""The names of code objects that cannot be called again, although a traceback may keep them alive."""


class CodeListener:
    """Hooks into an IPython shell, and records the names in cells, expressions and langcode's own calls.

    Attributes:
        names: The names that have been mentioned. `VariableGroups.current` resets them once it has used them.
        live_code: The code objects from cells that still exist and so can still run, by id.
        on_code: Callbacks that run before each statement of a cell, and before each expression that a client asks
            for. They get the code object, or None if unknown code may have run.
        on_expressions: Callbacks that run before the `user_expressions` of a request are evaluated. ipykernel
            evaluates them at the end of every request that succeeds, and langcode's own calls are such
            expressions.
        on_request_end: Callbacks that run after those expressions have been evaluated.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._request_is_hooked = False
        self.names = {EVERYTHING}
        self.live_code: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
        self.on_code: list[Callable[[CodeType | None], None]] = []
        self.on_expressions: list[Callable[[], None]] = []
        self.on_request_end: list[Callable[[], None]] = []
        loader: Any = sys.modules[_PACKAGE]
        loader.call = self._preceded_by(loader.call, self._record_call)

    def install_hooks(self) -> None:
        """Wrap the shell's methods that run code, unless the running request came through the wrappers.

        Call this once in a request. Another library that wrapped the same methods earlier removes our wrappers
        when it removes its own. Cells may then have run unrecorded, so every variable counts as mentioned.
        """
        if not self._request_is_hooked:
            self._record_code()
            self._shell.run_code = self._preceded_by(self._shell.run_code, self._record_code)
            evaluate = self._shell.user_expressions
            self._shell.user_expressions = lambda expressions: self._evaluate(evaluate, expressions)

    def track_code(self, code: CodeType) -> None:
        """Add code that uses the cells' namespace to `live_code`, with the functions that are nested in it."""
        self.live_code.update({id(each): each for each in all_code(code) if each.co_name not in _RUN_ONCE})

    def track_all_functions(self) -> None:
        """Search the heap for cells' functions that the hooks missed: those from before the hooks, or from `exec`."""
        running_now = {id(frame.f_code) for frame, _ in traceback.walk_stack(sys._getframe())}
        for each in gc.get_objects():
            is_from_cell = type(each) is FunctionType and each.__globals__ is self._shell.user_ns
            if is_from_cell and id(each.__code__) not in running_now:
                self.track_code(each.__code__)

    @staticmethod
    def _preceded_by(function: Callable[..., Any], callback: Callable[..., None]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            callback(*args)
            return function(*args, **kwargs)

        return wrapper

    def _record_code(self, code: Any = None, *_: object) -> None:
        if type(code) is CodeType:
            self.names |= names_in(code)
            self.track_code(code)
        else:
            code = None
            self.names.add(EVERYTHING)
        for callback in self.on_code:
            callback(code)

    def _record_call(self, namespace: object, module: str, function: str, request: str) -> None:
        """Count the words in the arguments of langcode's own call as mentions, since they may name variables."""
        try:
            called = getattr(import_module(f"{_PACKAGE}.{module}"), function)
        except Exception:  # The module has not been sent yet, or is broken. The call will not run either.
            return
        if called is reseed:  # `reseed` changes the variables' random generators without naming them.
            self.names.add(EVERYTHING)
        elif not has_inert_arguments(called):
            given = json.loads(request)
            self.names.update(words_in([given["args"], given["kwargs"]]))

    def _evaluate(self, evaluate: Callable[[Any], Any], expressions: dict[str, str]) -> Any:
        """Take the place of the shell's `user_expressions`, which is passed as `evaluate`."""
        for callback in self.on_expressions:
            callback()
        for expression in expressions.values():
            if _PACKAGE not in expression:
                with contextlib.suppress(SyntaxError, ValueError):
                    self._record_code(compile(expression.strip(), "<expression>", "eval", dont_inherit=True))
        self._request_is_hooked = True
        try:
            return evaluate(expressions)
        finally:
            self._request_is_hooked = False
            for callback in self.on_request_end:
                callback()


Lineage = dict[str, int]
"""The kernels that a copy's variables have lived in: for each kernel's random name, how many cells had run there."""


class ClientLog:
    """Counts a kernel's cells, and remembers the number of the latest cell that each client ran.

    A client is identified by the session id in its requests. A silent request, such as one from a notebook's
    variable inspector, counts as a cell only if it binds or deletes a variable.

    Attributes:
        inherited: The lineage of the copy that was last restored in this kernel.
    """

    def __init__(self, shell: Any, listener: CodeListener) -> None:
        self._shell, self._name, self._count = shell, uuid.uuid4().hex, 0
        self._latest: dict[object, int] = {}
        self._had_earlier_cells = shell.execution_count > 1
        self._request: tuple[object, dict[str, int]] | None = None
        self.inherited: Lineage = {}
        shell.events.register("pre_run_cell", lambda *_: self._count_cell(self._client()))
        listener.on_code.append(lambda _: self._begin_request())
        listener.on_expressions.append(self._begin_request)
        listener.on_request_end.append(self._end_request)
        # A forked kernel has a single client, which gets a new session id.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_clients)

    def lineage(self) -> Lineage:
        """Return the lineage for a copy that is taken now."""
        return {**self.inherited, self._name: self._count}

    def check(self, lineage: Lineage, is_attached: bool) -> None:
        """Raise `Refusal` if restoring the copy with this lineage might undo another client's cell.

        `is_attached` says that the kernel belongs to someone else, such as the user of a notebook.
        """
        since, asking = lineage.get(self._name, 0), self._client()
        if any(client != asking and number > since for client, number in self._latest.items()):
            raise Refusal(
                "someone else has run a cell in this kernel since the checkpoint, and it would be undone too"
            )
        if is_attached and self._had_earlier_cells and self._name not in lineage:
            raise Refusal(
                "this kernel has restarted since the checkpoint, and the cells that have run in it since may be "
                "someone else's"
            )

    def _client(self) -> object:
        return self._shell.kernel.get_parent("shell").get("header", {}).get("session")

    def _count_cell(self, client: object) -> None:
        self._count += 1
        self._latest[client] = self._count

    def _begin_request(self) -> None:
        if self._request is not None and self._request[0] != self._client():
            self._end_request()  # No hook runs at the end of a request that fails.
        if self._request is None and self._shell.kernel.get_parent("shell").get("content", {}).get("silent"):
            self._request = self._client(), self._bindings()

    def _end_request(self) -> None:
        request, self._request = self._request, None
        if request is not None and request[1] != self._bindings():
            self._count_cell(request[0])

    def _bindings(self) -> dict[str, int]:
        return {name: id(value) for name, value in listed_variables(self._shell.user_ns).items()}

    def _forget_clients(self) -> None:
        self._latest.clear()
        self._request = None
