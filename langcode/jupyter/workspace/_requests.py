"""Calling the kernel's half of the workspace. `kernel/workspace/requests.py` is the other side."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any, Protocol

import anyio

from langcode.errors import LangcodeError, WorkspaceError
from langcode.jupyter.backends._interface import Kernel
from langcode.jupyter.kernel.workspace.wire import Refusal
from langcode.jupyter.workspace._routes import Route, route_to

_CLEAN_UP_SECONDS = 3


class KernelAccess(Protocol):
    """What the workspace needs of a session. The caller has the session's turn."""

    async def ready(self) -> Kernel: ...

    async def call(
        self,
        target: str,
        arguments: dict[str, Any],
        *,
        uses: tuple[str, ...] = (),
        buffers: list[bytes] = ...,
    ) -> Any: ...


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
    """Calls of one module's functions, within one turn of the session, each with `common` arguments.

    `module` is a kernel-side module, named from `langcode.jupyter.kernel`, such as "workspace.folder".
    """

    def __init__(self, session: KernelAccess, module: str, **common: Any) -> None:
        self._session, self._module, self._common = session, f"jupyter.kernel.{module}", common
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
            "module": self._module,
            "function": function,
            "arguments": self._common | arguments,
            "route": self._route.description,
            "text": None if chunk is None else self._route.load(chunk),
        }
        answer = await self._session.call(
            "jupyter.kernel.workspace.requests:serve",
            request,
            uses=(self._module,),
            buffers=self._route.buffers,
        )
        if "refusal" in answer:
            raise Refusal(str(answer["refusal"])[:2000])
        return answer
