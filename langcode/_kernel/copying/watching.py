"""What a kernel keeps beside each checkpoint's copy, and what it notes of the cells that run afterwards."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import sys
from types import CodeType
from typing import Any

from ..files.descriptors import Descriptor, open_for_writing
from ..transfer.wire import Refusal
from . import open_files, rebuilding, settings
from .background import BackgroundWork, running_cell_code
from .clients import Clients
from .connections import HeldConnections
from .groups import kernel_groups, reach
from .mentions import EVERYTHING, names_in
from .patches import Patch, Patches
from .pickling import Pickling
from .sharing import Group
from .variables import get_shell, session_folder, user_variables

_PATCH_BYTES = 1 << 20
"""Every copy pickles each changed attribute of a module again, so it takes along only small ones."""


class Held:
    """The part of a checkpoint that stays in the kernel, for a restore there.

    Attributes:
        values: Those that could not be copied, by name. A restore binds them again.
        files: The open files among the values that were copied.
        connections: The databases that any variable held.
        mentioned: The names that cells have mentioned since.
        descriptors: Those that were open for writing.
        unclosed: Those that have been opened since, and that a restore could not close.
        ended: The names of its processes that a restore of an earlier checkpoint has ended.
    """

    def __init__(self, watch: Watch, groups: list[Group]) -> None:
        self.values: dict[str, Any] = {}
        self.files: list[open_files.OpenFile] = []
        self.connections: HeldConnections | None = None
        self.mentioned = set(kernel_groups().mentions.names)  # Those of callbacks and threads.
        self.ended: list[str] = []
        self.ids = {name: id(value) for name, value in user_variables(get_shell().user_ns).items()}
        self.descriptors = open_for_writing()
        self.unclosed: set[Descriptor] = set()
        self.background = BackgroundWork()
        self.settings, self.patches, self.modules = settings.read(), watch.patches.read(), watch.own_modules()
        self._groups = list(groups)

    def reached(self) -> set[str]:
        """The names of the variables that cells could have changed since."""
        return reach(self._groups, self.mentioned)


class Watch:
    """Listens to the cells of one kernel, from its first copy on.

    Attributes:
        held: By the name of its copy.
        root: The session's folder.
    """

    def __init__(self) -> None:
        shell, mentions = get_shell(), kernel_groups().mentions
        self.held: dict[str, Held] = {}
        self.root = session_folder(None)
        self.clients, self.patches = Clients(shell, mentions), Patches(shell.user_ns)
        self._first_settings = settings.read()
        """Each library's, from just after its import. They apply to a copy from before that."""
        self._before_import: tuple[settings.Settings, set[str]] | None = None
        for source in shell.history_manager.input_hist_parsed:
            with contextlib.suppress(Exception):  # A cell need not be valid Python.
                self.patches.recall(source)
        mentions.on_code.append(self._hear)
        mentions.on_request_end.append(self._settle)

    def listen(self, root: str | None) -> None:
        """Call this once in a query that takes or restores a copy."""
        self.root = session_folder(root)
        kernel_groups().mentions.listen()
        self._settle()

    def own_modules(self) -> dict[str, Any]:
        """The loaded modules whose files are in the session's folder, where a cell may have written them."""
        modules = dict(sys.modules)
        tops = tuple(f"{name}." for name in modules if "." not in name and self._is_own(name, modules[name]))
        return {name: module for name, module in modules.items() if f"{name}.".startswith(tops)}

    def pack(self, pickling: Pickling) -> dict[str, Any]:
        """What another kernel needs to be like this one, apart from the variables. It has the environment."""
        patches = {}
        for name, patch in self.patches.changed().items():
            patches[name] = b""  # `unpack` names what is left like this.
            with contextlib.suppress(Refusal):
                pickled = pickling.dump(tuple(patch))
                stream, *buffers = pickled.parts
                if not (buffers or pickled.files or pickled.handles) and sum(map(len, stream)) < _PATCH_BYTES:
                    patches[name] = b"".join(stream)
        return {
            "settings": settings.pack(settings.read()),
            "patches": patches,
            "running": running_cell_code(),
        }

    def unpack(self, packed: dict[str, Any], context: rebuilding.Context) -> list[str]:
        """Take over what another kernel has packed. Returns the names of what is lost."""
        lost = settings.unpack(packed["settings"])
        for name, pickled in packed["patches"].items():
            try:
                is_made = self.patches.apply(Patch(*rebuilding.load([pickled], [], context)))
            except Exception:
                is_made = False
            if not is_made:
                lost.append(name)
        return [*lost, *packed["running"]]

    def go_back(self, held: Held) -> list[str]:
        """Put modules and settings back. Returns the names of what could not be."""
        own = self.own_modules()
        is_compiled = any(
            not str(vars(each).get("__file__") or ".py").endswith(".py") for each in own.values()
        )
        if not is_compiled:  # Compiled code cannot be imported a second time.
            for name in own:
                if name.partition(".")[0] not in held.modules:
                    del sys.modules[name]
        return self.patches.write(held.patches) + settings.write({**self._first_settings, **held.settings})

    def _is_own(self, name: str, module: Any) -> bool:
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.startswith(self.root):
            return False
        start = os.path.join(self.root, name)
        return file in (f"{start}.py", os.path.join(start, "__init__.py"))

    def _hear(self, code: CodeType | None) -> None:
        self._settle()
        names = {EVERYTHING} if code is None else names_in(code)
        for held in self.held.values():
            held.mentioned |= names
        if code is not None:
            with contextlib.suppress(Exception):  # A class can break anything, and the cell must still run.
                self.patches.hear(code)
                if _only_imports(code) and self.held:
                    self._before_import = settings.read(), set(self.own_modules())

    def _settle(self) -> None:
        """Note what the last statement did. A library stays imported, so the settings of its import stay too."""
        before, self._before_import = self._before_import, None
        with contextlib.suppress(Exception):
            if before is not None and before[1].issuperset(self.own_modules()):
                targets = [self._first_settings, *(held.settings for held in self.held.values())]
                settings.carry_over(before[0], settings.read(), targets)
            self._first_settings.update(settings.read(known=self._first_settings))
            self.patches.settle()


def _only_imports(code: CodeType) -> bool:
    opcodes = code.co_code[::2]
    return dis.opmap["IMPORT_NAME"] in opcodes and dis.opmap["LOAD_NAME"] not in opcodes


@functools.cache
def kernel_watch() -> Watch:
    """The watch on this kernel's shell."""
    return Watch()
