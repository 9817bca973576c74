"""The host's side of one sandbox, from its start to its end.

A sandbox's first process is its supervisor, which cells can neither signal nor inspect. It starts in one of two ways:

- **Forked.** bubblewrap makes the namespaces, and a fork of one of the host's templates enters them. That fork then
  also serves as the sandbox's own template, so nothing is imported again.
- **Launched.** bubblewrap runs a new interpreter, which is slower. This is for other languages' kernels, for preloaded
  modules that the host's template cannot see, and for machines that forbid entering namespaces.

Either way the process confines itself by the same steps (`_kernel/confinement/confining.py`). It reports that it is
ready only if every step has succeeded, so no cell ever runs in a half-made sandbox.

A sandbox that is started ahead shows none of the user's folders. `add_paths` mounts them once a session takes it.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import itertools
import os
import socket
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from langcode._kernel.confinement import packages
from langcode._kernel.files import places
from langcode._kernel.files.tree import PRIVATE, is_within
from langcode._kernel.process.supervisor import Supervisor
from langcode._support.kernel_calls import kernel_side
from langcode._support.telemetry import log
from langcode.errors import SandboxError
from langcode.jupyter._backends.forked.link import HostLink
from langcode.jupyter._backends.forked.seccomp import compile_sandbox_filter
from langcode.jupyter._backends.forked.supervisor import SupervisorClient
from langcode.jupyter._backends.forked.templates import (
    START_ATTEMPTS,
    BootError,
    Forkable,
    Template,
    Templates,
    TemplateSpec,
    UntestedVersionError,
)
from langcode.jupyter._backends.interface import FileView
from langcode.jupyter._backends.local.process import launch_arguments, remove_folder
from langcode.jupyter._backends.sandbox import bubblewrap
from langcode.jupyter._backends.sandbox.advice import advice_after_failure
from langcode.jupyter._backends.sandbox.bubblewrap import PythonInstallation
from langcode.jupyter._backends.sandbox.hosts import AllowedHosts
from langcode.jupyter._backends.sandbox.proxy import MAX_FORWARDED, Proxy
from langcode.jupyter._backends.sandbox.resources import Resources, pool_sizes
from langcode.jupyter._limits import Limits
from langcode.jupyter._sandbox import Sandbox, secret_folders

if TYPE_CHECKING:
    import langcode._kernel.confinement.confining  # noqa: F401

SIZE_LIMITED_CWD = "/tmp/work"
"""The working folder when `Limits.disk_bytes` is set. It exists only inside the sandbox."""
_SHARED_FOLDER_BYTES = 32 << 20
"""When /tmp is limited, the size of the folder for sockets and for chunks of files in transit."""
_MAX_FAILURES = 2
"""After this many sandboxes in a row could not be forked, or be given their paths later, that is no longer tried."""
_FAILURE_SECONDS = 30
"""How long such a failure counts. Its cause, such as a lack of memory or of descriptors, may pass."""
_MAX_ADDED_PATHS = 32
"""A session with more paths than this gets no spare, since `can_add` compares every pair of them."""
_HOLDER_COMMAND = ("/bin/sh", "-c", "echo >&0; read _")
"""Keeps new namespaces alive for a fork to enter. It says on its socket that it runs, and then waits."""
_MAX_REPORTED_DESCRIPTORS = MAX_FORWARDED + 2
"""The first process sends the host a socket for each forwarded port, one for the proxy, and the shared folder."""


def check_paths(sandbox: Sandbox) -> None:
    """Raise `SandboxError` if a path that the sandbox is to show does not exist."""
    for path in (*sandbox.read, *sandbox.write):
        if not os.path.exists(path):
            raise SandboxError(f"Sandbox.read or Sandbox.write lists {path}, which does not exist.")


class RunningSandbox:
    """One sandbox. Call `start` to start it, and always call `close`, even if `start` fails.

    Args:
        host: The templates of the host's supervisor, which owns the sandbox's first process.
        sandbox: What the sandbox may reach.
        limits: The limits to enforce on it.
        installation: The Python that it shows.
        cwd: Its working folder, or "" if `add_paths` will give it one.
        environment: The session's environment variables.
        allowed: The hosts that it may connect to. If given, this overrides `sandbox.network`.

    Attributes:
        environment: The variables for its kernels: the session's, plus those for the proxy and the limits.
        supervisor: The sandbox's own supervisor. `start` sets this and the next attribute.
        templates: The templates that this supervisor has started as programs.
        own_template: The first process in its role as a template. None if the sandbox was launched, or if that
            process's imports are out of date.
        wheels: A folder on the host that the sandbox can read, for the packages that it is to install.
    """

    supervisor: SupervisorClient
    templates: Templates

    def __init__(
        self,
        host: Templates,
        sandbox: Sandbox,
        limits: Limits,
        installation: PythonInstallation,
        cwd: str,
        environment: dict[str, str],
        allowed: AllowedHosts | None = None,
    ) -> None:
        check_paths(sandbox)
        self._host, self._sandbox, self._limits = host, sandbox, limits
        self.installation, self.cwd = installation, cwd
        if allowed is None and not isinstance(sandbox.network, bool) and sandbox.network:
            allowed = AllowedHosts(sandbox.network)
        self._proxy = Proxy(allowed) if allowed else None
        self._network_options = () if sandbox.network is True and not allowed else ("--unshare-net",)
        self._set_environment(environment)
        self._source_template: Template | None = None
        """The host's template that this sandbox was forked from."""
        self.own_template: Forkable | None = None
        self._process = host.supervisor.new_process()
        self._cleanup = contextlib.ExitStack()
        self._root = tempfile.mkdtemp(prefix="box-", dir=host.supervisor.folder)
        self._shared_folder, self.wheels = os.path.join(self._root, "run"), os.path.join(self._root, "wheels")
        self._tmp_bytes = limits.disk_bytes or limits.tmp_bytes
        self._tmp = None if self._tmp_bytes else os.path.join(self._root, "tmp")
        """The host's folder that is the sandbox's /tmp, if there is one."""
        self._hidden: list[str] = []
        """The paths at which the sandbox has an empty folder, in place of one of langcode's."""
        self._own_mounts: list[bubblewrap.Mount] = []
        """The mounts other than those of the user's paths."""

    def _set_environment(self, environment: dict[str, str]) -> None:
        environment = pool_sizes(self._limits) | environment | {packages.VARIABLE: packages.FOLDER}
        self.environment = self._proxy.environment(environment) if self._proxy else environment

    def change_environment(self, environment: dict[str, str]) -> bool:
        """Give a spare sandbox the variables of the session that takes it. Return whether that session can use it."""
        self._set_environment(environment)
        is_current = self.supervisor.is_alive and not self.installation.has_changed
        return (
            is_current and self._source_template is not None and self._source_template.suits(self.environment)
        )

    @property
    def writable(self) -> list[str]:
        """The host's paths that the sandbox can write."""
        return [] if self._limits.disk_bytes or not self.cwd else [self.cwd, *map(str, self._sandbox.write)]

    @property
    def readable(self) -> list[str]:
        """The host's paths in `Sandbox.read`."""
        return list(map(str, self._sandbox.read))

    @property
    def _guarded(self) -> list[str]:
        """The paths that stay read-only even if they are inside a writable folder."""
        return [*self._hidden, *self.readable, *self.installation.paths]

    @property
    def file_view(self) -> FileView:
        """How its cells see the files."""
        mounts: dict[str, str | None] = {"/tmp": self._tmp or PRIVATE, **dict.fromkeys(self._guarded)}
        mounts |= {path: os.path.realpath(path) for path in self.writable}
        ours = [self.environment.get("XDG_CACHE_HOME", "/tmp/.cache"), "/tmp/.ipython"]
        return FileView(self.cwd, mounts.get(self.cwd), ours, mounts, bool(self._sandbox.network))

    @property
    def description(self) -> dict[str, Any]:
        """What a kernel is told about its sandbox, to explain errors and to find the interpreter's packages."""
        bounds = {name: getattr(self._limits, name) for name in ("disk_bytes", "tmp_bytes", "processes")}
        return {**bounds, "network": self._sandbox.network, "import_path": self.installation.import_path}

    async def start(self, preload: tuple[str, ...] | None) -> None:
        """Fork the sandbox from a template that has imported `preload`. Launch it if `preload` is None, or that fails.

        Raises:
            SandboxError: If the sandbox could not be set up, or a limit cannot be enforced.
        """
        self._resources = Resources(self._limits)
        self._cleanup.callback(self._resources.remove)
        self._command = self._prepare_folders()
        failures = self._recent_failures((preload, self._network_options))
        if preload is None or len(failures) >= _MAX_FAILURES:
            await self._launch()
        elif obstacle := await self._fork(preload):
            await self._launch()
            log.info(
                "A sandbox on %s started slowly, because it could not be forked: %s",
                self.installation.executable,
                obstacle,
            )
            failures.append(time.monotonic())
        else:
            failures.clear()

    def _recent_failures(self, step: object) -> list[float]:
        """Return the times at which a step has recently failed. The caller adds to the list, or clears it."""
        failures = self.installation.failures.setdefault(step, [])
        failures[:] = [when for when in failures if time.monotonic() - when < _FAILURE_SECONDS]
        return failures

    def _prepare_folders(self) -> list[str]:
        """Make the sandbox's own folders, and return the bubblewrap command that mounts them and the user's."""
        size, user_paths = self._tmp_bytes, self.writable + self.readable
        os.mkdir(self.wheels, 0o700)
        options = ["--unshare-pid", "--as-pid-1", *self._network_options]
        mounts = bubblewrap.common_mounts(self.installation, user_paths)
        if self._tmp is None:  # The size of a tmpfs enforces `Limits.disk_bytes` or `Limits.tmp_bytes`.
            mounts += [("--size", str(size), "--tmpfs", folder) for folder in ("/tmp", "/dev/shm")]
            if self._limits.disk_bytes:
                mounts.append(("--dir", self.cwd))
            mounts.append(("--size", str(_SHARED_FOLDER_BYTES), "--tmpfs", self._shared_folder))
            options += ["--remount-ro", "/dev"]
        else:
            os.mkdir(self._tmp, 0o700)
            os.mkdir(self._shared_folder, 0o700)
            mounts += [("--bind", self._tmp, "/tmp"), ("--bind", self._shared_folder, self._shared_folder)]
        mounts += bubblewrap.read_only([self.wheels])
        self._hidden = self._folders_to_hide(user_paths)
        # These win over a path of the user's with the same name.
        covers: list[bubblewrap.Mount] = [("--tmpfs", folder) for folder in self._hidden]
        options += [word for folder in self._hidden for word in ("--remount-ro", folder)]
        covers += bubblewrap.pinned(self._guarded, self.writable)
        if self._proxy:
            hosts = Path(self._root, "hosts")
            hosts.write_text(self._proxy.hosts_file())
            covers.append(("--ro-bind", str(hosts), "/etc/hosts"))
        if not self._network_options:
            covers += bubblewrap.read_only(["/etc/resolv.conf", "/etc/hosts"])
        self._own_mounts = mounts + covers
        mounts += bubblewrap.read_only(self.readable)
        mounts += [("--bind", path, path) for path in self.writable]
        return bubblewrap.command(mounts + covers, options)

    def _folders_to_hide(self, user_paths: Sequence[str]) -> list[str]:
        """Return each path at which the sandbox would see the host's private folder, the journals, or a secret folder.

        The first has other kernels' sockets and files. A cell that could edit a journal could make the host write
        anywhere during an undo.
        """
        host_folder, journals = self._host.supervisor.folder, places.home()
        shown_journals = _seen_through(user_paths, journals)
        if shown_journals:
            places.prepare(journals)  # A folder must exist before a mount can cover it.
        shown = [
            path for folder in (host_folder, *secret_folders) for path in _seen_through(user_paths, folder)
        ]
        return list(dict.fromkeys([host_folder, *shown, *shown_journals]))

    def can_add(self, paths: Sequence[str]) -> bool:
        """Whether `add_paths` can show these paths in a sandbox like this one.

        It cannot if one is inside another, or if one overlaps something else that the sandbox shows or hides. The
        order of the mounts then matters, so bubblewrap must make them all.
        """
        if not paths:
            return True
        if len(paths) > _MAX_ADDED_PATHS:
            return False
        others = [mount[-1] for mount in self._own_mounts]
        pairs = [*itertools.permutations(paths, 2), *itertools.product(others, paths)]
        pairs += [(path, other) for path in paths for other in others if other != "/tmp"]
        return (
            not any(is_within(inner, outer) for inner, outer in pairs)
            and self._folders_to_hide(paths) == [self._host.supervisor.folder]
            and len(self._recent_failures("add_paths")) < _MAX_FAILURES
        )

    async def add_paths(self, sandbox: Sandbox, cwd: str | None) -> bool:
        """Show the paths of `sandbox`, and the working folder if it has none yet. No cell may have run here.

        Returns whether that worked. If it did not, the sandbox must be closed.
        """
        paths = {str(path): False for path in sandbox.read}
        paths |= {str(path): True for path in (*sandbox.write, cwd) if path}
        if not paths:
            return True
        with contextlib.closing(HostLink()) as link:
            self._host.supervisor.ask(
                Supervisor.mount_in_sandbox, self._process.tag, paths=paths, descriptors=[link.far_end]
            )
            link.close_far_end()
            answer = await asyncio.shield(link.first) or {"error": "it has ended"}
        failures = self._recent_failures("add_paths")
        if answer["error"] is not None:
            log.info("A sandbox started slowly, because its spare could not be used: %s", answer["error"])
            failures.append(time.monotonic())
            return False
        failures.clear()
        self._sandbox, self.cwd = sandbox, cwd or self.cwd
        return True

    async def _fork(self, preload: tuple[str, ...]) -> str | None:
        """Try to fork the sandbox from a template. Return None if that worked, and otherwise the reason."""
        # The template runs under bubblewrap too, so that its imports see the files that they would see in a sandbox.
        # It has no namespace of process ids, since its end would then kill every sandbox that was forked from it.
        mounts = [*bubblewrap.common_mounts(self.installation, []), ("--tmpfs", "/tmp")]
        wrapper = bubblewrap.command(mounts, self._network_options)
        spec = TemplateSpec(self.installation.executable, preload, wrapper=tuple(wrapper))
        for _ in range(START_ATTEMPTS):
            try:
                async with self._host.use(spec, self.environment) as template:
                    if not template.can_fork:
                        template.process.kill()
                        return "the preloaded modules cannot be forked"
                    answer = await self._order_fork(template)
                    if answer is not None and "stale" not in answer:
                        return answer.get("cannot_enter")
                    self._host.retire(template)
            except (BootError, UntestedVersionError) as error:
                return str(error)
        return "its template died or was out of date at every try"

    async def _order_fork(self, template: Template) -> dict[str, Any] | None:
        """Have bubblewrap make the namespaces, and a fork of the template enter them.

        Returns:
            The fork's answer, or None if it gave none. The sandbox is ready unless the answer has the key "stale"
            (the template's imports are out of date) or "cannot_enter".
        """
        holder = self._host.supervisor.new_process()
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as on_failure:
            link = on_failure.enter_context(contextlib.closing(HostLink(_MAX_REPORTED_DESCRIPTORS)))
            stack.callback(link.close_unclaimed)
            orders = on_failure.enter_context(contextlib.closing(HostLink()))
            holders_end, forks_end = map(stack.enter_context, socket.socketpair())
            # With this option, the holder's message tells the fork the holder's process id.
            forks_end.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
            stack.callback(holder.kill)
            # A process may enter only user namespaces that were made inside its own, so the holder starts there.
            holder.spawn_in_namespace_of(
                template.pid, [*self._command, *_HOLDER_COMMAND], holders_end.fileno()
            )
            holders_end.close()
            process = self._process = self._host.supervisor.new_process()
            template.order("sandbox", process, link)
            self._send_settings(link, [forks_end.fileno(), orders.far_end])
            forks_end.close()
            orders.close_far_end()
            answer = await template.wait_for_answer(link)
            if answer is None or answer.keys() & {"stale", "cannot_enter"}:
                process.kill()
                return answer
            self._accept_report(link, answer)
            process.adopt(answer["pid"])
            self.own_template, self._source_template = Forkable(orders, process), template
            self._cleanup.push(on_failure.pop_all())
            self._cleanup.callback(self.own_template.close_links)
            return answer

    async def _launch(self) -> None:
        link = self._cleanup.enter_context(contextlib.closing(HostLink(_MAX_REPORTED_DESCRIPTORS)))
        self._cleanup.callback(link.close_unclaimed)
        process = self._process = self._host.supervisor.new_process()
        arguments = launch_arguments(kernel_side.confinement.confining.main)
        argv = [*self._command, self.installation.executable, "-I", "-S", *arguments]
        await process.spawn(argv, {}, "/", link)
        self._send_settings(link, [])
        answer = await asyncio.shield(link.first)
        if answer is None:
            failure = await process.explain_failure()
            advice = advice_after_failure(self._command[0])
            raise SandboxError(f"The sandbox could not be set up: bwrap {failure}\n{advice}")
        self._accept_report(link, answer)

    def _send_settings(self, link: HostLink, descriptors: list[int]) -> None:
        """Tell the first process how to confine itself. The cgroups to join are sent after `descriptors`."""
        limits, pin_cpus = self._limits, self._resources.settings["cores"] is not None
        instructions = b""
        if self._sandbox.seccomp or pin_cpus:
            instructions = compile_sandbox_filter(
                refuse_dangerous=self._sandbox.seccomp,
                pin_cpus=pin_cpus,
                refuse_reserving=bool(limits.tmp_bytes),
            )
        settings = {
            **self._resources.settings,
            "filter": instructions.hex(),
            "listen": list(self._proxy.listeners) if self._proxy else [],
            "share": self._shared_folder if self._tmp_bytes else None,
            "total_memory_bytes": limits.total_memory_bytes,
        }
        with contextlib.ExitStack() as stack:
            files = [
                stack.enter_context(open(f"{each}/cgroup.procs", "wb")) for each in self._resources.cgroups
            ]
            link.send(settings, [*descriptors, *(file.fileno() for file in files)])

    def _accept_report(self, link: HostLink, answer: dict[str, Any]) -> None:
        """Finish the start, given the first process's report and the descriptors that it opened for the host."""
        descriptors = answer["descriptors"]
        if "error" in answer:
            raise SandboxError(f"The sandbox could not be set up: {answer['error']}")
        expected = len(self._proxy.listeners) if self._proxy else 0
        if self._tmp_bytes:
            expected += 1
        if len(descriptors) != expected:  # Linux drops those that the host has no room for.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        shared = descriptors.pop() if self._tmp_bytes else None
        if self._proxy:
            self._proxy.serve([socket.socket(fileno=descriptors.pop(0)) for _ in list(descriptors)])
        if shared is not None:
            # The shared folder is mounted only inside the sandbox. A link gives it the same path on the host.
            self._cleanup.callback(os.close, shared)
            os.symlink(f"/proc/{os.getpid()}/fd/{shared}", self._shared_folder)
        if self._resources.cgroups:
            self._process.remove_afterwards(self._resources.cgroups)
        self.supervisor = SupervisorClient(self._shared_folder, link)
        self.templates = Templates(self.supervisor)

    async def close(self) -> None:
        """Kill every process in the sandbox, and remove its files, except a working folder on the host."""
        with anyio.CancelScope(shield=True):
            if self._proxy:
                self._proxy.close()
            await self._process.end()
            self._cleanup.close()
            for folder in filter(None, (self.wheels, self._shared_folder, self._tmp)):
                with contextlib.suppress(OSError):  # They are often empty, and this needs no thread.
                    os.rmdir(folder)
            await remove_folder(self._root)


def _seen_through(user_paths: Sequence[str], folder: str) -> list[str]:
    """Return the paths at which a real folder of the host's appears inside the user's paths, which may be links."""
    real = {path: os.path.realpath(path) for path in user_paths}
    return [
        os.path.normpath(os.path.join(path, os.path.relpath(folder, source)))
        for path, source in real.items()
        if is_within(folder, source)
    ]
