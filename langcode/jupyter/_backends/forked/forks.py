"""The host's side of kernels and exact checkpoints that are forks. `_kernel/forking/` runs inside them."""

from __future__ import annotations

import asyncio
import base64
from dataclasses import dataclass
from typing import Any

from langcode._kernel.shell.interactive import RELAYED
from langcode._support.clear_errors import naming_shortage
from langcode._support.loops import core
from langcode.errors import CheckpointError, Hazard, KernelError
from langcode.jupyter._backends.forked.link import HostLink
from langcode.jupyter._backends.forked.output_pipes import OutputPipes
from langcode.jupyter._backends.forked.supervisor import SupervisedProcess, SupervisorClient
from langcode.jupyter._backends.forked.templates import (
    START_ATTEMPTS,
    Forkable,
    Templates,
    TemplateSpec,
)
from langcode.jupyter._backends.interface import Backend, Channel, Message
from langcode.jupyter._backends.local.process_kernels import ProcessKernel
from langcode.jupyter._limits import Limits

_HAZARDS_NAMED = 6
"""An error message lists at most this many hazards."""
_FILTER_SECONDS = 60
"""How long a kernel has to load the filter that pauses its writes."""


class ForkFailedError(KernelError):
    """A fork did not become a kernel, though another try might succeed.

    The fork was killed as it started, or the process to be forked has died, or that process is a template whose
    imports are out of date.
    """


@dataclass(frozen=True)
class Placement:
    """Where and how a backend's kernels run. A checkpoint keeps this, to start restored kernels in the same way.

    Attributes:
        sandbox: What a kernel is told about its sandbox (`RunningSandbox.description`), or None if it has none.
    """

    backend: Backend
    supervisor: SupervisorClient
    cwd: str
    limits: Limits
    environment: dict[str, str]
    sandbox: dict[str, Any] | None = None


class ForkedKernel(ProcessKernel):
    """A kernel that is a fork of a template or of a checkpoint."""

    loses_nothing = True
    asks_for_stdin = False
    process: SupervisedProcess

    def __init__(self, placement: Placement, process: SupervisedProcess, link: HostLink) -> None:
        self._placement, self._link = placement, link
        self._listening: asyncio.Future[bool] | None = None
        self._pipes = OutputPipes(self.deliver, placement.limits.output_bytes, placement.limits.output_share)
        super().__init__(process, placement.supervisor.folder, placement.cwd, placement.limits)

    async def interrupt(self) -> None:
        self._pipes.catch_up()  # Otherwise the cell's reply would wait behind its output, and the cell seem stuck.
        await super().interrupt()

    @classmethod
    async def from_template(
        cls, placement: Placement, templates: Templates, spec: TemplateSpec
    ) -> ForkedKernel:
        """Start a fresh kernel. Raises `UntestedVersionError` if the interpreter can run only a stock kernel."""
        for _ in range(START_ATTEMPTS):
            async with templates.use(spec, placement.environment) as template:
                # A program that asks for a second kernel will probably ask for a third.
                if template.kernels_started and placement.sandbox is None:
                    core.loop.call_soon(template.prepare_spare, placement.supervisor)
                try:
                    kernel = await cls.fork_of(template, placement)
                except ForkFailedError:
                    templates.retire(template)
                    continue
                template.kernels_started += 1
                return kernel
        raise KernelError(
            f"No kernel could be started on {spec.python} in {START_ATTEMPTS} tries. Either something kills new "
            "processes, as Linux does when memory is short, or packages are being installed there right now."
        )

    @classmethod
    async def fork_of(cls, parent: Forkable, placement: Placement) -> ForkedKernel:
        """Start a kernel as a fork of a template or a checkpoint, or raise `ForkFailedError`."""
        process, link = parent.new_kernel(placement.supervisor)
        try:
            kernel = cls(placement, process, link)
        except BaseException:  # The host is out of descriptors.
            link.close()
            process.kill()
            raise
        try:
            await kernel._start(parent)
        except BaseException:
            await kernel.close()
            raise
        return kernel

    async def _start(self, parent: Forkable) -> None:
        settings = {
            "mark": self._pipes.mark.hex(),
            "cwd": self._placement.cwd,
            "environ": self._placement.environment,
            "sandbox": self._placement.sandbox,
        }
        self._link.send(settings, self._pipes.far_ends)
        self._pipes.close_far_ends()
        match await parent.wait_for_answer(self._link):
            case {"pid": int(pid)}:
                self.process.adopt(pid)
            case {"error": error}:
                raise KernelError(f"The kernel could not start: {error}")
            case _:
                raise ForkFailedError
        self.apply_limits()

    def send(self, channel: Channel, message: Message) -> None:
        """Send a request over the link, unless the cell may call an exposed function.

        Such calls go over ZeroMQ's sockets. They are slower to set up and to use, so they are made only when needed.
        """
        if RELAYED in message["metadata"]:
            buffers = [base64.b64encode(buffer).decode() for buffer in message.get("buffers", ())]
            order = {"op": "request", "request": message | {"buffers": buffers}}
            self._link.send(order if channel == "shell" else {"op": "input", **message["content"]})
        elif channel == "shell" and not message["content"].get("allow_stdin"):
            self._link.send({"op": "request", "request": message})
        elif self._listening is not None and self._listening.done():
            self._send_by_socket(channel, message)
        else:
            self.listen().add_done_callback(lambda _: self._send_by_socket(channel, message))

    def _send_by_socket(self, channel: Channel, message: Message) -> None:
        if self._listening is not None and self._listening.result():
            super().send(channel, message)
        elif channel == "shell":
            # There are no sockets, so this cell runs without a way to ask for input. The next cell tries again.
            self._listening = None
            self._link.send({"op": "request", "request": message})

    def listen(self) -> asyncio.Future[bool]:
        """Have the kernel bind the five sockets of the Jupyter protocol, at the addresses in `channels.file`.

        The future's result is False if that failed, as when either side is out of descriptors, disk or threads.
        """
        if self._listening is None:
            listening = self._listening = core.loop.create_future()

            def on_answer(answer: dict[str, Any] | None) -> None:
                if not listening.done():
                    listening.set_result(bool(answer and answer.get("listening")) and self._connect())

            self._link.on_message = on_answer
            try:
                if not self._link.is_open:
                    raise ConnectionError
                self._link.send({"op": "listen", "connection_file": self.channels.file})
            except OSError:
                on_answer(None)
        return self._listening

    def _connect(self) -> bool:
        import zmq

        try:
            self.channels.connect(("stdin", "shell"), self.session_id)
        except zmq.ZMQError:
            return False
        return True

    def ask_to_exit(self) -> None:
        # Exit handlers may delete files that a fork of the session still uses, so they run only if there is none.
        self._link.send({"op": "exit", "alone": self._placement.backend.sessions <= 1})

    def disconnect(self) -> None:
        self._pipes.close()
        self._link.close()
        super().disconnect()

    async def load_filter(self, instructions: bytes, seccomp_call: int) -> dict[str, Any]:
        """Have the kernel load the seccomp filter that pauses its writes. See `watched_writes.py`.

        Returns:
            `{"is_new": True, "descriptors": [listener]}` if the kernel has loaded the filter,
            `{"is_new": False}` if it had inherited the filter, `{"error": reason}` if it cannot load it,
            or `{}` if it did not answer.
        """
        with naming_shortage():
            link = HostLink(first_descriptors=1)
        try:
            self._link.send(
                {"op": "filter", "instructions": instructions.hex(), "seccomp": seccomp_call}, [link.far_end]
            )
            link.close_far_end()
            await asyncio.wait([link.first], timeout=_FILTER_SECONDS)
            return (link.first.done() and link.first.result()) or {}
        finally:
            link.close()

    async def checkpoint(self, *, force: bool) -> ForkedCheckpoint:
        with naming_shortage():
            point = ForkedCheckpoint(self._placement)
        try:
            self._link.send(
                {"op": "checkpoint", "tag": point.process.tag, "force": force}, [point.link.far_end]
            )
            point.link.close_far_end()
            answer = await asyncio.shield(point.link.first) or {}
        except BaseException:
            await point.close()
            raise
        if "pid" not in answer:
            point.link.close()  # If there is a fork, it exits when its link closes.
            raise _refusal(answer)
        point.process.adopt(int(answer["pid"]))
        point.is_at_rest = bool(answer.get("is_at_rest"))
        return point


def _refusal(answer: dict[str, Any]) -> CheckpointError:
    """Return the error for a kernel's answer that says why it took no checkpoint."""
    hazards = [Hazard(kind, str(description)) for kind, description in answer.get("hazards", ())]
    if not hazards:
        cause = answer.get("error", "the kernel has ended, has no file descriptors left, or could not fork")
        return CheckpointError(f"The checkpoint failed: {cause}.")
    named = "; ".join(hazard.description for hazard in hazards[:_HAZARDS_NAMED])
    more = f"; and {len(hazards) - _HAZARDS_NAMED} more" if len(hazards) > _HAZARDS_NAMED else ""
    return CheckpointError(
        f"An exact checkpoint would be unsafe: {named}{more}. Close or finish those first, "
        "pass exact=False to copy the variables instead, or pass force=True.",
        hazards=hazards,
    )


class ForkedCheckpoint(Forkable):
    """An exact checkpoint: a fork of the kernel that does nothing but fork new kernels."""

    is_at_rest = False

    def __init__(self, placement: Placement) -> None:
        super().__init__(HostLink(), placement.supervisor.new_process())
        self._placement = placement

    async def start_kernel(self) -> ForkedKernel:
        for _ in range(START_ATTEMPTS):
            try:
                with naming_shortage():
                    return await ForkedKernel.fork_of(self, self._placement)
            except ForkFailedError:
                if not self.link.is_open:
                    raise CheckpointError(
                        "The checkpoint's process has been killed, so the checkpoint cannot be restored."
                    ) from None
        raise CheckpointError(
            f"The restored kernel was killed as it started, in each of {START_ATTEMPTS} tries. "
            "The checkpoint is intact, so you can try again."
        )

    async def close(self) -> None:
        self.link.close()
        await self.process.end()
