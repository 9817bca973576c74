"""Stand-ins for the host's functions. `workspace/_calls.py` is the other side.

A call is a series of input requests, since only the stdin channel is answered in the middle of a cell.
"""

from __future__ import annotations

import ast
import base64
import builtins
import contextlib
import functools
import inspect
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import codec, unpacking
from .wire import CALL_TAG, Refusal, Verbatim, chunks

_POLL_MILLISECONDS = 50


class _Line:
    """The way to the host, which is open while one of its cells or queries runs."""

    def __init__(self, shell: Any) -> None:
        self._kernel = shell.kernel
        self._request: dict[str, Any] = {}
        self._source: str | None = None
        self._is_open = False
        shell.events.register("pre_run_cell", lambda info: self._open(info.raw_cell))
        shell.events.register("post_run_cell", lambda result: self._close(result and result.info.raw_cell))
        shell.user_expressions = functools.partial(self._evaluate, shell.user_expressions)

    def _evaluate(self, evaluate: Callable[[Any], Any], expressions: Any) -> Any:
        """An agent's tests run in queries, for which IPython has no event."""
        self._open(None)
        try:
            return evaluate(expressions)
        finally:
            self._close(None)

    def _open(self, source: str | None) -> None:
        request = self._kernel.get_parent("shell")
        if request["header"]["msg_id"] == self._request.get(
            "msg_id"
        ):  # As for a magic's cell within the cell.
            return
        self._request, self._ident = request["header"], self._kernel._parent_ident["shell"]
        self._source, self._pid, self._lock = source, os.getpid(), threading.Lock()
        self._is_open = "langcode" in request["metadata"] and bool(request["content"].get("allow_stdin"))

    def _close(self, source: str | None) -> None:
        if source in (None, self._source):
            self._is_open = False

    @contextlib.contextmanager
    def reserved(self, name: str) -> Iterator[Callable[..., dict[str, Any]]]:
        """Give a function that asks the host. Threads take turns, since the socket is not safe to share."""
        request = self._request

        def check() -> None:
            if not self._is_open or request is not self._request or os.getpid() != self._pid:
                raise RuntimeError(
                    f"{name}() runs on the host, and can be called only while a cell of the session that "
                    "exposed it is running, and not from a child process."
                )

        check()
        with self._lock:
            yield lambda **fields: self._ask(fields, check)

    def _ask(self, fields: dict[str, Any], check: Callable[[], None]) -> dict[str, Any]:
        session, socket = self._kernel.session, self._kernel.stdin_socket
        ticket = os.urandom(8).hex()
        content = {"prompt": f"{CALL_TAG}{ticket} {json.dumps(fields)}", "password": False}
        check()
        with _uninterrupted():
            session.send(socket, "input_request", content, self._request, ident=self._ident)
        while True:
            check()
            if socket.poll(_POLL_MILLISECONDS):
                check()
                with _uninterrupted():
                    _, reply = session.recv(socket)
                answered, _, text = (reply["content"]["value"] if reply else "").partition(" ")
                if answered == ticket:  # Any other is for a call that was interrupted.
                    return dict(json.loads(text))
                if answered == "\x04":
                    raise RuntimeError("The session that is running this cell has exposed no functions.")


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """An interrupt between the frames of a message would garble the next one too, so it waits."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            signal.raise_signal(signal.SIGINT)


_line: _Line | None = None
_defined: dict[str, tuple[str, Callable[..., Any]]] = {}
"""By name: the id of the host's function, and its stand-in."""


def define(functions: list[dict[str, Any]], arrow: bool) -> None:
    """A restored kernel has some already, and its cells may since have used their names for other things."""
    global _line
    shell = sys.modules["IPython"].get_ipython()
    if _line is None:
        _line = _Line(shell)
        shell.events.register("pre_run_cell", lambda _: _put_back(shell))
    for function in functions:
        name = function["name"]
        if name not in _defined or _defined[name][0] != function["id"]:
            _defined[name] = function["id"], _stand_in(_line, function, arrow)
            shell.push({name: _defined[name][1]}, interactive=False)


def _put_back(shell: Any) -> None:
    """After `del` or `%reset`."""
    for name, (_, stand_in) in _defined.items():
        if name not in shell.user_ns:
            shell.push({name: stand_in}, interactive=False)


def _stand_in(line: _Line, function: dict[str, Any], arrow: bool) -> Callable[..., Any]:
    name = function["name"]

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            message = codec.encode((args, kwargs), arrow=arrow)
        except Refusal as refusal:
            raise TypeError(f"An argument of {name}() cannot leave the kernel: {refusal}.") from None
        with line.reserved(name) as ask:
            for number, (chunk, more) in enumerate(chunks(message)):
                text = base64.b64encode(chunk).decode()
                answer = ask(step="argue" if more else "call", name=name, first=not number, text=text)
                if "error" in answer:
                    raise _rebuild(**answer["error"])
            try:
                return _collect(ask, answer)
            except Refusal as refusal:
                with contextlib.suppress(Refusal):
                    return _collect(ask, ask(step="as data"))
                raise TypeError(f"The result of {name}() cannot reach the kernel: {refusal}.") from None

    call.__name__ = call.__qualname__ = name
    call.__module__, call.__doc__ = "__main__", function["doc"] or None
    parameters = [
        inspect.Parameter(name, kind, default=_default(default), annotation=_annotation(annotation))
        for name, kind, default, annotation in function["parameters"]
    ]
    signature = inspect.Signature(parameters, return_annotation=_annotation(function["returns"]))
    call.__signature__ = signature  # type: ignore[attr-defined]
    annotations = {each.name: each.annotation for each in parameters} | {
        "return": signature.return_annotation
    }
    call.__annotations__ = {key: value for key, value in annotations.items() if value is not signature.empty}
    return call


def _collect(ask: Callable[..., dict[str, Any]], answer: dict[str, Any]) -> Any:
    message = bytearray()
    while "error" not in answer:
        message += base64.b64decode(answer["text"])
        if not answer["more"]:
            return unpacking.unpack(message, answer["form"])
        answer = ask(step="more")
    raise Refusal(answer["error"]["message"])


def _default(text: str | None) -> Any:
    try:
        return inspect.Parameter.empty if text is None else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return Verbatim(text)


def _annotation(text: str | None) -> Any:
    return inspect.Parameter.empty if text is None else getattr(builtins, text, Verbatim(text))


def _rebuild(lineage: list[list[str]], message: str, args: list[Any]) -> BaseException:
    """The host's exception, under its own name, as the nearest of its classes that this kernel has loaded."""
    for module, name in lineage:
        known = getattr(sys.modules.get(module), name, None)
        if not (isinstance(known, type) and issubclass(known, Exception)):
            continue
        with contextlib.suppress(Exception):
            if [module, name] == lineage[0] and str(error := known(*args)) == message:
                return error
        with contextlib.suppress(Exception):
            members = {"__str__": lambda _: message, "__module__": "builtins"}
            kind: type[Exception] = type(lineage[0][1], (known,), members)
            error = kind.__new__(kind, *args)  # Its `__init__` may want other arguments.
            error.args = tuple(args)
            return error
    return RuntimeError(f"{lineage[0][1]}: {message}")
