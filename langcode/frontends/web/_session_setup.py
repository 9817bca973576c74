"""The variables and the code that the operator gives to a user's sessions. They are made anew in each kernel."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from langcode._support.arguments import from_seconds
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.telemetry import log
from langcode.errors import KernelError
from langcode.frontends.web._settings import call_operator
from langcode.jupyter import AsyncJupyter

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class SessionSetup:
    """What each of a user's kernels starts with. The server neither stores it nor sends it to clients.

    The user's cells can still read all of it, so give each user credentials that open only their own data.

    Attributes:
        variables: Values by name, as for `Jupyter.set`.
        code: Python that runs after the variables are set, such as code that opens a database connection.
        environ: Environment variables, for a local kernel.
    """

    variables: Mapping[str, Any] = field(default_factory=dict)
    code: str = ""
    environ: Mapping[str, str] = field(default_factory=dict)


SetupFor = Callable[[Any], SessionSetup | Awaitable[SessionSetup | None] | None]


async def setup_for(function: SetupFor | None, user: str | None, *, has_users: bool) -> SessionSetup:
    """Ask the operator's function for a user's set-up. On a server with users, the operator's own sessions get none."""
    if function is None or (has_users and user is None):
        return SessionSetup()
    with _keeping_errors_private():
        setup = await call_operator(function, user)
        if not isinstance(setup, SessionSetup | None):
            raise TypeError(f"setup must return a SessionSetup or None, not a {type(setup).__name__}.")
    return setup or SessionSetup()


@contextlib.contextmanager
def _keeping_errors_private() -> Iterator[None]:
    try:
        yield
    except Exception:  # Its text may hold a password.
        log.getChild("web").exception("The set-up of a session failed.")
        raise KernelError("The session's set-up failed. The server's log has the details.") from None


class KernelSetup:
    """One session's set-up, and the variables that it has made in the session's kernel."""

    def __init__(self, jupyter: AsyncJupyter, seconds: float) -> None:
        """`seconds` is how long the set-up's code may run."""
        self._jupyter, self._timeout = jupyter, from_seconds(seconds)
        self._setup = SessionSetup()
        self._made: dict[str, tuple[int, str, int]] = {}

    async def start(self, setup: SessionSetup) -> None:
        self._setup = setup
        await self.ensure()

    async def ensure(self) -> None:
        """Run the set-up if the kernel lacks any of its variables, as at the start, or after a restart or a crash.

        The variables that the kernel still has keep their present values.
        """
        if not self._setup.variables and not self._setup.code:
            return
        in_kernel, names = kernel_side.transfer.setup_variables, list(self._made)
        if names and not await self._call(KernelCall(in_kernel.lacks_any, names)):
            return
        async with self._set_aside(names) as kept:
            with _keeping_errors_private():
                for name, value in self._setup.variables.items():
                    await self._jupyter.set(name, value)
                given = list(self._setup.variables)
                made = await self._call(KernelCall(in_kernel.run, self._setup.code, given))
        self._made = made | {name: self._made[name] for name in made if name in kept}

    @contextlib.asynccontextmanager
    async def withheld(self) -> AsyncIterator[dict[str, str]]:
        """Keep the set-up's variables out of the kernel during the block, apart from data that cells have changed.

        Yields the variables whose present values the user may miss, each with the reason.
        """
        in_kernel = kernel_side.transfer.setup_variables
        found = await self._call(KernelCall(in_kernel.not_to_save, self._made)) if self._made else {}
        async with self._set_aside(list(found)):
            yield {name: "the server's set-up has made it anew" for name in found if found[name]}

    @contextlib.asynccontextmanager
    async def _set_aside(self, names: list[str]) -> AsyncIterator[list[str]]:
        """Take variables out of the kernel for the block, and yield the names of those that it had."""
        in_kernel = kernel_side.transfer.setup_variables
        taken = await self._call(KernelCall(in_kernel.set_aside, names)) if names else []
        try:
            yield taken
        finally:
            if taken:
                await self._call(KernelCall(in_kernel.put_back, taken))

    async def _call(self, call: KernelCall[T]) -> T:
        return await call.run(functools.partial(self._jupyter.evaluate, timeout=self._timeout))
