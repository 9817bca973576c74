"""langcode's own kernel, and its exact checkpoints. `_kernel/forking/lifecycle.py` is the other side."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import Any

from langcode._support.loops import core
from langcode._support.shortage import naming_shortage
from langcode.errors import CheckpointError, Hazard, KernelError
from langcode.jupyter._backends.forked.link import HostLink
from langcode.jupyter._backends.forked.output_pipes import Pipes
from langcode.jupyter._backends.forked.supervisor import SupervisedProcess, SupervisorClient
from langcode.jupyter._backends.forked.templates import (
    ATTEMPTS,
    SPARE_DELAY_SECONDS,
    Forkable,
    Templates,
    TemplateSpec,
)
from langcode.jupyter._backends.interface import Backend, Channel, Message
from langcode.jupyter._backends.local.process_kernels import ProcessKernel
from langcode.jupyter._limits import Limits

_HAZARDS_NAMED = 6
_FILTER_SECONDS = 60


class NoForkError(KernelError):
    """The fork was killed as it started, or its parent has died, or packages have changed under its template."""


@dataclass(frozen=True)
class Placement:
    """Where and how a backend's kernels run. `sandbox` is what they are told of theirs."""

    backend: Backend
    supervisor: SupervisorClient
    cwd: str
    limits: Limits
    environment: dict[str, str]
    sandbox: dict[str, Any] | None = None


class ForkedKernel(ProcessKernel):
    """A kernel that is a fork of a template or of a checkpoint."""

    loses_nothing = True
    process: SupervisedProcess

    def __init__(self, placement: Placement, process: SupervisedProcess, link: HostLink) -> None:
        self._placement, self._link = placement, link
        self._listening: asyncio.Future[bool] | None = None
        self._pipes = Pipes(self.deliver, placement.limits.output_bytes)
        super().__init__(process, placement.supervisor.folder, placement.cwd, placement.limits)

    @classmethod
    async def from_template(
        cls, placement: Placement, templates: Templates, spec: TemplateSpec
    ) -> ForkedKernel:
        """Start a fresh kernel. Raises `UntestedVersionError` if only a stock kernel will do."""
        for _ in range(ATTEMPTS):
            async with templates.use(spec, placement.environment) as template:
                try:
                    kernel = await cls.fork_of(template, placement)
                except NoForkError:
                    templates.retire(template)
                    continue
                template.kernels_started += 1
                if template.kernels_started > 1 and placement.sandbox is None:
                    core.loop.call_later(SPARE_DELAY_SECONDS, template.prepare_spare, placement.supervisor)
                return kernel
        raise KernelError(
            f"Kernels on {spec.python} keep ending as they start, or its packages keep changing."
        )

    @classmethod
    async def fork_of(cls, parent: Forkable, placement: Placement) -> ForkedKernel:
        """Start a kernel, or raise `NoForkError`."""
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
        match await parent.answer(self._link):
            case {"pid": int(pid)}:
                self.process.adopt(pid)
            case {"error": error}:
                raise KernelError(f"The kernel could not start: {error}")
            case _:
                raise NoForkError
        self.apply_limits()

    def send(self, channel: Channel, message: Message) -> None:
        """Requests go over the link, which is quicker to make and to use than ZeroMQ's sockets and threads.

        Only a cell that may ask for input needs those.
        """
        if channel == "shell" and not message["content"].get("allow_stdin"):
            self._link.send({"op": "request", "request": message})
        elif self._listening is not None and self._listening.done():
            self._send_by_socket(channel, message)
        else:
            self.listen().add_done_callback(lambda _: self._send_by_socket(channel, message))

    def _send_by_socket(self, channel: Channel, message: Message) -> None:
        if self._listening is not None and self._listening.result():
            super().send(channel, message)
        elif channel == "shell":
            self._listening = None  # The next cell may find what was lacking.
            self._link.send({"op": "request", "request": message})

    def listen(self) -> asyncio.Future[bool]:
        """Have the kernel bind the five sockets of the Jupyter protocol, as `channels.file` gives them.

        The result is whether it has. Either side may be out of descriptors, disk or threads.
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
        self._link.send({"op": "exit", "alone": self._placement.backend.sessions <= 1})

    def disconnect(self) -> None:
        self._pipes.close()
        self._link.close()
        super().disconnect()

    async def load_filter(self, instructions: bytes, seccomp: int) -> dict[str, Any]:
        """Have the kernel load the filter that pauses its writes, unless it has. See `kernel/files/watching/`.

        The answer says whether that `is_new`, and then has the listener in its `descriptors`. Or it has an `error`,
        or is empty if the kernel gave none.
        """
        with naming_shortage():
            link = HostLink(first_descriptors=1)
        try:
            self._link.send(
                {"op": "filter", "instructions": instructions.hex(), "seccomp": seccomp}, [link.far_end]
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
            point.link.close()  # A fork that has failed exits by itself.
            raise _refusal(answer)
        point.process.adopt(int(answer["pid"]))
        return point


def _refusal(answer: dict[str, Any]) -> CheckpointError:
    hazards = [Hazard(kind, str(description)) for kind, description in answer.get("hazards", ())]
    if not hazards:
        cause = answer.get("error", "the kernel has ended, has no file descriptors left, or could not fork")
        return CheckpointError(f"The checkpoint failed: {cause}.")
    named = "; ".join(hazard.description for hazard in hazards[:_HAZARDS_NAMED])
    more = f"; and {len(hazards) - _HAZARDS_NAMED} more" if len(hazards) > _HAZARDS_NAMED else ""
    return CheckpointError(
        f"An exact checkpoint would be unsafe: {named}{more}. Close or finish what is named, "
        "pass exact=False to copy the variables instead, or pass force=True.",
        hazards=hazards,
    )


class ForkedCheckpoint(Forkable):
    """An exact checkpoint: a fork of the kernel that does nothing but fork new kernels."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(HostLink(), placement.supervisor.new_process())
        self._placement = placement

    async def start_kernel(self) -> ForkedKernel:
        for _ in range(ATTEMPTS):
            try:
                with naming_shortage():
                    return await ForkedKernel.fork_of(self, self._placement)
            except NoForkError:
                if not self.link.is_open:
                    raise CheckpointError(
                        "The checkpoint's process has been killed, so its state is gone."
                    ) from None
        raise CheckpointError(
            f"The restored kernel was killed as it started, {ATTEMPTS} times. The checkpoint can still be used."
        )

    async def close(self) -> None:
        self.link.close()
        await self.process.end()
