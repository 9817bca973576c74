"""Calling the kernel's half of the workspace. `kernel/workspace/door.py` is the other side."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import uuid
from collections.abc import AsyncIterator, Iterator
from importlib import resources
from typing import TYPE_CHECKING, Any

import anyio

from langcode.errors import LangcodeError, WorkspaceError
from langcode.jupyter.kernel.workspace.wire import Refusal
from langcode.jupyter.workspace._routes import Route, route_to

if TYPE_CHECKING:
    from langcode.jupyter._session import Session
    from langcode.jupyter.backends._process_kernel import Placement

_NEEDS = {
    "folder": (),
    "summaries": (),
    "namespace": ("arrays", "codec", "parcels", "summaries"),
    "proxies": ("arrays", "codec", "parcels"),
}
_CLEAN_UP_SECONDS = 3

# Frames from the folder of langcode's additions are left out of tracebacks, so these claim to be there.
_REQUEST = """
import sys, types
folder = getattr(sys.modules.get("_langcode"), "__path__", ["<langcode>"])[0]
home = sys.modules.setdefault(package, types.ModuleType(package))
home.__path__ = []
for name, source in sources.items():
    if not hasattr(home, name):
        made = sys.modules[package + "." + name] = types.ModuleType(package + "." + name)
        made.__package__ = package
        exec(compile(source, folder + "/workspace/" + name + ".py", "exec"), vars(made))
        setattr(home, name, made)
if hasattr(home, module):
    result = home.door.serve(getattr(getattr(home, module), function), arguments, route, text)
"""


@functools.cache
def source_of(module: str) -> str:
    return (resources.files("langcode.jupyter.kernel.workspace") / f"{module}.py").read_text("utf-8")


def _sources(module: str) -> dict[str, str]:
    return {name: source_of(name) for name in ("wire", "door", *_NEEDS[module], module)}


@functools.cache
def _package() -> str:
    """Named for its content, since another version of langcode may have used the same kernel."""
    digest = hashlib.sha256(repr([_sources(module) for module in _NEEDS]).encode()).hexdigest()
    return f"_langcode_workspace_{digest[:8]}"


def placement_of(session: Session) -> Placement | None:
    """None for a remote kernel."""
    return getattr(session.kernel, "placement", None)


@contextlib.contextmanager
def failing_to(action: str) -> Iterator[None]:
    """Give a refusal its context. No answer is trusted, so one of the wrong shape is refused too."""
    try:
        yield
    except LangcodeError:
        raise
    except Refusal as refusal:
        raise WorkspaceError(f"Cannot {action}: {refusal}.") from None
    except OSError as error:
        raise WorkspaceError(f"Cannot {action}: {error}.") from error
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise WorkspaceError(f"Cannot {action}: the kernel's answer is malformed.") from error


class Requests:
    """Calls of one module's functions, within one turn of the session, each with `common` arguments."""

    def __init__(self, session: Session, module: str, **common: Any) -> None:
        self._session, self._module, self._common = session, module, common
        self._route = Route()

    async def ask(self, function: str, chunk: bytes | None = None, **arguments: Any) -> Any:
        return (await self._exchange(function, chunk, arguments))["value"]

    async def fetch(self, function: str, **arguments: Any) -> tuple[Any, bytes]:
        """The answer, and the chunk that comes with it."""
        answer = await self._exchange(function, None, arguments)
        return answer["value"], self._route.unload(answer["text"])

    @contextlib.asynccontextmanager
    async def transfer(self, *, leaves_traces: bool = True) -> AsyncIterator[None]:
        """For calls that carry chunks. If it fails, the kernel is told to drop what it has of them."""
        if leaves_traces:
            self._common["transfer"] = uuid.uuid4().hex
        self._route = route_to(await self._session.ready())
        try:
            yield
        except BaseException:
            with anyio.move_on_after(_CLEAN_UP_SECONDS, shield=True), contextlib.suppress(Exception):
                if leaves_traces:
                    await self.ask("abandon")
            raise
        finally:
            self._route.close()

    async def _exchange(self, function: str, chunk: bytes | None, arguments: dict[str, Any]) -> Any:
        request = {
            "package": _package(),
            "module": self._module,
            "function": function,
            "arguments": self._common | arguments,
            "route": self._route.description,
            "text": None if chunk is None else self._route.load(chunk),
        }
        for sources in ({}, _sources(self._module)):
            answer = await self._session.query(
                _REQUEST, request | {"sources": sources}, buffers=self._route.buffers
            )
            if answer is not None:
                break
        if "refusal" in answer:
            raise Refusal(str(answer["refusal"])[:2000])
        return answer
