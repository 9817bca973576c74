"""Templates: processes that have imported everything and built a kernel, and wait to be forked."""

from __future__ import annotations

import asyncio
import os
import shlex
import shutil
import tempfile
from dataclasses import dataclass

from langcode._concurrency import core
from langcode.errors import KernelError
from langcode.jupyter.backends.forked._supervisor import LAUNCHER, Line, Process, Supervisor

MAX_TEMPLATES = 4
"""The least recently used one makes way. Its kernels live on."""


class UntestedVersionError(KernelError):
    """Only a stock kernel can be started on this interpreter."""


@dataclass(frozen=True)
class Recipe:
    """Everything that is fixed when a process starts or imports, and so cannot differ between its forks."""

    python: str
    environment: tuple[tuple[str, str], ...]
    preload: tuple[str, ...]
    module_folder: str
    """The working folder, if a preloaded module is found there."""


class Template:
    def __init__(self, supervisor: Supervisor, recipe: Recipe, folder: str) -> None:
        self.recipe = recipe
        self.line = Line()
        self.process = Process(supervisor)
        self.process.ended.add_done_callback(lambda _: self.line.close())
        self.users = 0
        self.booted = core.spawn(self._boot(folder))
        self.booted.add_done_callback(lambda task: task.exception())  # Its waiters may all have left.

    async def _boot(self, folder: str) -> bool:
        """Whether it can fork. If not, it can still become one kernel itself."""
        python = self.recipe.python
        profile = tempfile.mkdtemp(prefix="profile-", dir=folder)
        argv = [python, LAUNCHER, "forking.boot", profile, self.recipe.module_folder, *self.recipe.preload]
        try:
            await self.process.spawn(argv, dict(self.recipe.environment), profile, self.line)
            match await self.line.first:
                case {"can_fork": bool(can_fork)}:
                    return can_fork
                case {"missing": name}:
                    raise KernelError(
                        f"{python} cannot import {name}. To run kernels there, "
                        f"run: {shlex.quote(python)} -m pip install ipykernel"
                    )
                case {"untested": versions}:
                    raise UntestedVersionError(versions)
                case {"error": error}:
                    raise KernelError(error)
            raise KernelError(f"{python} is not a working Python: it {await self.process.explain_failure()}")
        except BaseException:
            await self.process.end()
            raise
        finally:
            self.process.ended.add_done_callback(lambda _: shutil.rmtree(profile, ignore_errors=True))


class Templates:
    def __init__(self, supervisor: Supervisor, folder: str) -> None:
        self._supervisor = supervisor
        self._folder = folder
        self._kept: dict[Recipe, Template] = {}

    async def borrow(self, recipe: Recipe) -> Template:
        """A template that is ready, to `give_back`. One that cannot fork is the borrower's to use up."""
        while True:
            template = self._kept.pop(recipe, None)
            if template is None or not template.line.is_open:
                os.makedirs(self._folder, mode=0o700, exist_ok=True)
                template = Template(self._supervisor, recipe, self._folder)
            self._kept[recipe] = template
            template.users += 1
            try:
                can_fork = await asyncio.shield(template.booted)
            except BaseException:
                if template.booted.done() or template.users == 1:
                    self.retire(template)
                await self.give_back(template)
                raise
            if can_fork:
                return template
            if self._kept.get(recipe) is template:
                self.retire(template)
                return template
            template.users -= 1

    def retire(self, template: Template) -> None:
        if self._kept.get(template.recipe) is template:
            del self._kept[template.recipe]

    async def give_back(self, template: Template) -> None:
        template.users -= 1
        if not template.users and self._kept.get(template.recipe) is not template:
            await template.process.end()
        for spare in [kept for kept in list(self._kept.values())[:-MAX_TEMPLATES] if not kept.users]:
            self.retire(spare)
            spare.process.kill()
