"""One sandbox, from its start to its end. `kernel/sandbox/` is the other side.

Its first process is its supervisor, which cells can neither signal nor read. There are two ways to get one:

- **Forked.** bubblewrap makes the namespaces, and a fork of a warm template enters them. That process also
  serves as the sandbox's template, so nothing is imported again.
- **Launched.** bubblewrap runs a new interpreter. This is for other languages' kernels, for modules that the warm
  template cannot see, and for machines that forbid entering namespaces.

Either way the process confines itself by the same steps, and reports for work only when all have succeeded.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import anyio

from langcode._kernel.confinement import packages
from langcode._kernel.files import places
from langcode._kernel.files.tree import PRIVATE
from langcode._support.log import log
from langcode.errors import SandboxError
from langcode.jupyter._backends.forked.link import HostLink
from langcode.jupyter._backends.forked.seccomp import compile_filter
from langcode.jupyter._backends.forked.supervisor import LAUNCHER, SupervisorClient
from langcode.jupyter._backends.forked.templates import (
    ATTEMPTS,
    BootError,
    Forkable,
    Template,
    Templates,
    TemplateSpec,
    UntestedVersionError,
)
from langcode.jupyter._backends.interface import FileView
from langcode.jupyter._backends.local.process import remove_folder
from langcode.jupyter._backends.sandbox import bubblewrap
from langcode.jupyter._backends.sandbox.hosts import AllowedHosts
from langcode.jupyter._backends.sandbox.interpreter import PythonInstallation
from langcode.jupyter._backends.sandbox.proxy import MAX_FORWARDED, Proxy
from langcode.jupyter._backends.sandbox.resources import Resources, pool_sizes
from langcode.jupyter._limits import Limits
from langcode.jupyter._sandbox import Sandbox

CAPPED_CWD = "/tmp/work"
"""The working folder under `Limits.disk_bytes`. It exists only in the sandbox."""
_SHARED_BYTES = 32 << 20
"""Under `Limits.disk_bytes`, the size of the folder for sockets and for chunks of files on their way."""
_FAILURES = 2
"""After this many forks in a row have failed where a launch worked, sandboxes are launched."""
_FAILURE_SECONDS = 30
"""How long a failure counts. Its cause may pass, as a lack of memory or of descriptors does."""
_HOLD_NAMESPACES = ("/bin/sh", "-c", "echo >&0; read _")


class RunningSandbox:
    """A sandbox that is made by `start`, and must be closed even if that fails.

    Attributes:
        environment: For its kernels.
        supervisor: Its own, once it has started.
        templates: Those that its supervisor starts as programs.
        warm: Its first process as a template, if it was forked and its imports are still current.
        wheels: A folder of the host's that it can read.
    """

    supervisor: SupervisorClient
    templates: Templates
    file_view: FileView

    def __init__(
        self,
        host: Templates,
        sandbox: Sandbox,
        limits: Limits,
        interpreter: PythonInstallation,
        cwd: str,
        environment: dict[str, str],
        allowed: AllowedHosts | None = None,
    ) -> None:
        """`allowed` takes the place of `sandbox.network`."""
        for path in (*sandbox.read, *sandbox.write):
            if not os.path.exists(path):
                raise SandboxError(f"The sandbox is to show {path}, which does not exist.")
        self._host, self._sandbox, self._limits = host, sandbox, limits
        self.interpreter, self.cwd = interpreter, cwd
        if allowed is None and not isinstance(sandbox.network, bool) and sandbox.network:
            allowed = AllowedHosts(sandbox.network)
        self._proxy = Proxy(allowed) if allowed else None
        self._network_options = () if sandbox.network is True and not allowed else ("--unshare-net",)
        self._set_environment(environment)
        self._template: Template | None = None
        self.warm: Forkable | None = None
        self._process = host.supervisor.new_process()
        self._cleanup = contextlib.ExitStack()
        self._root = tempfile.mkdtemp(prefix="box-", dir=host.supervisor.folder)
        self._shared, self.wheels = os.path.join(self._root, "run"), os.path.join(self._root, "wheels")

    def _set_environment(self, environment: dict[str, str]) -> None:
        environment = pool_sizes(self._limits) | environment | {packages.VARIABLE: packages.FOLDER}
        self.environment = self._proxy.environment(environment) if self._proxy else environment

    def take_environment(self, environment: dict[str, str]) -> bool:
        """Give an unused sandbox another session's variables, and say whether it is still right for them."""
        self._set_environment(environment)
        is_current = self.supervisor.is_alive and not self.interpreter.has_changed
        return is_current and self._template is not None and self._template.suits(self.environment)

    @property
    def writable(self) -> list[str]:
        """The host's paths that it can write."""
        return [] if self._limits.disk_bytes else [self.cwd, *map(str, self._sandbox.write)]

    @property
    def readable(self) -> list[str]:
        """The host's paths that `Sandbox.read` adds."""
        return list(map(str, self._sandbox.read))

    @property
    def description(self) -> dict[str, Any]:
        """What its kernels are told of it."""
        bounds = {"disk_bytes": self._limits.disk_bytes, "processes": self._limits.processes}
        return {**bounds, "network": self._sandbox.network, "import_path": self.interpreter.import_path}

    async def start(self, preload: tuple[str, ...] | None) -> None:
        """Fork the sandbox from a template that has imported `preload`, or launch it if that is None or fails.

        Raises:
            SandboxError: It could not be set up, or a limit cannot be enforced.
        """
        self._resources = Resources(self._limits)
        self._cleanup.callback(self._resources.remove)
        self._command = self._prepare_folders()
        import_path = self.environment.get("PYTHONPATH", "").split(os.pathsep)
        given = self.writable + self.readable
        failures = self.interpreter.failed_forks.setdefault((preload, self._network_options), [])
        failures[:] = [when for when in failures if time.monotonic() - when < _FAILURE_SECONDS]
        if (
            preload is None
            or len(failures) >= _FAILURES
            or any(bubblewrap.is_within(p, given) for p in import_path)
        ):
            await self._launch()
        elif obstacle := await self._fork(preload):
            await self._launch()
            log.info("A sandbox on %s started slowly: %s", self.interpreter.executable, obstacle)
            failures.append(time.monotonic())
        else:
            failures.clear()

    def _prepare_folders(self) -> list[str]:
        """Make the sandbox's own folders, and return bubblewrap's command."""
        size, host_folder = self._limits.disk_bytes, self._host.supervisor.folder
        os.mkdir(self.wheels, 0o700)
        options = ["--unshare-pid", "--as-pid-1", "--remount-ro", host_folder, *self._network_options]
        mounts: list[bubblewrap.Mount]
        tmp = None if size else os.path.join(self._root, "tmp")
        if tmp is None:
            mounts = [("--size", str(size), "--tmpfs", folder) for folder in ("/tmp", "/dev/shm")]
            mounts += [("--dir", self.cwd), ("--size", str(_SHARED_BYTES), "--tmpfs", self._shared)]
            options += ["--remount-ro", "/dev"]
        else:
            os.mkdir(tmp, 0o700)
            os.mkdir(self._shared, 0o700)
            mounts = [("--bind", tmp, "/tmp"), ("--bind", self._shared, self._shared)]
        mounts += bubblewrap.read_only([*self.readable, self.wheels])
        mounts += [("--bind", path, path) for path in self.writable]
        # Other kernels' sockets and all journals are hidden, even if a folder above them is shown.
        hidden = [host_folder, *self._journals_as_shown()]
        mounts += [("--tmpfs", folder) for folder in hidden]
        options += [word for folder in hidden[1:] for word in ("--remount-ro", folder)]
        guarded = [*hidden, *self.readable, *self.interpreter.paths]
        mounts += bubblewrap.pinned(guarded, self.writable)
        self.file_view = self._describe_files(guarded, tmp)
        if self._proxy:
            hosts = Path(self._root, "hosts")
            hosts.write_text(self._proxy.hosts_file())
            mounts.append(("--ro-bind", str(hosts), "/etc/hosts"))
        if not self._network_options:
            mounts += bubblewrap.read_only(["/etc/resolv.conf", "/etc/hosts"])
        return bubblewrap.command(self.interpreter, mounts, self.writable + self.readable, options)

    def _journals_as_shown(self) -> list[str]:
        """Where the folder of journals would be seen. A cell that could write one could have an undo write anywhere."""
        home, real = places.home(), {path: os.path.realpath(path) for path in self.writable + self.readable}
        shown = [
            os.path.normpath(os.path.join(path, os.path.relpath(home, source)))
            for path, source in real.items()
            if bubblewrap.is_within(home, [source])
        ]
        if shown:
            places.prepare(home)
        return shown

    def _describe_files(self, read_only: list[str], tmp: str | None) -> FileView:
        mounts: dict[str, str | None] = {"/tmp": tmp or PRIVATE, **dict.fromkeys(read_only)}
        mounts |= {path: os.path.realpath(path) for path in self.writable}
        ours = [self.environment.get("XDG_CACHE_HOME", "/tmp/.cache"), "/tmp/.ipython"]
        return FileView(self.cwd, mounts.get(self.cwd), ours, mounts, bool(self._sandbox.network))

    async def _fork(self, preload: tuple[str, ...]) -> str | None:
        """Return why the sandbox could not be forked, or None if it was."""
        # The template's imports see what they would in a sandbox. It keeps the host's process ids, since a
        # namespace of its own would take every sandbox with it when it ended.
        wrapper = bubblewrap.command(self.interpreter, [("--tmpfs", "/tmp")], [], self._network_options)
        spec = TemplateSpec(self.interpreter.executable, preload, wrapper=tuple(wrapper))
        for _ in range(ATTEMPTS):
            try:
                async with self._host.use(spec, self.environment) as template:
                    if not template.can_fork:
                        template.process.kill()
                        return "the preloaded modules cannot be forked"
                    answer = await self._order(template)
                    if answer is not None and "stale" not in answer:
                        return answer.get("cannot_enter")
                    self._host.retire(template)
            except (BootError, UntestedVersionError) as error:
                return str(error)
        return "its template keeps ending"

    async def _order(self, template: Template) -> dict[str, Any] | None:
        holder = self._host.supervisor.new_process()
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as on_failure:
            link = on_failure.enter_context(contextlib.closing(HostLink(MAX_FORWARDED + 2)))
            orders = on_failure.enter_context(contextlib.closing(HostLink()))
            holders_end, forks_end = map(stack.enter_context, socket.socketpair())
            forks_end.setsockopt(
                socket.SOL_SOCKET, socket.SO_PASSCRED, True
            )  # Tells the fork who holds them.
            stack.callback(holder.kill)
            # A process may enter only those user namespaces that were made inside its own.
            holder.spawn_beside(template.pid, [*self._command, *_HOLD_NAMESPACES], holders_end.fileno())
            holders_end.close()
            process = self._process = self._host.supervisor.new_process()
            template.order("sandbox", process, link)
            self._send_settings(link, [forks_end.fileno(), orders.far_end])
            forks_end.close()
            orders.close_far_end()
            answer = await template.answer(link)
            if answer is None or answer.keys() & {"stale", "cannot_enter"}:
                process.kill()
                return answer
            self._finish(link, answer)
            process.adopt(answer["pid"])
            self.warm, self._template = Forkable(orders, process), template
            self._cleanup.push(on_failure.pop_all())
            self._cleanup.callback(self.warm.close_links)
            return answer

    async def _launch(self) -> None:
        link = self._cleanup.enter_context(contextlib.closing(HostLink(MAX_FORWARDED + 2)))
        process = self._process = self._host.supervisor.new_process()
        argv = [*self._command, self.interpreter.executable, "-I", "-S", LAUNCHER, "confinement.supervisor"]
        await process.spawn(argv, {}, "/", link)
        self._send_settings(link, [])
        answer = await asyncio.shield(link.first)
        if answer is None:
            failure = await process.explain_failure()
            raise SandboxError(f"The sandbox could not be set up: bwrap {failure}\n{bubblewrap.cure()}")
        self._finish(link, answer)

    def _send_settings(self, link: HostLink, descriptors: list[int]) -> None:
        limits, pins_cpus = self._limits, self._resources.settings["cores"] is not None
        is_filtered = self._sandbox.seccomp or pins_cpus
        settings = {
            **self._resources.settings,
            "filter": compile_filter(general=self._sandbox.seccomp, pin_cpus=pins_cpus).hex()
            if is_filtered
            else "",
            "listen": list(self._proxy.listeners) if self._proxy else [],
            "share": self._shared if limits.disk_bytes else None,
            "total_memory_bytes": limits.total_memory_bytes,
        }
        with contextlib.ExitStack() as stack:
            files = [
                stack.enter_context(open(f"{each}/cgroup.procs", "wb")) for each in self._resources.cgroups
            ]
            link.send(settings, [*descriptors, *(file.fileno() for file in files)])

    def _finish(self, link: HostLink, answer: dict[str, Any]) -> None:
        """Take up the first process's report, with the descriptors that it opened for the host."""
        descriptors = answer["descriptors"]
        if "error" in answer:
            raise SandboxError(f"The sandbox could not be set up: {answer['error']}")
        if len(descriptors) != bool(self._limits.disk_bytes) + len(
            self._proxy.listeners if self._proxy else ()
        ):
            for descriptor in descriptors:
                os.close(descriptor)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        shared = descriptors.pop() if self._limits.disk_bytes else None
        if self._proxy:
            self._proxy.serve([socket.socket(fileno=descriptor) for descriptor in descriptors])
        if shared is not None:  # The folder has one path for both sides, though it is mounted only inside.
            self._cleanup.callback(os.close, shared)
            os.symlink(f"/proc/{os.getpid()}/fd/{shared}", self._shared)
        if self._resources.cgroups:
            self._process.remove_afterwards(self._resources.cgroups)
        self.supervisor = SupervisorClient(self._shared, link)
        self.templates = Templates(self.supervisor)

    async def close(self) -> None:
        """End every process in it, and remove its files."""
        with anyio.CancelScope(shield=True):
            if self._proxy:
                self._proxy.close()
            await self._process.end()
            self._cleanup.close()
            await remove_folder(self._root)
