"""The kernel's proxies for the host's functions. `jupyter/_workspace/calls.py` is the other side."""

from __future__ import annotations

import ast
import asyncio
import base64
import builtins
import contextlib
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from . import codec, unpacking
from .proxies_awaiting import AwaitedCalls
from .proxies_channel import CallChannels, Channel
from .wire import Refusal, Verbatim, chunks

_channels: CallChannels | None = None
_defined: dict[str, tuple[list[str], Any]] = {}
"""By variable name: the ids of the host's functions, and their proxy or the module that holds their proxies."""


def define(functions: dict[str, dict[str, Any]], withdrawn: list[str], arrow: bool) -> None:
    """A restored kernel has some already, and its cells may since have used their names for other things."""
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
    """After `del` or `%reset`."""
    for variable, (_, value) in _defined.items():
        if variable not in shell.user_ns:
            shell.push({variable: value}, interactive=False)


def _module(name: str, proxies: dict[str, Any]) -> types.ModuleType:
    """An MCP server's tools. As a module, they get `help`, `dir` and Python's hints for a wrong name."""
    members = {proxy.__name__: proxy for proxy in proxies.values()}
    module = types.ModuleType(name, "The tools of an MCP server, which run on the host.")
    vars(module).update(members, __all__=list(members))
    return module


def _proxy(channels: CallChannels, name: str, function: dict[str, Any], arrow: bool) -> Callable[..., Any]:
    def send(args: Any, kwargs: Any) -> Any:
        return _call(channels.current, name, _encode(name, (args, kwargs), arrow))

    def call(*args: Any, **kwargs: Any) -> Any:
        around = vars(call).get("around")  # A framework's adapter may set this, to act before and after.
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
    """Dataclasses and models go as dicts, so that one call's result can be another's argument."""
    if dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(type(value), "model_computed_fields"):
        value = value.model_dump(by_alias=True)
    if isinstance(value, dict):
        return {key: _with_dicts(item) for key, item in value.items()}
    return type(value)(map(_with_dicts, value)) if type(value) in (list, tuple) else value


def _call(channel: Channel, name: str, message: list[Any]) -> Any:
    with channel.slot(name) as ask:
        for number, (chunk, more) in enumerate(chunks(message)):
            text = base64.b64encode(chunk).decode()
            answer = ask(step="arguments" if more else "call", name=name, first=not number, text=text)
            if "error" in answer:
                raise _rebuild(**answer["error"])
        try:
            return _collect(ask, answer)
        except Refusal as refusal:
            with contextlib.suppress(Refusal):
                return _collect(ask, ask(step="as data"))
            raise TypeError(f"The result of {name}() cannot reach the kernel: {refusal}.") from None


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
