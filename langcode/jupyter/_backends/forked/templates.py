"""Templates: processes that have done a kernel's imports, and wait to be forked into kernels.

Sessions share a template if they use the same interpreter and preloaded modules. Their environment variables may
differ, except in those that were read while the template started. For example, two sessions with different values
of `API_TOKEN` share a template, unless a preloaded module reads `API_TOKEN` as it is imported.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import re
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from langcode._kernel.forking.staleness import EVERY_VARIABLE
from langcode._support.kernel_calls import kernel_side
from langcode._support.launching import EarlyTemplate, early_templates
from langcode._support.loops import core
from langcode.errors import KernelError
from langcode.jupyter._backends.forked.link import HostLink
from langcode.jupyter._backends.forked.supervisor import SupervisedProcess, SupervisorClient, host_supervisor
from langcode.jupyter._backends.local.process import ensure_folder, launch_arguments, remove_folder

if TYPE_CHECKING:
    import langcode._kernel.forking.boot  # noqa: F401

MAX_TEMPLATES = 4
"""A supervisor keeps this many templates. The least recently used one is ended, but its kernels keep running."""

START_ATTEMPTS = 3
"""How many times a start is tried, if the new process is killed or its template is out of date."""

_SPECS_REMEMBERED = 64
_SILENT_SECONDS = 3
"""A fork takes milliseconds, so a process that has answered no order to fork for this long has hung."""

_READ_AT_START = re.compile(
    r"""
    PATH | HOME | TMPDIR | TEMP | TMP | TZ | TZDIR | LANG | LANGUAGE | LOCPATH | GCONV_PATH | VIRTUAL_ENV
    | LANGCODE_(SANDBOX_PACKAGES|NOTEBOOK) | _?PYTHON.* | .*_THREADS | .*_VISIBLE_DEVICES | SSL_CERT_(FILE|DIR)
    | ( LD | LC | XDG | GLIBC | MALLOC | MIMALLOC | OPENSSL | CONDA | PYENV | SETUPTOOLS | COV | COVERAGE | FONTCONFIG
      | OMP | GOMP | KMP | MKL | OPENBLAS | BLIS | TBB | NPY | ARROW | POLARS | RAYON | RUST | GDAL | PROJ | QT | GRPC
      | CUDA | CUBLAS | CUDNN | NCCL | HIP | HSA | TORCH | PYTORCH | ATEN | DNNL | ONEDNN | TF | XLA | JAX ) _.*
    """,
    re.VERBOSE,
)
"""Variables that Python itself or a native library may read as it loads. A template sees only Python code's reads."""


class UntestedVersionError(KernelError):
    """The interpreter has versions of ipykernel and IPython with which forking is untested. The message names them."""


class BootError(KernelError):
    """A template ended before it was ready.

    Attributes:
        variables_read: The environment variables that its imports had looked for by then.
    """

    def __init__(self, message: str, variables_read: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.variables_read = set(variables_read)


class _KilledError(BootError):
    """The template was killed from outside, as by Linux when memory is short. Another try may succeed."""


@dataclasses.dataclass(frozen=True)
class TemplateSpec:
    """Everything that is fixed once a template has started, and so is the same for all its forks.

    Attributes:
        python: The interpreter.
        preload: The modules to import.
        module_folder: The working folder, if a preloaded module is found there. Otherwise "".
        wrapper: For a template that forks into sandboxes, the bubblewrap command that runs the interpreter.
        environment: The variables that the template starts with. `Templates.use` fills this in.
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
        self._orders_answered = 0
        self._spare: tuple[SupervisedProcess, HostLink] | None = None

    def new_kernel(self, supervisor: SupervisorClient) -> tuple[SupervisedProcess, HostLink]:
        """Return a fork and the link to it. The fork becomes a kernel when it is sent its settings."""
        spare, self._spare = self._spare, None
        if spare is not None and spare[1].is_open:
            return spare
        return self._order_kernel("kernel", supervisor)

    def _order_kernel(self, op: str, supervisor: SupervisorClient) -> tuple[SupervisedProcess, HostLink]:
        process, link = supervisor.new_process(), HostLink()
        self.order(op, process, link)
        return process, link

    def prepare_spare(self, supervisor: SupervisorClient) -> None:
        """Fork now, for the next call of `new_kernel`.

        Most of a kernel's start is spent on the fork, and on copying the memory pages that its first cell writes.
        A spare does both while it waits.
        """
        if self.link.is_open and (self._spare is None or not self._spare[1].is_open):
            with contextlib.suppress(OSError):
                self._spare = self._order_kernel("spare", supervisor)

    def close_links(self) -> None:
        """Close the links to this process and to its spare, which makes both exit."""
        self.link.close()
        if self._spare is not None:
            spare_process, spare_link = self._spare
            spare_process.kill()
            spare_link.close()

    def order(self, op: str, child: SupervisedProcess, link: HostLink) -> None:
        """Order a fork, which takes the tag of `child` and answers on `link`.

        `op` is "kernel", "spare" or "sandbox".
        """
        self.link.send({"op": op, "tag": child.tag}, [link.far_end])
        link.close_far_end()

    async def wait_for_answer(self, link: HostLink) -> dict[str, Any] | None:
        """Return the first message on the link of an order, or None if the link closes without one."""
        while not link.first.done():
            answered_before = self._orders_answered
            # Two waits, because one could run out just because the host was suspended, as by Ctrl-Z.
            for _ in range(2):
                if not link.first.done():
                    await asyncio.wait([link.first], timeout=_SILENT_SECONDS / 2)
            if not link.first.done() and answered_before == self._orders_answered:
                self.on_silence(link)
        self._orders_answered += 1
        return link.first.result()

    def on_silence(self, link: HostLink) -> None:
        """Handle a hang. A checkpoint cannot be replaced, so just send SIGCONT, in case the process was stopped."""
        self.process.resume()


class Template(Forkable):
    """A template that is started as a program of its own. Making this object starts it, unless `early` is given.

    Attributes:
        booted: Done once the template is ready, or has failed.
        borrowers: How many starts are using the template now.
        can_fork: False if its imports left something that a fork would break, such as a thread. Such a template
            becomes one kernel itself.
        pid: The id of the Python process, and not of a wrapper around it.
        variables_read: The environment variables that its imports read.
    """

    def __init__(
        self, supervisor: SupervisorClient, spec: TemplateSpec, early: EarlyTemplate | None = None
    ) -> None:
        if early is None:
            super().__init__(HostLink(), supervisor.new_process())
        else:
            super().__init__(HostLink(near=early.link), supervisor.spawned_process(early.tag))
        self.spec, self.borrowers, self.can_fork, self.pid = spec, 0, False, 0
        self.variables_read: set[str] = set()
        self.kernels_started = 0
        self.process.ended.add_done_callback(lambda _: self.close_links())
        self.booted = core.spawn(self._boot(supervisor.folder, early))
        # Reading the exception keeps asyncio from logging it, if every borrower has been cancelled.
        self.booted.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _spawn(self, profile: str) -> None:
        spec = self.spec
        ipython_folder = "/tmp/.ipython" if spec.wrapper else profile
        arguments = launch_arguments(
            kernel_side.forking.boot.main, ipython_folder, spec.module_folder, *spec.preload
        )
        argv, environment = [*spec.wrapper, spec.python, *arguments], dict(spec.environment)
        if spec.wrapper:
            # bubblewrap itself runs unconfined, so it must not load the libraries that these variables name.
            for name in [name for name in environment if name.startswith("LD_")]:
                argv[1:1] = ["--setenv", name, environment.pop(name)]
        await self.process.spawn(argv, environment, profile, self.link)

    async def _boot(self, folder: str, early: EarlyTemplate | None) -> None:
        python = self.spec.python
        try:
            ensure_folder(folder, 0o700)
            profile = early.profile if early else tempfile.mkdtemp(prefix="profile-", dir=folder)
            self.process.ended.add_done_callback(lambda _: core.spawn(remove_folder(profile)))
            if early is None:
                await self._spawn(profile)
            while not (await asyncio.wait([self.link.first], timeout=_SILENT_SECONDS))[0]:
                self.process.resume()  # Imports may really take this long, so the template is not killed.
            match self.link.first.result():
                case {"can_fork": bool(can_fork), "pid": int(pid), "variables_read": list(names)}:
                    self.can_fork, self.pid, self.variables_read = can_fork, pid, set(map(str, names))
                    return
                case {"missing": name}:
                    from langcode._support.install_advice import explain_missing_module

                    raise BootError(explain_missing_module(python, name))
                case {"untested": versions}:
                    raise UntestedVersionError(versions)
                case {"error": error, "variables_read": list(names)}:
                    raise BootError(error, names)
            if early is not None:  # Its output was not kept. If the next try fails too, that says why.
                raise _KilledError(f"{python} ended before it was ready.")
            failure, ended = await self.process.explain_failure(), self.process.ended
            # A wrapper reports a signal as a shell does, by exiting with 128 plus its number.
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
        """Whether the template would have started in the same way with these environment variables."""
        names = _names_read(environment, self.variables_read) | set(
            filter(_READ_AT_START.fullmatch, environment)
        )
        return {(name, environment[name]) for name in names} == self.spec.environment

    def on_silence(self, link: HostLink) -> None:
        """Kill a template that has hung, since a new one can take its place."""
        self.process.kill()
        link.close()


class Templates:
    """The templates of one supervisor."""

    def __init__(self, supervisor: SupervisorClient) -> None:
        self.supervisor = supervisor
        self._kept: dict[TemplateSpec, Template] = {}
        """The least recently used comes first."""
        self._known_reads: dict[TemplateSpec, set[str]] = {}
        """For each spec without its environment, the variables that earlier templates turned out to need."""

    def keep_early(self, early: EarlyTemplate) -> None:
        """Keep a template from `start_early`, for sessions that have exactly its environment variables."""
        spec = TemplateSpec(sys.executable, (), environment=frozenset(early.environment.items()))
        self._kept[spec] = Template(self.supervisor, spec, early)

    @contextlib.asynccontextmanager
    async def use(self, spec: TemplateSpec, environment: Mapping[str, str]) -> AsyncIterator[Template]:
        """Lend a template that is ready, starting one if needed. If it cannot fork, the borrower must use or kill it.

        The template gets only those variables of `environment` that are read before the first cell, so that
        sessions which differ in the others can share it. Each kernel sets the others for itself. Which variables
        the imports read is known only afterwards, so a template that lacked one of them is replaced.
        """
        takes_all = dataclasses.replace(spec, environment=frozenset(environment.items())) in self._kept
        takes_all = takes_all or bool(spec.module_folder) or _is_script(spec.python)
        names = {name for name in environment if takes_all or _READ_AT_START.fullmatch(name)}
        names |= _names_read(environment, self._known_reads.get(spec, set()))
        kills = 0
        while True:
            variables = frozenset((name, environment[name]) for name in names)
            try:
                template = await self._borrow(dataclasses.replace(spec, environment=variables))
            except _KilledError:
                kills += 1
                if kills == START_ATTEMPTS:
                    raise
                continue
            except BootError as error:  # A preloaded module may have failed for lack of a variable.
                missed = _names_read(environment, error.variables_read) - names
                if not missed:
                    raise
            else:
                missed = _names_read(environment, template.variables_read) - names
                if not missed:
                    break
                self._give_back(template)
                if not template.can_fork:
                    template.process.kill()
            names |= missed
            self._known_reads[spec] = self._known_reads.pop(spec, set()) | missed
            if len(self._known_reads) > _SPECS_REMEMBERED:
                del self._known_reads[next(iter(self._known_reads))]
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
            template.borrowers += 1
            try:
                await asyncio.shield(template.booted)
            except BaseException:
                template.borrowers -= 1
                if template.booted.done() or not template.borrowers:
                    self.retire(template)
                    await template.process.end()
                raise
            if template.can_fork:
                return template
            # A template that cannot fork goes to the first borrower. Each of the others starts its own.
            if self._kept.get(spec) is template:
                self.retire(template)
                return template
            template.borrowers -= 1

    def retire(self, template: Template) -> None:
        """Stop lending this template. It is killed when its last borrower has finished."""
        if self._kept.get(template.spec) is template:
            del self._kept[template.spec]

    def _give_back(self, template: Template) -> None:
        template.borrowers -= 1
        if template.can_fork and not template.borrowers and self._kept.get(template.spec) is not template:
            template.process.kill()
        for old in list(self._kept.values())[:-MAX_TEMPLATES]:
            if not old.borrowers:
                self.retire(old)
                old.process.kill()


_by_host_pid: dict[int, Templates] = {}
"""A fork of the host keeps its parent's entry, so that the parent's objects are never finalized there."""


async def host_templates() -> Templates:
    """Return the templates of the host's supervisor, which is started if it is not running."""
    supervisor, pid = await host_supervisor(), os.getpid()
    if pid not in _by_host_pid or _by_host_pid[pid].supervisor is not supervisor:
        _by_host_pid[pid] = Templates(supervisor)
        if early_templates:
            _by_host_pid[pid].keep_early(early_templates.pop())
    return _by_host_pid[pid]


def _names_read(environment: Mapping[str, str], read: set[str]) -> set[str]:
    """Return the names in `environment` that are in `read`, or all of them if an import listed the environment."""
    return set(environment) if EVERY_VARIABLE in read else environment.keys() & read


def _is_script(python: str) -> bool:
    """Whether the interpreter is really a launcher script, such as pyenv's, which may read any variable."""
    try:
        with open(python, "rb", buffering=0) as file:
            return file.read(2) == b"#!"
    except PermissionError:
        return False
