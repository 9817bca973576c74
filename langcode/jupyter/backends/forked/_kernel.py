"""langcode's own kernel, and its exact checkpoints. `kernel/forking/lifecycle.py` is the other side."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from langcode.errors import CheckpointError, Hazard, KernelError
from langcode.jupyter._limits import Limits
from langcode.jupyter.backends._interface import Backend
from langcode.jupyter.backends.forked._link import HostLink
from langcode.jupyter.backends.forked._pipes import Pipes
from langcode.jupyter.backends.forked._supervisor import SupervisedProcess, Supervisor
from langcode.jupyter.backends.forked._templates import ATTEMPTS, Forkable, Templates, TemplateSpec
from langcode.jupyter.backends.local._kernel import ProcessKernel

_HAZARDS_NAMED = 6


class NoForkError(KernelError):
    """The fork was killed as it started, or its parent has died, or packages have changed under its template."""


@dataclass(frozen=True)
class Placement:
    """Where and how a backend's kernels run. `sandbox` is what they are told of theirs."""

    backend: Backend
    supervisor: Supervisor
    cwd: str
    limits: Limits
    environment: dict[str, str]
    sandbox: dict[str, Any] | None = None


class ForkedKernel(ProcessKernel):
    """A kernel that is a fork of a template or of a checkpoint."""

    loses_nothing = True
    process: SupervisedProcess

    def __init__(self, placement: Placement, process: SupervisedProcess) -> None:
        self._placement = placement
        with contextlib.ExitStack() as on_failure:  # The host may be out of descriptors or disk.
            self._link = on_failure.enter_context(contextlib.closing(HostLink()))
            pipes = Pipes(self.deliver, placement.limits.output_bytes)
            self._pipes = on_failure.enter_context(contextlib.closing(pipes))
            super().__init__(process, placement.supervisor.folder, placement.cwd, placement.limits)
            on_failure.pop_all()

    @classmethod
    async def from_template(
        cls, placement: Placement, templates: Templates, spec: TemplateSpec
    ) -> ForkedKernel:
        """Start a fresh kernel. Raises `UntestedVersionError` if only a stock kernel will do."""
        for _ in range(ATTEMPTS):
            async with templates.use(spec, placement.environment) as template:
                try:
                    return await cls.fork_of(
                        template, placement, None if template.can_fork else template.process
                    )
                except NoForkError:
                    templates.retire(template)
        raise KernelError(
            f"Kernels on {spec.python} keep ending as they start, or its packages keep changing."
        )

    @classmethod
    async def fork_of(
        cls, parent: Forkable, placement: Placement, process: SupervisedProcess | None = None
    ) -> ForkedKernel:
        """Order a kernel, or raise `NoForkError`. Given its own `process`, the parent becomes the kernel itself."""
        process = process or placement.supervisor.new_process()
        try:
            kernel = cls(placement, process)
        except BaseException:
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
            "connection_file": self.channels.file,
            "cwd": self._placement.cwd,
            "environ": self._placement.environment,
            "sandbox": self._placement.sandbox,
        }
        parent.order("kernel", self.process, self._link)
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
        self.channels.connect(("stdin", "shell"), self.session_id)

    def ask_to_exit(self) -> None:
        self._link.send({"op": "exit", "alone": self._placement.backend.sessions <= 1})

    def disconnect(self) -> None:
        self._pipes.close()
        self._link.close()
        super().disconnect()

    async def checkpoint(self, *, force: bool) -> ForkedCheckpoint:
        try:
            point = ForkedCheckpoint(self._placement)
        except OSError as error:
            raise CheckpointError(f"The checkpoint failed in the host: {error}.") from error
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
