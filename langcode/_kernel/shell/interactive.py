"""Makes a kernel behave as a person expects in a notebook, for the langcode kernel (`jupyter/_served/`).

Such a kernel keeps IPython's own tracebacks, displays and history, and reads the user's IPython profile. The host
imports this module for its two constants, so IPython is imported only where it is used.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

VARIABLE = "LANGCODE_NOTEBOOK"
"""A kernel that starts with this environment variable is interactive. Its value is the front's connection file."""
RELAYED = "langcode_relayed"
"""A request has this key in its metadata if the front passed it on from a notebook."""

_PACKAGE = __name__.partition(".")[0]
_LINE_COMMANDS = {
    "undo": "Take back the last cell that changed something: its variables, files and databases.\n\n"
    "`%undo 3` takes back three. See also `%redo` and `%changes`.",
    "redo": "Bring back what the last `%undo` took back, without running the cell again.",
    "changes": "List the cells that can be undone, and what each one changed.",
    "commit": "Apply the changes of the last `%%preview`, without running its code again.",
}
_CELL_COMMANDS = {
    "preview": "Run this cell, list what it changed, and undo it. `%commit` then applies the changes.",
    "ask": "Have a model answer the question in this cell, on the live variables. See `%%ask --help`.",
}


class InteractiveAdditions:
    """Creating this object changes the shell. After that, call `before_request` for every request."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._has_loaded_profile = False
        self._app = import_module("ipykernel.kernelapp").IPKernelApp.instance()
        for kind, commands in (("line", _LINE_COMMANDS), ("cell", _CELL_COMMANDS)):
            for name, help_text in commands.items():
                shell.register_magic_function(_placeholder(name, kind, help_text), kind, name)
        _hide_our_frames(shell)
        self._app.init_pdb()
        sys.breakpointhook = _enter_pdb
        # IPython would do this at the first completion, and the next cell would then seem to have changed an option.
        logging.getLogger("parso").setLevel(logging.WARNING)

    def before_request(self, request: dict[str, Any]) -> None:
        self.load_profile()
        details = request.get("metadata", {}).get(RELAYED)
        if details:
            self._catch_up(details["count"], details["inputs"])

    def load_profile(self) -> None:
        """Apply the user's configuration, extensions and start-up files, as ipykernel does when it starts.

        A template must not do this. Those files may open anything, and expect the notebook's working folder.
        """
        if self._has_loaded_profile:
            return
        self._has_loaded_profile = True
        from IPython.core import application
        from IPython.core.profiledir import ProfileDir
        from IPython.paths import get_ipython_dir

        app, shell = self._app, self._shell
        # `ipykernel.get_connection_file()` is how libraries find out which notebook they are in.
        app.connection_file = os.environ.pop(VARIABLE, "")
        profile = ProfileDir.create_profile_dir_by_name(get_ipython_dir(), "default")
        app.kernel, app.shell = shell.kernel, shell
        app.profile_dir = shell.profile_dir = profile
        shell.db = type(shell.db)(os.path.join(profile.location, "db"))  # For `%store` and `%bookmark`.
        shared = [*application.ENV_CONFIG_DIRS, *application.SYSTEM_CONFIG_DIRS]
        app.config_file_paths = [profile.location, *shared]
        app.load_config_file()
        for part in [*shell.configurables, *shell.display_formatter.formatters.values()]:
            if (
                part is not shell.history_manager
            ):  # An open history database would rule out exact checkpoints.
                part.update_config(app.config)
        app.hide_initial_ns = False  # A copy of the variables leaves out hidden ones.
        app.init_gui_pylab()
        app.init_extensions()
        app.init_code()

    def _catch_up(self, count: int, inputs: Sequence[tuple[int, str]]) -> None:
        """Make `count` the next cell's number, and fill in `In`. An undo takes both back, but the notebook goes on."""
        shell, history = self._shell, self._shell.history_manager
        if shell.execution_count == count and not inputs:
            return
        shell.execution_count = count
        for sources in (history.input_hist_parsed, history.input_hist_raw):
            sources[count:] = [""] * (count - len(sources))
        for number, source in inputs:
            if number < count and history.input_hist_raw[number] != source:
                history.input_hist_raw[number] = history.input_hist_parsed[number] = source
        for number in [number for number in history.output_hist if number >= count]:
            del history.output_hist[number]


def resend_widgets(comm_ids: Sequence[str]) -> None:
    """Send the state of these widgets to the page, which is ahead of the kernel after an undo."""
    widgets = getattr(sys.modules.get("ipywidgets.widgets.widget"), "_instances", {})
    for comm_id in comm_ids:
        if comm_id in widgets:
            widgets[comm_id].send_state()


def _placeholder(name: str, kind: str, help_text: str) -> Any:
    """Return a magic that gives a command its help and completion. The front carries out the command itself."""

    def magic(*_: str) -> NoReturn:
        sign = "%" if kind == "line" else "%%"
        raise sys.modules["IPython.core.error"].UsageError(
            f"{sign}{name} works only at the start of a cell. Move it there, or to a cell of its own."
        )

    magic.__doc__ = help_text
    return magic


def _enter_pdb(*_: object, **__: object) -> None:
    """Stop at `breakpoint()`. A stock kernel would call on its visual debugger, which the front does not offer."""
    import_module("IPython.core.debugger").set_trace(sys._getframe(1))


def _hide_our_frames(shell: Any) -> None:
    """End a traceback where it enters langcode's own code, such as the handler that raises `KeyboardInterrupt`."""
    show = shell.showtraceback

    def show_without_ours(*args: Any, **kwargs: Any) -> None:
        link = sys.exc_info()[2]
        while link is not None and link.tb_next is not None:
            if str(link.tb_next.tb_frame.f_globals.get("__name__")).startswith(f"{_PACKAGE}.shell."):
                link.tb_next = None
            link = link.tb_next
        show(*args, **kwargs)

    shell.showtraceback = show_without_ours
