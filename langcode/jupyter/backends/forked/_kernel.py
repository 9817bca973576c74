"""langcode's own kernel, forked from a template or from a checkpoint. `kernel/lifecycle.py` is the other side."""

from __future__ import annotations

import asyncio
from typing import Any

from langcode.errors import CheckpointError, KernelError
from langcode.jupyter.backends.forked._pipes import Pipes
from langcode.jupyter.backends.forked._supervisor import Line, Process
from langcode.jupyter.backends.forked._templates import Recipe
from langcode.jupyter.backends.local._process_kernel import Placement, ProcessKernel
from langcode.jupyter.kernel.process import brands

_HAZARDS_NAMED = 6


class _ParentUnfitError(KernelError):
    """The template or checkpoint has died, or packages have changed under it."""


class ForkedKernel(ProcessKernel):
    loses_nothing = True

    def __init__(self, placement: Placement, process: Process | None = None) -> None:
        self._line = Line()
        self._pipes = Pipes(self.deliver, placement.limits.output_bytes)
        super().__init__(placement, process)

    @classmethod
    async def from_template(cls, placement: Placement, recipe: Recipe) -> ForkedKernel:
        templates = placement.site.templates
        for _ in range(3):
            template = await templates.borrow(recipe)
            if not template.booted.result():
                return await cls(placement, template.process)._wake(template.line)
            try:
                return await cls(placement)._wake(template.line)
            except _ParentUnfitError:
                templates.retire(template)
            finally:
                await templates.give_back(template)
        raise KernelError(
            f"Kernels on {recipe.python} keep ending as they start, or its packages keep changing."
        )

    async def _wake(self, parent: Line) -> ForkedKernel:
        order = {
            "brand": self.process.brand,
            "mark": self._pipes.mark.hex(),
            "connection_file": self.channels.file,
            "cwd": self.placement.cwd,
        }
        try:
            parent.send(order, [self._line.far_end, *self._pipes.far_ends])
            self._line.hand_over()
            self._pipes.hand_over()
            match await asyncio.shield(self._line.first):
                case {"pid": int(pid)}:
                    self.process.ask("adopt", pid=pid)
                case {"error": error}:
                    raise KernelError(f"The kernel could not start: {error}")
                case _:
                    raise _ParentUnfitError
            self.apply_limits()
            self.channels.connect(("stdin", "shell"), self.session_id)
        except BaseException:
            await self.close()
            raise
        return self

    def ask_to_exit(self) -> None:
        self._line.send({"op": "exit", "alone": self.placement.backend.sessions <= 1})

    def disconnect(self) -> None:
        self._pipes.close()
        self._line.close()
        super().disconnect()

    async def checkpoint(self, *, force: bool) -> Dormant:
        if not brands.SUPPORTED:
            raise CheckpointError("Checkpoints need Linux: forking a live process is unsafe elsewhere.")
        dormant = Dormant(self.placement)
        try:
            self._line.send(
                {"op": "checkpoint", "brand": dormant.process.brand, "force": force}, [dormant.line.far_end]
            )
            dormant.line.hand_over()
            answer = await asyncio.shield(dormant.line.first) or {}
            if "pid" not in answer:
                raise CheckpointError(_explain(answer))
        except BaseException:
            await dormant.close()
            raise
        dormant.process.ask("adopt", pid=int(answer["pid"]))
        return dormant


def _explain(answer: dict[str, Any]) -> str:
    if hazards := answer.get("hazards"):
        more = f"; and {len(hazards) - _HAZARDS_NAMED} more" if len(hazards) > _HAZARDS_NAMED else ""
        return (
            f"A checkpoint would be unsafe: {'; '.join(hazards[:_HAZARDS_NAMED])}{more}. "
            "Close or finish what is named, or pass force=True."
        )
    return f"The checkpoint failed: {answer.get('error', 'the kernel ended')}."


class Dormant:
    """A checkpoint's process."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.line = Line()
        self.process = Process(placement.site.supervisor)

    async def start_kernel(self) -> ForkedKernel:
        try:
            return await ForkedKernel(self._placement)._wake(self.line)
        except _ParentUnfitError:
            raise CheckpointError("The checkpoint's process has been killed, so its state is gone.") from None

    async def close(self) -> None:
        await self.process.end()
        self.line.close()
