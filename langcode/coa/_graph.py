"""One plan's calls as a dependency graph that runs while it grows."""

from __future__ import annotations

import contextvars
from collections import ChainMap, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal

import anyio
from anyio.abc import TaskGroup

from langcode._support.streams import Emit
from langcode._support.text import clip
from langcode.coa._arguments import Arguments, read_arguments
from langcode.coa._parser import Step
from langcode.coa._records import Call, CoAEvent
from langcode.coa._runner import CallRunner
from langcode.errors import PlanError


@dataclass(frozen=True)
class Bounds:
    """The most calls that a plan may have, and its longest chain of calls that need each other."""

    calls: int
    depth: int


class Graph:
    """Every call is a task in `tasks` that waits for its inputs. `earlier` is what past plans worked out."""

    def __init__(
        self,
        runner: CallRunner,
        bounds: Bounds,
        earlier: Mapping[str, Call],
        tasks: TaskGroup,
        emit: Emit[CoAEvent],
    ) -> None:
        self.steps: list[tuple[Step, Call]] = []
        self.refusal: str | None = None
        self.defined: dict[str, Call] = {}
        self.known = ChainMap(self.defined, dict(earlier))
        self._runner = runner
        self._bounds = bounds
        self._tasks = tasks
        self._context = contextvars.copy_context()  # Or calls would be traced as part of the model's request.
        self._emit = emit
        self._settled: defaultdict[str, anyio.Event] = defaultdict(anyio.Event)
        self._depths: dict[str, int] = {}

    @property
    def values(self) -> dict[str, Any]:
        return {name: call.result for name, call in self.known.items() if call.status == "ok"}

    def refuse(self, reason: str) -> None:
        """Start no more calls. Those that are running finish, so that their results are not lost."""
        self.refusal = self.refusal or f"The plan is refused: {reason}"

    def add(self, step: Step, source: str) -> None:
        if len(self.steps) == self._bounds.calls:
            self.refuse(f"it has more than {self._bounds.calls:,} calls.")
        if self.refusal:
            return
        call = Call(step.placeholder, step.tool, source)
        self.steps.append((step, call))
        arguments = None
        try:
            arguments = self._read(step)
            call.needs = tuple(arguments.needs)
            self._measure(call)
        except PlanError as error:
            _end(call, "failed", str(error))
        if step.placeholder:
            self.defined.setdefault(step.placeholder, call)
        self._context.run(self._tasks.start_soon, self._run, call, arguments)

    def close(self) -> None:
        """The plan is complete, so wake the calls that wait for what will never come."""
        for name in {name for _, call in self.steps for name in call.needs} - self.defined.keys():
            self._settled[name].set()
        inputs = {
            name: [need for need in call.needs if need in self.defined] for name, call in self.defined.items()
        }
        sorter = TopologicalSorter(inputs)
        with suppress(CycleError):
            sorter.prepare()
        while ready := sorter.get_ready():
            sorter.done(*ready)
            for name in ready:
                self._measure(self.defined[name])
                del inputs[name]
        self._break_cycles(inputs)

    def _read(self, step: Step) -> Arguments:
        if step.problem:
            raise PlanError(step.problem)
        if step.placeholder in self.defined:
            raise PlanError(f"{step.placeholder} is already defined. Give each call its own placeholder.")
        self._runner.check_name(step.tool)
        return read_arguments(step.arguments, self.known)

    def _measure(self, call: Call) -> None:
        depth = 1 + max((self._depths.get(name, 0) for name in call.needs), default=0)
        self._depths[call.placeholder] = depth
        if depth > self._bounds.depth:
            self.refuse(
                f"it has a chain of more than {self._bounds.depth:,} calls that depend on each other."
            )

    def _break_cycles(self, stuck: dict[str, list[str]]) -> None:
        """Every stuck call has a stuck input, so following inputs always leads to a cycle."""
        seen = set()
        for name in stuck:
            path = []
            while name not in seen:
                seen.add(name)
                path.append(name)
                name = next(need for need in stuck[name] if need in stuck)
            if name in path:
                cycle = clip(" needs ".join([*path[path.index(name) :], name]), 200)
                _end(self.defined[name], "failed", f"It is part of a cycle: {cycle}.")
        for name in stuck:
            _end(self.defined[name], "skipped", "It waits for a cycle.")
            self._settled[name].set()

    async def _run(self, call: Call, arguments: Arguments | None) -> None:
        if arguments is not None:
            for name in call.needs:
                await self._settled[name].wait()
            self._check_inputs(call, arguments)
            if call.status == "running":
                await self._start(call, arguments)
        await self._emit(CoAEvent("call_finished", call=call))
        if self.defined.get(call.placeholder) is call:
            self._settled[call.placeholder].set()

    def _check_inputs(self, call: Call, arguments: Arguments) -> None:
        for name, in_string in arguments.needs.items():
            if name not in self.known and not self.refusal:
                cure = 'use a raw string, r"..."' if in_string else "put it in quotes"
                _end(call, "failed", f"No call defines {name}. If it is meant as text, {cure}.")
        for name in call.needs:
            if name not in self.known or self.known[name].status != "ok":
                _end(call, "skipped", f"It needs {name}, which has no value.")

    async def _start(self, call: Call, arguments: Arguments) -> None:
        async with self._runner.slots:
            if self.refusal:
                _end(call, "skipped", self.refusal)
            else:
                values = {name: self.known[name].result for name in call.needs}
                await self._runner.run(call, arguments, values, self._emit)


def _end(call: Call, status: Literal["failed", "skipped"], error: str) -> None:
    """The first reason found is the one that stands."""
    if call.status == "running":
        call.status, call.error = status, error
