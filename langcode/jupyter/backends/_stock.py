"""A kernel that starts in Jupyter's ordinary way: another language's, or an untested ipykernel."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Sequence
from importlib import resources
from typing import Any

from langcode.errors import CheckpointError, KernelError
from langcode.jupyter.backends._interface import Frozen, Loss, Message
from langcode.jupyter.backends._process_kernel import Placement, ProcessKernel

_ASK_SECONDS = 0.01

# The modules travel as source, since the kernel may be on another machine.
_SETUP = """
import sys, types
package = sys.modules["_langcode"] = types.ModuleType("_langcode")
package.__path__ = ["<langcode>"]
for name, source in modules.items():
    module = sys.modules["_langcode." + name] = types.ModuleType("_langcode." + name)
    module.__package__ = "_langcode"
    setattr(package, name, module)
    exec(compile(source, "<langcode>/" + name + ".py", "exec"), vars(module))
package.stock.install(sys.modules["IPython"].get_ipython())
for name in preload:
    __import__(name)
"""


@functools.cache
def _sources() -> dict[str, str]:
    folder = resources.files("langcode.jupyter.kernel")
    names = ("tracebacks", "history", "additions", "relay", "stock")
    return {name: (folder / f"{name}.py").read_text("utf-8") for name in names}


def stock_setup(preload: Sequence[str] = ()) -> tuple[str, dict[str, Any]]:
    """The query that gives a stock ipykernel langcode's additions."""
    return _SETUP, {"modules": _sources(), "preload": list(preload)}


class StockKernel(ProcessKernel):
    def __init__(self, placement: Placement, description: str, *, interrupt_by_message: bool = False) -> None:
        super().__init__(placement)
        self._description = description
        self._interrupt_by_message = interrupt_by_message

    async def launch(
        self, argv: Sequence[str], environment: dict[str, str], preload: Sequence[str]
    ) -> StockKernel:
        try:
            argv = [word.replace("{connection_file}", self.channels.file) for word in argv]
            await self.process.spawn(argv, environment, self.placement.cwd)
            self.apply_limits()
            self.channels.connect(("stdin", "iopub", "control", "shell"), self.session_id)
            info = await self._greet()
        except BaseException:
            await self.close()
            raise
        self.is_python = info.get("implementation") == "ipython"
        self.setup = stock_setup(preload) if self.is_python else None
        return self

    async def _greet(self) -> dict[str, Any]:
        """Ask who it is until an answer shows on iopub too, which proves the subscription."""
        request, greeting = self.compose("kernel_info_request", {}), _Greeting()
        self.watch(request, greeting)
        self.send("shell", request)
        while not (greeting.info and greeting.published):
            await asyncio.wait([self.process.ended], timeout=_ASK_SECONDS)
            if self.process.ended.done():
                raise KernelError(f"The kernel ({self._description}) {await self.process.explain_failure()}")
            if greeting.info and not greeting.published:
                greeting.info = {}
                request = self.compose("kernel_info_request", {})
                self.watch(request, greeting)
                self.send("shell", request)
        self.unwatch()
        return greeting.info

    async def interrupt(self) -> None:
        if self._interrupt_by_message:
            self.channels.send("control", self.compose("interrupt_request", {}))
        else:
            await super().interrupt()
        # ipykernel does not notice an interrupt during `await` until something wakes its loop.
        self.send("shell", self.compose("kernel_info_request", {}))

    def ask_to_exit(self) -> None:
        self.channels.send("control", self.compose("shutdown_request", {"restart": False}))

    async def checkpoint(self, *, force: bool) -> Frozen:
        raise CheckpointError(
            f"Checkpoints need a Python kernel with ipykernel 6.29 or 7.1 to 7.x, and this is {self._description}."
        )


class _Greeting:
    def __init__(self) -> None:
        self.info: dict[str, Any] = {}
        self.published = False

    def on_message(self, message: Message) -> None:
        if message["msg_type"] == "kernel_info_reply":
            self.info = message["content"]
        else:
            self.published = True

    def on_loss(self, loss: Loss) -> None:
        """`_greet` watches the process itself."""
