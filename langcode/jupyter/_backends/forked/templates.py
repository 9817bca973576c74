"""Templates: processes that have imported everything and built a kernel, and wait to be forked."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from langcode._kernel.forking.imports import EVERY_VARIABLE
from langcode._support.loops import core
from langcode.errors import KernelError
from langcode.jupyter._backends.forked.link import HostLink
from langcode.jupyter._backends.forked.supervisor import LAUNCHER, SupervisedProcess, SupervisorClient

MAX_TEMPLATES = 4
"""The least recently used one makes way. Its kernels live on."""

ATTEMPTS = 3
"""How often a start is tried, when the new process is killed or its template is out of date."""

SPARE_DELAY_SECONDS = 0.01
"""Work for the next session waits this long, so that it does not slow the present one's first cell."""

_SPECS_REMEMBERED = 64
_SILENT_SECONDS = 3
"""A fork takes milliseconds. A process that has answered none of its orders for this long has hung."""

_READ_AT_START = re.compile(
    r"""
    PATH | HOME | TMPDIR | TEMP | TMP | TZ | TZDIR | LANG | LANGUAGE | LOCPATH | GCONV_PATH | VIRTUAL_ENV
    | LANGCODE_SANDBOX_PACKAGES | _?PYTHON.* | .*_THREADS | .*_VISIBLE_DEVICES | SSL_CERT_(FILE|DIR)
    | ( LD | LC | XDG | GLIBC | MALLOC | MIMALLOC | OPENSSL | CONDA | PYENV | SETUPTOOLS | COV | COVERAGE | FONTCONFIG
      | OMP | GOMP | KMP | MKL | OPENBLAS | BLIS | TBB | NPY | ARROW | POLARS | RAYON | RUST | GDAL | PROJ | QT | GRPC
      | CUDA | CUBLAS | CUDNN | NCCL | HIP | HSA | TORCH | PYTORCH | ATEN | DNNL | ONEDNN | TF | XLA | JAX ) _.*
    """,
    re.VERBOSE,
)
"""Variables that the interpreter or a native library may read as it loads, which a template cannot observe."""


class UntestedVersionError(KernelError):
    """Only a stock kernel can be started on this interpreter."""


class BootError(KernelError):
    """A template ended before it was ready. `variables_read` are those that its imports had looked for."""

    def __init__(self, message: str, variables_read: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.variables_read = set(variables_read)


class _KilledError(BootError):
    """Something outside killed it, as Linux does when memory is short. The next one may live."""


@dataclasses.dataclass(frozen=True)
class TemplateSpec:
    """Everything that is fixed when a process starts or imports, and so cannot differ between its forks.

    Attributes:
        python: The interpreter.
        preload: The modules to import.
        module_folder: The working folder, if a preloaded module is found there.
        wrapper: The command that runs the interpreter in a sandbox, if it is to fork into sandboxes.
        environment: The variables that it starts with.
    """

    python: str
    preload: tuple[str, ...]
    module_folder: str = ""
    wrapper: tuple[str, ...] = ()
    environment: frozenset[tuple[str, str]] = frozenset()


class Forkable:
    """A process that waits for orders to fork: a template or a checkpoint."""

    def __init__(self, link: HostLink, process: SupervisedProcess) -> None:
        self.link, self.process = link, process
        self._answers = 0
        self._spare: tuple[SupervisedProcess, HostLink] | None = None

    def new_kernel(self, supervisor: SupervisorClient) -> tuple[SupervisedProcess, HostLink]:
        """Return a fork that will become a kernel when it gets its settings on the link."""
        spare, self._spare = self._spare, None
        if spare is not None and spare[1].is_open:
            return spare
        process, link = supervisor.new_process(), HostLink()
        self.order("kernel", process, link)
        return process, link

    def prepare_spare(self, supervisor: SupervisorClient) -> None:
        """Fork the next kernel now. Most of a start goes on the fork, and on copying the pages that a cell writes."""
        if self.link.is_open:
            with contextlib.suppress(OSError):
                self._spare = self.new_kernel(supervisor)

    def close_links(self) -> None:
        """The spare exits when its link closes, and so does this process."""
        self.link.close()
        if self._spare is not None:
            self._spare[0].kill()
            self._spare[1].close()

    def order(self, op: str, child: SupervisedProcess, link: HostLink) -> None:
        """Ask for a fork that takes the child's tag, and answers on `link`."""
        self.link.send({"op": op, "tag": child.tag}, [link.far_end])
        link.close_far_end()

    async def answer(self, link: HostLink) -> dict[str, Any] | None:
        """Wait for the first message on an order's link."""
        while not link.first.done():
            answers = self._answers
            for _ in range(2):  # In halves, since it may be the host that has stood still.
                if not link.first.done():
                    await asyncio.wait([link.first], timeout=_SILENT_SECONDS / 2)
            if not link.first.done() and answers == self._answers:
                self.on_silence(link)
        self._answers += 1
        return link.first.result()

    def on_silence(self, link: HostLink) -> None:
        """A process that cannot be replaced can only be continued, in case it was stopped."""
        self.process.resume()


class Template(Forkable):
    """A template that is started as a program.

    Attributes:
        booted: Done once it is ready.
        can_fork: If not, it can still become one kernel itself.
        pid: Its own, which is not that of its wrapper.
        variables_read: The environment variables that its imports read.
    """

    def __init__(self, supervisor: SupervisorClient, spec: TemplateSpec) -> None:
        super().__init__(HostLink(), supervisor.new_process())
        self.spec, self.users, self.can_fork, self.pid = spec, 0, False, 0
        self.variables_read: set[str] = set()
        self.kernels_started = 0
        self.process.ended.add_done_callback(lambda _: self.close_links())
        self.booted = core.spawn(self._boot(supervisor.folder))
        self.booted.add_done_callback(
            lambda task: task.cancelled() or task.exception()
        )  # Nobody may be waiting.

    async def _boot(self, folder: str) -> None:
        spec, python = self.spec, self.spec.python
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            profile = tempfile.mkdtemp(prefix="profile-", dir=folder)
            self.process.ended.add_done_callback(lambda _: shutil.rmtree(profile, ignore_errors=True))
            arguments = ["/tmp/.ipython" if spec.wrapper else profile, spec.module_folder, *spec.preload]
            argv = [*spec.wrapper, python, LAUNCHER, "forking.boot", *arguments]
            await self.process.spawn(argv, dict(spec.environment), profile, self.link)
            while not (await asyncio.wait([self.link.first], timeout=_SILENT_SECONDS))[0]:
                self.process.resume()  # Imports may be slow, so it is not replaced.
            match self.link.first.result():
                case {"can_fork": bool(can_fork), "pid": int(pid), "variables_read": list(names)}:
                    self.can_fork, self.pid, self.variables_read = can_fork, pid, set(map(str, names))
                    return
                case {"missing": name}:
                    raise BootError(
                        f"{python} cannot import {name}. To run kernels there, "
                        f"run: {shlex.quote(python)} -m pip install ipykernel"
                    )
                case {"untested": versions}:
                    raise UntestedVersionError(versions)
                case {"error": error, "variables_read": list(names)}:
                    raise BootError(error, names)
            failure, ended = await self.process.explain_failure(), self.process.ended
            # A wrapper reports a signal as a shell does.
            if ended.done() and ended.result().code in (-signal.SIGKILL, 128 + signal.SIGKILL):
                raise _KilledError(f"{python} {failure}")
            raise BootError(f"{python} is not a working Python: it {failure}")
        except BaseException:
            await self.process.end()
            raise

    def new_kernel(self, supervisor: SupervisorClient) -> tuple[SupervisedProcess, HostLink]:
        if self.can_fork:
            return super().new_kernel(supervisor)
        self.order("kernel", self.process, link := HostLink())
        return self.process, link

    def suits(self, environment: Mapping[str, str]) -> bool:
        """Whether it would have imported in the same way with these variables."""
        names = _among(environment, self.variables_read) | set(filter(_READ_AT_START.fullmatch, environment))
        return {(name, environment[name]) for name in names} == self.spec.environment

    def on_silence(self, link: HostLink) -> None:
        """Another template can take its place."""
        self.process.kill()
        link.close()


class Templates:
    """The templates of one supervisor."""

    def __init__(self, supervisor: SupervisorClient) -> None:
        self.supervisor = supervisor
        self._kept: dict[TemplateSpec, Template] = {}
        self._read_before: dict[TemplateSpec, set[str]] = {}

    @contextlib.asynccontextmanager
    async def use(self, spec: TemplateSpec, environment: Mapping[str, str]) -> AsyncIterator[Template]:
        """Lend a template that is ready. One that cannot fork is the borrower's to use up.

        The template starts with only those variables that are read before the first cell, so that sessions
        which differ in the others can share it. Each kernel sets the others for itself.
        """
        is_opaque = spec.module_folder or _is_script(spec.python)
        names = {name for name in environment if is_opaque or _READ_AT_START.fullmatch(name)}
        names |= _among(environment, self._read_before.get(spec, set()))
        kills = 0
        while True:
            variables = frozenset((name, environment[name]) for name in names)
            try:
                template = await self._borrow(dataclasses.replace(spec, environment=variables))
            except _KilledError:
                if (kills := kills + 1) == ATTEMPTS:
                    raise
                continue
            except BootError as error:  # A preloaded module may have needed one of the others.
                if not (missed := _among(environment, error.variables_read) - names):
                    raise
            else:
                if not (missed := _among(environment, template.variables_read) - names):
                    break
                self._give_back(template)
                if not template.can_fork:
                    template.process.kill()
            names |= missed
            self._read_before[spec] = self._read_before.pop(spec, set()) | missed
            if len(self._read_before) > _SPECS_REMEMBERED:
                del self._read_before[next(iter(self._read_before))]
        try:
            yield template
        finally:
            self._give_back(template)

    async def _borrow(self, spec: TemplateSpec) -> Template:
        while True:
            template = self._kept.pop(spec, None)
            if template is None or not template.link.is_open:
                template = Template(self.supervisor, spec)
            self._kept[spec] = template
            template.users += 1
            try:
                await asyncio.shield(template.booted)
            except BaseException:
                template.users -= 1
                if template.booted.done() or not template.users:
                    self.retire(template)
                    await template.process.end()
                raise
            if template.can_fork:
                return template
            if self._kept.get(spec) is template:
                self.retire(template)
                return template
            template.users -= 1

    def retire(self, template: Template) -> None:
        """Lend this template no more. It ends when its last borrower has finished."""
        if self._kept.get(template.spec) is template:
            del self._kept[template.spec]

    def _give_back(self, template: Template) -> None:
        template.users -= 1
        if template.can_fork and not template.users and self._kept.get(template.spec) is not template:
            template.process.kill()
        for spare in [kept for kept in list(self._kept.values())[:-MAX_TEMPLATES] if not kept.users]:
            self.retire(spare)
            spare.process.kill()


def _among(environment: Mapping[str, str], read: set[str]) -> set[str]:
    return set(environment) if EVERY_VARIABLE in read else environment.keys() & read


def _is_script(python: str) -> bool:
    """Whether the interpreter is started by a script, such as pyenv's, which may read any variable."""
    try:
        with open(python, "rb", buffering=0) as file:
            return file.read(2) == b"#!"
    except PermissionError:
        return False
