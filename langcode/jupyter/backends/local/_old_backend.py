"""Kernels on this machine: choosing how each one starts, and where."""

from __future__ import annotations

import asyncio
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import anyio

from langcode.errors import KernelError, SandboxError, UsageError
from langcode.jupyter._limits import Limits
from langcode.jupyter._sandbox import Sandbox
from langcode.jupyter.backends._interface import Backend, Kernel
from langcode.jupyter.backends.forked._kernel import ForkedKernel
from langcode.jupyter.backends.forked._site import Site, host_site
from langcode.jupyter.backends.forked._templates import Recipe, UntestedVersionError
from langcode.jupyter.backends.local._environment import find_python, kernel_environment
from langcode.jupyter.backends.local._process_kernel import Placement
from langcode.jupyter.backends.local._stock import StockKernel
from langcode.jupyter.backends.sandbox._bubblewrap import Bubble, remove_folder
from langcode.jupyter.kernel.process import brands

_IPYKERNEL = ["-m", "ipykernel_launcher", "-f", "{connection_file}"]


class OldBackend(Backend):
    def __init__(
        self,
        *,
        env: str | os.PathLike[str] | None,
        cwd: str | os.PathLike[str] | None,
        private_cwd: bool,
        environ: Mapping[str, str] | None,
        inherit_environ: bool,
        kernel_name: str | None,
        preload: Sequence[str],
        limits: Limits,
        sandbox: Sandbox | None,
    ) -> None:
        if not isinstance(sandbox, Sandbox | None):
            raise UsageError(f"sandbox takes a Sandbox(), not {sandbox!r}.")
        if not brands.SUPPORTED and sandbox is not None:
            raise SandboxError("A sandbox needs Linux.")
        if not brands.SUPPORTED and limits.memory_bytes is not None:
            raise UsageError("Limits.memory_bytes needs Linux.")
        self.sandbox = sandbox
        self._limits = limits
        self._preload = (preload,) if isinstance(preload, str) else tuple(preload)
        for name in self._preload:
            if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
                raise UsageError(f"preload takes the names of modules, not {name!r}.")
        self._python = find_python(env)
        self._spec_env: dict[str, str] = {}
        self._spec = self._use_spec(kernel_name, env is not None) if kernel_name is not None else None
        self._environment = kernel_environment(self._python, environ or {}, inherit=inherit_environ)
        defaults = {"HOME": "/tmp", "TMPDIR": "/tmp", "XDG_CACHE_HOME": "/tmp/.cache"} if sandbox else {}
        self._environment |= {
            k: v for k, v in (defaults | self._spec_env).items() if k not in (environ or {})
        }
        self._owns_cwd = cwd is None and (private_cwd or sandbox is not None)
        self._cwd = None if self._owns_cwd else os.path.abspath(os.path.expanduser(cwd or os.curdir))
        if self._cwd is not None and not os.path.isdir(self._cwd):
            raise UsageError(f"cwd is {self._cwd!r}, which is not a folder.")
        self._bubble: Bubble | None = None
        self._placing = asyncio.Lock()

    def _use_spec(self, name: str, env_given: bool) -> Any:
        """Give the kernelspec, or None if it only names an interpreter for ipykernel."""
        from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel

        specs = KernelSpecManager()
        specs.kernel_dirs.insert(0, os.path.join(os.path.dirname(self._python), "../share/jupyter/kernels"))
        try:
            spec = specs.get_kernel_spec(str(name))
        except NoSuchKernel:
            known = ", ".join(sorted(specs.find_kernel_specs()))
            raise KernelError(f"There is no kernel named {name!r}. Installed: {known}.") from None
        self.kernelspec = {"name": name, "display_name": spec.display_name, "language": spec.language}
        self._spec_env = {key: os.path.expandvars(value) for key, value in (spec.env or {}).items()}
        program, *arguments = spec.argv
        if program in ("python", "python3", f"python3.{sys.version_info.minor}"):
            spec.argv = [self._python, *arguments]
        elif os.path.basename(program).startswith("python") and not env_given:
            self._python = find_python(program)
        if [word for word in arguments if not word.startswith("-X")] == _IPYKERNEL:
            return None
        if self._preload and spec.language != "python":
            raise UsageError(f"preload is for Python kernels, and {name!r} runs {spec.language}.")
        return spec

    async def start(self) -> Kernel:
        try:
            async with self._placing:
                placement = await self._place()
            return await (
                self._start_python(placement) if self._spec is None else self._start_spec(placement)
            )
        except OSError as error:
            raise KernelError(f"A kernel could not be started: {error}") from error

    async def _place(self) -> Placement:
        site: Site = await host_site()
        if self._cwd is None:
            self._cwd = tempfile.mkdtemp(prefix="work-", dir=site.folder)
        os.makedirs(self._cwd, exist_ok=True)  # A cell may have removed it.
        if self.sandbox is not None:
            if self._bubble is None or not self._bubble.is_alive:
                await self._close_bubble()
                bubble = Bubble(site)
                try:
                    await bubble.launch(self.sandbox, self._python, self._cwd, self._spec_paths())
                except BaseException:
                    await bubble.close()
                    raise
                self._bubble = bubble
            site = self._bubble
        return Placement(self, site, self._cwd, self._limits)

    def _spec_paths(self) -> list[str]:
        return [self._spec.resource_dir] if self._spec is not None else []

    async def _start_python(self, placement: Placement) -> Kernel:
        here = [os.path.join(placement.cwd, name.partition(".")[0]) for name in self._preload]
        is_here = any(os.path.isdir(path) or os.path.isfile(f"{path}.py") for path in here)
        environment = tuple(sorted(self._environment.items()))
        try:
            recipe = Recipe(self._python, environment, self._preload, placement.cwd if is_here else "")
            return await ForkedKernel.from_template(placement, recipe)
        except UntestedVersionError as versions:
            argv = [self._python, *_IPYKERNEL, "--HistoryManager.enabled=False"]
            return await StockKernel(placement, str(versions)).launch(argv, self._environment, self._preload)

    async def _start_spec(self, placement: Placement) -> Kernel:
        spec = self._spec
        assert spec is not None
        kernel = StockKernel(
            placement, spec.display_name, interrupt_by_message=spec.interrupt_mode == "message"
        )
        argv = [word.replace("{resource_dir}", spec.resource_dir) for word in spec.argv]
        return await kernel.launch(argv, self._environment, self._preload)

    async def _close_bubble(self) -> None:
        bubble, self._bubble = self._bubble, None
        if bubble is not None:
            await bubble.close()

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._close_bubble()
            if self._owns_cwd and self._cwd is not None:
                await remove_folder(self._cwd)
