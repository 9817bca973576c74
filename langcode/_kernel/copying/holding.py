"""The part of each checkpoint that stays in the kernel, and the tracking of the cells that run after it.

Some of a checkpoint cannot be sent to the host: values that cannot be pickled, live connections, and the original
objects that cells later replace in modules. `HeldCheckpoint` has those. `CheckpointTracker` keeps every
`HeldCheckpoint` of the kernel, and updates them as cells run.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import sys
from types import CodeType
from typing import Any

from ..files.descriptors import Descriptor, open_for_writing
from ..introspection import get_shell, session_folder, user_variables
from ..reachability import EVERYTHING, names_in
from ..transfer.wire import Refusal
from . import open_files, rebuilding, settings
from .activity import ClientLog
from .background import BackgroundWork, running_cell_code
from .connections import HeldConnections
from .groups import Group, kernel_groups, reachable_names
from .patches import Patch, PatchTracker
from .pickling import VariablePickler

_PATCH_BYTES = 1 << 20
"""A changed attribute of a module is sent only if its pickle is smaller than this, as every copy pickles it again."""
_MAGICS = "Langcode"
"""The settings of `%%ask`. If a crash lost them, the next question would go to another model, or run unconfined."""


class HeldCheckpoint:
    """The part of a checkpoint that stays in the kernel. Only a restore in the same kernel can use it.

    Attributes:
        values: The values that could not be pickled, by variable. A restore binds the same objects again.
        files: The open files that were found in the pickled values.
        connections: The database handles that any variable held.
        mentioned: The names that cells have mentioned since the checkpoint.
        ended: The names of processes that ran at this checkpoint, and that restoring another one has killed.
        ids: The id of each variable's value.
        descriptors: The file descriptors that were open for writing.
        unclosed: Descriptors that were opened after the checkpoint, and that a restore could not close.
        background: The threads, tasks and processes that existed.
        settings: The environment variables and the libraries' options.
        patches: The values of the attributes that cells had changed in modules.
        modules: The modules that had been imported from the session's folder.
    """

    def __init__(self, tracker: CheckpointTracker, groups: list[Group]) -> None:
        self.values: dict[str, Any] = {}
        self.files: list[open_files.OpenFile] = []
        self.connections: HeldConnections | None = None
        # Callbacks and threads may use these names at any time.
        self.mentioned = set(kernel_groups().listener.names)
        self.ended: list[str] = []
        self.ids = {name: id(value) for name, value in user_variables(get_shell().user_ns).items()}
        self.descriptors = open_for_writing()
        self.unclosed: set[Descriptor] = set()
        self.background = BackgroundWork()
        self.settings = settings.read()
        self.patches = tracker.patches.read()
        self.modules = tracker.local_modules()
        self._groups = list(groups)

    def reached(self) -> set[str]:
        """Return the names of the variables that cells could have changed since the checkpoint."""
        return reachable_names(self._groups, self.mentioned)


class CheckpointTracker:
    """Keeps a kernel's held checkpoints, and follows what cells do from the first copy on.

    Attributes:
        held: The held checkpoints, by the name that the host gave to the copy.
        root: The session's folder.
        clients: Which clients have run cells.
        patches: What cells have changed in modules.
        first_background: What was running when the tracking began.
    """

    def __init__(self) -> None:
        shell, listener = get_shell(), kernel_groups().listener
        self.held: dict[str, HeldCheckpoint] = {}
        self.root = session_folder(None)
        self.clients, self.patches = ClientLog(shell, listener), PatchTracker(shell.user_ns)
        self.first_background = BackgroundWork()
        self._first_settings = settings.read()
        """Each library's settings just after its import. Restoring a checkpoint from before the import sets these."""
        self._before_import: tuple[settings.Settings, set[str]] | None = None
        for source in shell.history_manager.input_hist_parsed:
            with contextlib.suppress(Exception):  # A cell need not be valid Python.
                self.patches.watch_past_cell(source)
        listener.on_code.append(self._before_statement)
        listener.on_request_end.append(self._after_statement)

    def begin_request(self, root: str | None) -> None:
        """Bring the tracking up to date. Call this once in each request that starts to take or restore a copy."""
        self.root = session_folder(root)
        kernel_groups().listener.install_hooks()
        self._after_statement()

    def local_modules(self) -> dict[str, Any]:
        """Return the imported modules whose files are in the session's folder, where a cell may have written them."""
        modules = dict(sys.modules)
        tops = tuple(
            f"{name}." for name in modules if "." not in name and self._is_local(name, modules[name])
        )
        return {name: module for name, module in modules.items() if f"{name}.".startswith(tops)}

    def pack(self, pickler: VariablePickler) -> dict[str, Any]:
        """Return what another kernel needs besides the variables: settings, module patches, and what is running.

        The settings include the environment variables, which may hold secrets.
        """
        patches, shell = self.patches.changed(), get_shell()
        return {
            "settings": settings.pack(settings.read()),
            "patches": {name: _small_pickle(tuple(patch), pickler) for name, patch in patches.items()},
            "extensions": sorted(shell.extension_manager.loaded),
            "magics": {
                name: _small_pickle(value, pickler) for name, value in shell.config.get(_MAGICS, {}).items()
            },
            "running": running_cell_code(),
        }

    def unpack(self, packed: dict[str, Any], context: rebuilding.UnpicklingContext) -> list[str]:
        """Apply what `pack` returned in another kernel. Returns the names of whatever is lost."""
        lost = settings.unpack(packed["settings"])
        # This kernel may have been given later changes, as when it took over after a crash.
        lost += [name for name in self.patches.write({}) if name not in packed["patches"]]
        for name, pickled in packed["patches"].items():
            try:
                is_made = self.patches.apply(Patch(*rebuilding.load([pickled], [], context)))
            except Exception:
                is_made = False
            if not is_made:
                lost.append(name)
        return [*lost, *_restore_extensions(packed, context), *packed["running"]]

    def restore_modules_and_settings(self, held: HeldCheckpoint) -> list[str]:
        """Undo changes to modules and settings, and return the names of those that could not be undone.

        Local modules that were imported after the checkpoint are forgotten, so that the next import reads their
        files.
        """
        local = self.local_modules()
        is_compiled = any(
            not str(vars(each).get("__file__") or ".py").endswith(".py") for each in local.values()
        )
        if not is_compiled:  # Compiled code cannot be imported a second time.
            for name in local:
                if name.partition(".")[0] not in held.modules:
                    del sys.modules[name]
        return self.patches.write(held.patches) + settings.write({**self._first_settings, **held.settings})

    def _is_local(self, name: str, module: Any) -> bool:
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.startswith(self.root):
            return False
        start = os.path.join(self.root, name)
        return file in (f"{start}.py", os.path.join(start, "__init__.py"))

    def _before_statement(self, code: CodeType | None) -> None:
        self._after_statement()
        names = {EVERYTHING} if code is None else names_in(code)
        for held in self.held.values():
            held.mentioned |= names
        if code is not None:
            # A user's class can break any operation, and the cell must still run.
            with contextlib.suppress(Exception):
                self.patches.before_statement(code)
                if _only_imports(code) and self.held:
                    self._before_import = settings.read(), set(self.local_modules())

    def _after_statement(self) -> None:
        """Record what the last statement changed.

        A restore does not unload libraries. So if importing one changed a setting, as by adding a warning filter,
        the change is made in every held checkpoint too, and survives a restore.
        """
        before, self._before_import = self._before_import, None
        with contextlib.suppress(Exception):
            if before is not None and before[1].issuperset(self.local_modules()):
                targets = [self._first_settings, *(held.settings for held in self.held.values())]
                settings.carry_over(before[0], settings.read(), targets)
            self._first_settings.update(settings.read(known=self._first_settings))
            self.patches.after_statement()


def _only_imports(code: CodeType) -> bool:
    """Whether a statement imports something and reads no variable."""
    opcodes = code.co_code[::2]
    return dis.opmap["IMPORT_NAME"] in opcodes and dis.opmap["LOAD_NAME"] not in opcodes


@functools.cache
def kernel_tracker() -> CheckpointTracker:
    """Return this kernel's one `CheckpointTracker`."""
    return CheckpointTracker()


def _small_pickle(value: Any, pickler: VariablePickler) -> bytes:
    """Empty if the value is large or does not pickle. `unpack` then reports it as lost."""
    with contextlib.suppress(Refusal):
        pickled = pickler.dump(value)
        stream, *buffers = pickled.parts
        if not (buffers or pickled.files or pickled.handles) and sum(map(len, stream)) < _PATCH_BYTES:
            return b"".join(stream)
    return b""


def _restore_extensions(packed: dict[str, Any], context: rebuilding.UnpicklingContext) -> list[str]:
    """Load another kernel's IPython extensions, with the settings of our own. Returns the names of what is lost."""
    shell, lost = get_shell(), []
    for name, pickled in packed["magics"].items():
        try:
            shell.config[_MAGICS][name] = rebuilding.load([pickled], [], context)
        except Exception:
            lost.append(f"{_MAGICS}.{name}")
    for name in packed["extensions"]:
        try:
            shell.extension_manager.load_extension(name)
        except Exception:
            lost.append(f"the extension {name}")
    if magics := shell.magics_manager.registry.get(_MAGICS):
        magics.update_config(shell.config)
    return lost
