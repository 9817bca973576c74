"""The one way for the host to call a function of `langcode._kernel` in a running kernel.

    names = await kernels.call(KernelCall(kernel_side.databases.servers.named, code=code))

mypy checks the function's name, arguments and result. Arguments and results travel as JSON, so a tuple arrives as a
list. A kernel that runs untrusted code can answer anything, so callers still check what they get.

- A function whose first parameter is called `namespace` is given the cells' variables there.
- Bytes can go in an argument called `chunk`, and can come back in a result of the form `(value, bytes)`.
- If the function raises an exception, the call raises `KernelCallError`.

`QuickCalls` lets several calls share one request.

The kernel may be on another machine, without langcode. So it is sent the modules that it lacks
(`_support/kernel_modules.py`). `_kernel/loader.py` receives them, and `_kernel/answering.py` makes the call.
"""

from __future__ import annotations

import base64
import copy
import errno
import functools
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, cast, overload

from langcode._support import kernel_modules
from langcode.errors import EvaluationError, KernelError, NoAnswerError

if TYPE_CHECKING:
    # Every module that the host calls.
    import langcode._kernel.changes.variables
    import langcode._kernel.copying.preparing
    import langcode._kernel.copying.restoring
    import langcode._kernel.copying.taking
    import langcode._kernel.databases.servers
    import langcode._kernel.files.audit_hook
    import langcode._kernel.files.reopening
    import langcode._kernel.files.scan_evidence
    import langcode._kernel.files.scan_requests
    import langcode._kernel.files.uncovered
    import langcode._kernel.frameworks.steps
    import langcode._kernel.frameworks.subprocesses
    import langcode._kernel.importing
    import langcode._kernel.inspecting.answer
    import langcode._kernel.inspecting.cell
    import langcode._kernel.inspecting.hints
    import langcode._kernel.inspecting.imports
    import langcode._kernel.inspecting.survey
    import langcode._kernel.shell.asking
    import langcode._kernel.shell.interactive
    import langcode._kernel.shell.seeding
    import langcode._kernel.shell.stock
    import langcode._kernel.shell.widgets
    import langcode._kernel.testing.steps
    import langcode._kernel.transfer.file_access
    import langcode._kernel.transfer.namespace
    import langcode._kernel.transfer.packages
    import langcode._kernel.transfer.proxies
    import langcode._kernel.transfer.setup_variables
    import langcode._kernel.transfer.summaries  # noqa: F401
    from langcode import _kernel as kernel_side
else:

    class _DottedName:
        """Stands for `langcode._kernel` at run time, so that the host imports none of the code that it calls.

        Importing it all would take about 70 ms, and some of it needs IPython or Linux.
        """

        def __init__(self, *parts):
            self._parts = parts

        def __getattr__(self, name):
            return _DottedName(*self._parts, name)

        def __str__(self):
            return ".".join(self._parts)

    kernel_side = _DottedName()

__all__ = ["KernelCall", "KernelCallError", "QuickCalls", "Route", "kernel_side"]

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Caller = Callable[["KernelCall[Any]"], Awaitable[Any]]
_Key = tuple[str, str, str]

_REASON_CHARS = 2_000
_ERROR_NUMBERS = {name: number for number, name in errno.errorcode.items()}


class KernelCallError(EvaluationError):
    """A kernel-side function raised an exception.

    Attributes:
        reason: The exception in words that can follow "Cannot read the file:".
        errno: For an `OSError`, its number on the host's system. Otherwise None.
    """

    reason: str
    errno: int | None


class Route:
    """How a call's chunk of bytes travels. This route, base64 inside the JSON, works with any kernel.

    `jupyter/_workspace/transfer.py` has faster ones.
    """

    def __init__(self) -> None:
        self.description = {"by": "text"}
        self.buffers: list[bytes] = []
        """The binary buffers of the request, and afterwards those of its answer."""

    def send(self, chunk: bytes) -> str:
        """Make the chunk available to the kernel, and return the text that stands for it in the request."""
        return base64.b64encode(chunk).decode()

    def receive(self, text: str) -> bytes:
        """Return the chunk that this text in an answer stands for."""
        return base64.b64decode(text)

    def close(self) -> None:
        """Free what the route holds."""


class _TakesNamespace(Protocol[P, T_co]):
    def __call__(self, namespace: dict[str, Any], *args: P.args, **kwargs: P.kwargs) -> T_co: ...


class KernelCall(Generic[T_co]):
    """A function from `kernel_side` with its arguments, which has not run yet."""

    @overload
    def __init__(
        self: KernelCall[T], function: _TakesNamespace[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...

    @overload
    def __init__(
        self: KernelCall[T], function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...

    def __init__(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        self._module, _, self._function = str(function).rpartition(".")
        self._chunk: bytes | None = kwargs.pop("chunk", None)
        self._args, self._kwargs = args, kwargs
        self._modules = [self._module]
        self._others: Sequence[KernelCall[Any]] = ()
        """The calls that go along with this one. `_answers` gets what the kernel says to each."""
        self._answers: dict[_Key, Any] = {}

    @staticmethod
    def importing(modules: Iterable[object]) -> KernelCall[None]:
        """A call that only imports these modules of `kernel_side`, so that a checkpoint taken after it has them."""
        names = sorted(set(map(str, modules)))
        call = KernelCall(kernel_side.importing.import_modules, names)
        call._modules += names
        return call

    async def run(
        self, evaluate: Callable[[str], Awaitable[Any]], route: Route | None = None, *, is_first: bool = False
    ) -> T_co:
        """Make the call, and return the function's result.

        Args:
            evaluate: Evaluates a Python expression in the kernel, as `AsyncJupyter.evaluate` does.
            route: How chunks of bytes travel. Default: in base64.
            is_first: Send the module's source at once, without first asking whether the kernel has it.

        Raises:
            KernelCallError: If the function raised an exception.
            KernelError: If the kernel did not answer, or its answer has the wrong shape.
        """
        route = route or Route()
        calls = [self._request(route), *(each._key for each in self._others)]
        modules = sorted({module for each in (self, *self._others) for module in each._modules})
        answers = await kernel_modules.ask(evaluate, modules, calls, is_first=is_first)
        first, *others = answers if isinstance(answers, list) and answers else [None]
        self._answers.update(zip(calls[1:], others, strict=False))
        return self._result(first, route)

    def _result(self, answer: object, route: Route) -> T_co:
        match answer:
            case {"value": value, "chunk": str(text)}:
                return cast(T_co, (value, route.receive(text)))
            case {"value": value}:
                return cast(T_co, value)
            case {
                "error": {"name": str(name), "message": str(message), "reason": str(reason), "errno": code}
            }:
                error = KernelCallError(name, message)
                error.reason = reason[:_REASON_CHARS]
                error.errno = _ERROR_NUMBERS.get(str(code), errno.EIO) if code else None
                raise error
        raise KernelError(f"The kernel's answer to langcode's call of {self._function} is malformed.")

    def as_cell(self) -> str:
        """The code of a cell that makes the call, so that its output streams. An exception fails the cell."""
        calls = [self._request(Route(), raises=True)]
        return f"{kernel_modules.with_sources(self._modules, calls)} and None"

    @functools.cached_property
    def _key(self) -> _Key:
        """Equal for calls of one function with the same arguments."""
        return self._request(Route())

    def _request(self, route: Route, *, raises: bool = False) -> _Key:
        """The call as the kernel's loader takes it: the module, the function, and the rest in JSON."""
        request = {
            "args": self._args,
            "kwargs": self._kwargs,
            "chunk": None if self._chunk is None else route.send(self._chunk),
            "route": route.description,
            "raises": raises,
        }
        return self._module, self._function, json.dumps(request)


class QuickCalls:
    """Calls that will be needed soon. They go along with the next call, so that one request answers them all.

    The request has the time limit of the call that they go along with, so they must take next to no time. A
    function that is quick only in some cases says in which, with `alone_unless` from `_kernel/answering.py`.

    The kernel answers in order, and stops at the first that is not quick. A call that got no answer, for whatever
    reason, makes its own request when it is needed. Drop this object once code has run that may change the answers.

    Attributes:
        state_lost: Whether the kernel lost its variables during a request.
    """

    def __init__(self, calls: Iterable[KernelCall[Any]] = ()) -> None:
        self._waiting = {call._key: call for call in calls}
        self._answers: dict[_Key, Any] = {}
        self.state_lost = False

    async def call(self, caller: Caller, call: KernelCall[T]) -> T:
        """Return the call's result. Unless the kernel has answered it already, `caller` makes the request."""
        if call._key in self._answers:
            return call._result(self._answers.pop(call._key), Route())
        self._waiting.pop(call._key, None)
        joined = copy.copy(call)
        joined._others, joined._answers, self._waiting = list(self._waiting.values()), self._answers, {}
        try:
            return cast(T, await caller(joined))
        except NoAnswerError as error:
            self.state_lost |= error.state_lost
            raise
