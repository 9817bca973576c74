"""The proxies through which cells call the host's exposed functions.

`jupyter/_workspace/exposed_calls.py` is the host's side.

- `define` puts a proxy in the cells' namespace for each function, with the function's signature and docstring.
- A proxy sends its arguments over a `Channel`, as input requests like those of `input()`. Those are the only requests
  that a Jupyter client answers in the middle of a cell.
- `AwaitedCalls` rewrites cells so that a proxy can also be awaited.
"""

from __future__ import annotations

import ast
import asyncio
import base64
import builtins
import contextlib
import dataclasses
import functools
import inspect
import json
import os
import queue
import signal
import sys
import threading
import types
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import codec, unpacking
from .wire import CALL_TAG, MAX_CALLS, Refusal, Verbatim, chunks

_POLL_MILLISECONDS = 10
_TAKE_AWAITABLES = {"gather", "create_task", "ensure_future", "wait_for", "as_completed", "shield"}

_channels: CallChannels | None = None
_defined: dict[str, tuple[list[str], Any]] = {}
"""For each variable that `define` has set: the ids of the host's functions, and their proxy or module of proxies."""


def define(functions: dict[str, dict[str, Any]], withdrawn: list[str], arrow: bool) -> None:
    """Define a proxy for each function, and remove the `withdrawn` variables.

    A restored kernel has some proxies already. They are not defined again, since a cell may have reused their names.
    `arrow` says that the host has pyarrow.
    """
    global _channels
    shell = sys.modules["IPython"].get_ipython()
    if _channels is None:
        _channels = CallChannels(shell)
        shell.events.register("pre_run_cell", lambda _: _put_back(shell))
        shell.ast_transformers.append(AwaitedCalls(_defined))
    for variable in _defined.keys() & withdrawn:
        if shell.user_ns.get(variable) is _defined.pop(variable)[1]:
            del shell.user_ns[variable]
    groups: dict[str, list[str]] = {}
    for name in functions:
        groups.setdefault(name.partition(".")[0], []).append(name)
    for variable, names in groups.items():
        ids = [functions[name]["id"] for name in names]
        if variable not in _defined or _defined[variable][0] != ids:
            proxies = {name: _proxy(_channels, name, functions[name], arrow) for name in names}
            _defined[variable] = ids, proxies.get(variable) or _module(variable, proxies)
            shell.push({variable: _defined[variable][1]}, interactive=False)


def _put_back(shell: Any) -> None:
    """Define again the proxies that `del` or `%reset` has removed."""
    for variable, (_, value) in _defined.items():
        if variable not in shell.user_ns:
            shell.push({variable: value}, interactive=False)


def _module(name: str, proxies: dict[str, Any]) -> types.ModuleType:
    """Put the proxies of an MCP server's tools in a module, so that `help`, `dir` and Python's name hints work."""
    members = {proxy.__name__: proxy for proxy in proxies.values()}
    module = types.ModuleType(name, "The tools of an MCP server, which run on the host.")
    vars(module).update(members, __all__=list(members))
    return module


def _proxy(channels: CallChannels, name: str, function: dict[str, Any], arrow: bool) -> Callable[..., Any]:
    """Make the function that calls `name` on the host. Its attribute `aio` is the async form."""

    def send(args: Any, kwargs: Any) -> Any:
        return _call(channels.current, name, _encode(name, (args, kwargs), arrow))

    def call(*args: Any, **kwargs: Any) -> Any:
        around = vars(call).get("around")  # A framework's adapter may set this function to wrap each call.
        return around(send, args, kwargs) if around else send(args, kwargs)

    async def aio(*args: Any, **kwargs: Any) -> Any:
        channel = channels.current
        channel.check(name)
        work = functools.partial(_call, channel, name, _encode(name, (args, kwargs), arrow))
        return await asyncio.get_running_loop().run_in_executor(channel.threads, work)

    parameters = [
        inspect.Parameter(parameter, kind, default=_default(default), annotation=_annotation(annotation))
        for parameter, kind, default, annotation in function["parameters"]
    ]
    signature = inspect.Signature(parameters, return_annotation=_annotation(function["returns"]))
    annotations = {each.name: each.annotation for each in parameters}
    annotations["return"] = signature.return_annotation
    for form in (call, aio):
        form.__name__, form.__qualname__ = name.rpartition(".")[2], name
        form.__module__, form.__doc__ = "__main__", function["doc"] or None
        form.__annotations__ = {
            key: value for key, value in annotations.items() if value is not signature.empty
        }
        vars(form)["__signature__"] = signature
    vars(call)["aio"] = aio
    return call


def _encode(name: str, arguments: Any, arrow: bool) -> list[Any]:
    try:
        return codec.encode(arguments, arrow=arrow)
    except Refusal as refusal:
        with contextlib.suppress(Refusal, RecursionError):
            return codec.encode(_with_dicts(arguments), arrow=arrow)
        raise TypeError(f"An argument of {name}() cannot leave the kernel: {refusal}.") from None


def _with_dicts(value: Any) -> Any:
    """Replace dataclasses and pydantic models with dicts, so that one call's result can be another's argument."""
    if dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(type(value), "model_computed_fields"):
        value = value.model_dump(by_alias=True)
    if isinstance(value, dict):
        return {key: _with_dicts(item) for key, item in value.items()}
    return type(value)(map(_with_dicts, value)) if type(value) in (list, tuple) else value


def _call(channel: Channel, name: str, message: list[Any]) -> Any:
    """Send the encoded arguments and return the result. If its pickle does not load, ask for it as plain data."""
    with channel.slot(name) as ask:
        for number, (chunk, more) in enumerate(chunks(message)):
            text = base64.b64encode(chunk).decode()
            answer = ask(step="arguments" if more else "call", name=name, first=not number, text=text)
            if "error" in answer:
                raise _rebuild_error(**answer["error"])
        try:
            return _collect(ask, answer)
        except Refusal as refusal:
            with contextlib.suppress(Refusal):
                return _collect(ask, ask(step="as data"))
            raise TypeError(f"The result of {name}() cannot reach the kernel: {refusal}.") from None


def _collect(ask: Callable[..., dict[str, Any]], answer: dict[str, Any]) -> Any:
    """Fetch the remaining chunks of a result, of which `answer` has the first, and unpack it."""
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


def _rebuild_error(lineage: list[list[str]], message: str, args: list[Any]) -> BaseException:
    """Make an exception like the one that the host's function raised.

    `lineage` has the module and name of its class and of each base class. The new exception has the original class's
    name, and extends the first of those classes that this kernel has imported, so that `except` clauses work.
    """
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


class Channel:
    """Carries the calls of one cell or query over the kernel's stdin socket. Several threads can use it at once."""

    def __init__(self, kernel: Any, request: dict[str, Any], source: str | None) -> None:
        self.request_id, self.source = request["header"]["msg_id"], source
        self._kernel, self._header, self._ident = kernel, request["header"], kernel._parent_ident["shell"]
        self._is_open = "langcode" in request["metadata"] and bool(request["content"].get("allow_stdin"))
        self._pid = os.getpid()
        self._socket_use = threading.Condition()
        self._is_watched = False
        self._answers: dict[str, str | None] = {}
        """For the ticket of each request that a thread is waiting on, the host's answer, or None until it arrives."""
        self._slots: queue.LifoQueue[int] = queue.LifoQueue()
        self._slots.queue.extend(range(MAX_CALLS))

    @functools.cached_property
    def threads(self) -> ThreadPoolExecutor:
        """The threads that run awaited calls. asyncio's own pool has too few threads on a small machine."""
        return ThreadPoolExecutor(MAX_CALLS, "exposed-call")

    def close(self) -> None:
        self._is_open = False
        if "threads" in vars(self):  # A leftover thread would prevent an exact checkpoint.
            self.threads.shutdown()

    def check(self, name: str) -> None:
        if not self._is_open or os.getpid() != self._pid:
            raise RuntimeError(
                f"{name}() runs on the host, and can be called only while a cell of the session that "
                "exposed it is running, and not from a child process."
            )

    @contextlib.contextmanager
    def slot(self, name: str) -> Iterator[Callable[..., dict[str, Any]]]:
        """Wait for a free slot, and give a function that sends the host a request and returns its answer."""
        self.check(name)
        number = self._slots.get()
        try:
            yield lambda **fields: self._ask(name, {"slot": number, **fields})
        finally:
            self._slots.put(number)

    def _ask(self, name: str, fields: dict[str, Any]) -> dict[str, Any]:
        # The ticket starts with the slot's number. After a broken connection, a remote kernel repeats the last request
        # of each slot, and finds the slot from the ticket.
        ticket = f"{fields['slot']:02x}{os.urandom(7).hex()}"
        content = {"prompt": f"{CALL_TAG}{ticket} {json.dumps(fields)}", "password": False}
        is_sent, text = False, None
        try:
            self._answers[ticket] = None
            while text is None:
                is_sent = is_sent or self._send(name, content)
                text = self._receive(name, ticket)
            return dict(json.loads(text))
        finally:
            self._answers.pop(ticket, None)

    def _send(self, name: str, content: dict[str, Any]) -> bool:
        """Send an input request. Returns False if the host has not connected to the stdin socket yet.

        That can happen because the cell arrived on the shell socket, which connects separately.
        """
        import zmq

        socket = self._kernel.stdin_socket
        with self._socket_use, _uninterrupted():
            self.check(name)
            socket.set(zmq.ROUTER_MANDATORY, 1)  # Otherwise ZeroMQ drops the request without a word.
            try:
                self._kernel.session.send(socket, "input_request", content, self._header, ident=self._ident)
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                return False
            finally:
                socket.set(zmq.ROUTER_MANDATORY, 0)
        return True

    def _receive(self, name: str, ticket: str) -> str | None:
        """Return the answer for a ticket, or wait briefly and return None. One thread polls the socket for all."""
        import zmq

        socket = self._kernel.stdin_socket
        with self._socket_use:
            self.check(name)
            while socket.poll(0):
                with _uninterrupted():
                    _, reply = self._kernel.session.recv(socket)
                answered, _, text = (reply["content"]["value"] if reply else "").partition(" ")
                if answered in self._answers:  # Any other answer is for a call that was interrupted.
                    self._answers[answered] = text
                    self._socket_use.notify_all()
                elif answered == "\x04":
                    raise RuntimeError("The session that is running this cell has exposed no functions.")
            if self._answers[ticket] is not None:
                self._socket_use.notify_all()  # Another waiting thread must take over the polling.
                return self._answers[ticket]
            if self._is_watched:
                self._socket_use.wait(0.1)
                return None
            self._is_watched, descriptor = True, socket.getsockopt(zmq.FD)
        try:
            # Poll only briefly: the descriptor signals just once, and another thread's send can consume that signal.
            zmq.zmq_poll([(descriptor, zmq.POLLIN)], _POLL_MILLISECONDS)
        finally:
            self._is_watched = False
        return None


class CallChannels:
    """Opens a `Channel` for each cell or query that the shell runs. `current` is the latest channel."""

    def __init__(self, shell: Any) -> None:
        self._kernel = shell.kernel
        self.current = Channel(self._kernel, self._kernel.get_parent("shell"), None)
        self.current.close()
        shell.events.register("pre_run_cell", lambda info: self._open(info.raw_cell))
        shell.events.register("post_run_cell", lambda result: self._close(result and result.info.raw_cell))
        shell.user_expressions = functools.partial(self._evaluate, shell.user_expressions)

    def _evaluate(self, evaluate: Callable[[Any], Any], expressions: Any) -> Any:
        """Open a channel around a query. IPython has no event for queries, and an agent's tests run in them."""
        self._open(None)
        try:
            return evaluate(expressions)
        finally:
            self._close(None)

    def _open(self, source: str | None) -> None:
        request = self._kernel.get_parent("shell")
        if request["header"]["msg_id"] != self.current.request_id:  # A magic can run a cell within the cell.
            self.current.close()
            self.current = Channel(self._kernel, request, source)

    def _close(self, source: str | None) -> None:
        if source in (None, self.current.source):
            self.current.close()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Delay an interrupt until the block ends. One between a message's frames would garble the next message too."""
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


class AwaitedCalls(ast.NodeTransformer):
    """Lets a cell await an exposed function, although a plain call of the function returns its value.

    This is one of IPython's `ast_transformers`. Where a cell uses a call as an awaitable, as in `await price(item)`,
    the call is compiled as `price.aio(item)`. `exposed` has the names of the proxies and of the modules of proxies.
    """

    def __init__(self, exposed: Container[str]) -> None:
        self._exposed = exposed

    def visit(self, node: ast.AST) -> ast.AST:
        nodes = list(ast.walk(node))
        if not any(isinstance(each, ast.Await) for each in nodes):
            return node
        awaited = [part for each in nodes for place in _awaited(each) for part in _elements(place)]
        variables = {each.id for each in awaited if isinstance(each, ast.Name)}
        for each in nodes:  # As in `calls = [price(item) for item in items]`, which is then gathered.
            if isinstance(each, ast.Assign) and getattr(each.targets[0], "id", None) in variables:
                awaited += _elements(each.value)
        for call in awaited:
            if isinstance(call, ast.Call) and self._is_proxy(call.func):
                # `getattr(price, "aio", price)`, since the name may hold something else when the call runs.
                arguments = [call.func, ast.Constant("aio"), call.func]
                call.func = ast.copy_location(ast.Call(ast.Name("getattr", ast.Load()), arguments, []), call)
        return node

    def _is_proxy(self, function: ast.expr) -> bool:
        root = function.value if isinstance(function, ast.Attribute) else function
        return isinstance(root, ast.Name) and root.id in self._exposed


def _awaited(node: ast.AST) -> list[ast.expr]:
    """Return the expressions that a node uses as awaitables, by `await` or by a function such as `asyncio.gather`."""
    if isinstance(node, ast.Await):
        return [node.value]
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if name in _TAKE_AWAITABLES:
            return node.args if name == "gather" else node.args[:1]
    return []


def _elements(node: ast.expr) -> Iterator[ast.expr]:
    """Yield the elements of a list, a tuple or a comprehension, or else the expression itself."""
    if isinstance(node, ast.Starred):
        yield from _elements(node.value)
    elif isinstance(node, (ast.ListComp, ast.GeneratorExp)):
        yield node.elt
    elif isinstance(node, (ast.List, ast.Tuple)):
        yield from node.elts
    else:
        yield node
