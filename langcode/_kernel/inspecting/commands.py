"""Noticing a command that failed although the program never looks at its exit status, as in `os.system("cp a b")`."""

from __future__ import annotations

import ast
import contextlib
import os
import subprocess
from collections.abc import Callable
from typing import Any

from .flow import Flow, called_name

_GIVE_STATUS = ("system", "call")
_GIVE_OBJECT = ("run", "Popen", "popen")
_STATUS_ATTRIBUTES = ("returncode", "check_returncode")
_STATUS_METHODS = ("wait", "poll", "close")
_MAX_COMMANDS = 5
_TEXT_CHARS = 500
_EXIT_SECONDS = 0.2

_failures: list[str] = []
_started: list[subprocess.Popen[Any]] = []


def clear() -> None:
    """Forget the last program's commands."""
    _failures.clear()
    _started.clear()


def failures() -> list[str]:
    """Return a text for each command of the last program that failed unnoticed."""
    while _started:
        process = _started.pop(0)
        # A process closes its output a moment before it exits. One that is left running has no status yet.
        with contextlib.suppress(subprocess.TimeoutExpired):
            if (
                process.wait(0 if _started else _EXIT_SECONDS) > 0
            ):  # The program may have killed it on purpose.
                _note(process.args, process.returncode)
    return _failures


def calls_with_unread_status(tree: ast.AST, flow: Flow) -> set[ast.AST]:
    """Return the calls that may run a command, and whose status nothing reads. `watch` finds out if they do."""
    real_names = {
        each.asname: each.name for each in ast.walk(tree) if isinstance(each, ast.alias) and each.asname
    }
    found = set()
    for node in ast.walk(tree):
        name = real_names.get(called_name(node), called_name(node))
        if (
            name == "getoutput"
            or (name in _GIVE_STATUS and not _is_read(node, flow))
            or (name in _GIVE_OBJECT and not _is_status_read(node, flow))
        ):
            found.add(node)
    return found


def _is_read(value: ast.AST, flow: Flow) -> bool:
    """Whether anything uses the value. A variable on a line of its own is used, since that displays it."""
    return any(
        _is_read(parent, flow)
        if isinstance(parent, ast.ListComp)
        else isinstance(node, ast.Name) or not isinstance(parent, (ast.Expr, ast.withitem))
        for node, parent in flow.uses(value)
    )


def _is_status_read(process: ast.AST, flow: Flow) -> bool:
    """Whether the code reads a process's status, or passes the process to something that may."""
    for node, parent in flow.uses(process):
        if not isinstance(parent, ast.Attribute):
            if isinstance(node, ast.Name) or _is_read(node, flow):
                return True
        elif parent.attr in _STATUS_ATTRIBUTES or (
            parent.attr in _STATUS_METHODS and _is_read(flow.parents[parent], flow)
        ):
            return True
    return False


def watch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it notes a failure, if it is one of those that run a command."""
    if function is subprocess.getoutput:
        return _getoutput
    if not any(
        function is each for each in (os.system, os.popen, subprocess.call, subprocess.run, subprocess.Popen)
    ):
        return function

    def watched(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        command = args[0] if args else kwargs.get("args", kwargs.get("command"))
        if function is subprocess.run:
            _note(command, result.returncode, result.stderr or result.stdout)
        elif function is os.system and os.name == "posix" and result > 0:
            _note(command, os.waitstatus_to_exitcode(result))
        elif isinstance(result, int):
            _note(command, result)
        else:
            _started.append(
                getattr(result, "_proc", result)
            )  # `os.popen` gives a file, which holds the process.
        return result

    return watched


def _getoutput(cmd: str, **options: Any) -> str:
    status, output = subprocess.getstatusoutput(cmd, **options)
    _note(cmd, status, output)
    return output


def captured(command: str, namespace: dict[str, Any], *, is_status_read: bool) -> str:
    """Run the command of `lines = !command` or `%sx` as IPython does, but keep the status, which IPython drops."""
    done = subprocess.run(
        command,
        shell=True,
        executable=os.environ.get("SHELL") if os.name == "posix" else None,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8" if os.name == "posix" else None,
        errors="replace",
    )
    namespace["_exit_code"] = done.returncode
    if not is_status_read:
        _note(command, done.returncode, done.stdout)
    return done.stdout


def _note(command: object, status: int, output: str | bytes | None = None) -> None:
    if status and len(_failures) < _MAX_COMMANDS:
        text = output.decode(errors="replace") if isinstance(output, bytes) else output or ""
        failure = f"The command {repr(command)[:_TEXT_CHARS]} failed with exit status {status}."
        _failures.append(f"{failure}\n{text[-_TEXT_CHARS:]}".strip())
