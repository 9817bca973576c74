"""The second kernel, in which the magics of a stock kernel run code."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from langcode.errors import LangcodeError, UsageError
from langcode.frontends._notebook.question import check_keys
from langcode.jupyter import Jupyter


class SecondKernel:
    """Keeps a session in the notebook's working folder, and knows where its variables differ from the notebook's.

    Args:
        options: The setting `Langcode.kernel_options`.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._folder = self._wanted_folder()
        self.jupyter = self._start()
        self.is_confined = bool(options.get("sandbox")) or "url" in options
        self._copied: set[str] = set()
        self._changed_by_answers: set[str] = set()

    def _start(self) -> Jupyter:
        options = self._options
        start: Callable[..., Jupyter] = Jupyter.remote if "url" in options else Jupyter.local
        check_keys("kernel_options", options, start)
        # Recovery is on by default, unless the kernel may not be Python or belongs to someone else.
        recover = options.get("kernel_name") is None and "kernel_id" not in options
        return start(**{"recover": recover, **options})

    def _wanted_folder(self) -> str | None:
        """Where a kernel that was started now would work. None if that does not depend on the notebook."""
        cwd = self._options.get("cwd")
        if "url" in self._options or (self._options.get("sandbox") and cwd is None):
            return None
        try:
            return os.path.abspath(cwd or ".")
        except FileNotFoundError:
            raise UsageError(
                "The notebook's working folder has been deleted. Choose another with %cd."
            ) from None

    def follow_folder(self) -> list[str]:
        """If the notebook has changed its working folder, move there. Returns what to tell the user.

        The variables move to a new session, since a session's undo of files is tied to the folder that it began in.
        """
        folder = self._wanted_folder()
        if folder == self._folder:
            return []
        moved = self._start()
        try:
            lost = _listed(_copy_variables(self.jupyter, moved))
        except LangcodeError:  # The kernel is not Python, for example.
            lost = "its variables"
        self.jupyter.close()
        self.jupyter, self._folder = moved, folder
        return [f"The second kernel has followed the notebook to {folder}, without {lost}."] if lost else []

    def copy_in(self, values: Mapping[str, Any]) -> list[str]:
        """Set the variables that a magic names. Returns what to tell the user about those that an answer changed."""
        for name, value in values.items():
            self.jupyter.set(name, value)
        replaced = _listed(self._changed_by_answers & values.keys())
        self._copied.update(values)
        self._changed_by_answers.difference_update(values)
        remark = f"This uses the notebook's {replaced}, and not the copy that an earlier answer changed."
        return [remark] if replaced else []

    def about_changed_copies(self) -> list[str]:
        """What to tell the user about variables that an answer changed, and that have not been copied again."""
        names = _listed(self._changed_by_answers)
        remark = (
            f"This uses the copy of {names} that an earlier answer changed. Name it to use the notebook's."
        )
        return [remark] if names else []

    def copy_out(self, names: Sequence[str]) -> dict[str, Any]:
        """Return the values that the notebook is to get."""
        values = {name: self.jupyter.get(name) for name in names}
        self._copied.update(names)
        self._changed_by_answers.difference_update(names)
        return values

    def note_changes(self, names: set[str]) -> None:
        """Note the variables that an answer changed. Those that it made itself have no other version."""
        self._changed_by_answers |= self._copied & names


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _copy_variables(source: Jupyter, target: Jupyter) -> list[str]:
    """Return the names of the variables that could not be copied."""
    folder = target.evaluate("__import__('os').getcwd()")
    with tempfile.TemporaryDirectory() as scratch:
        source.save(path := os.path.join(scratch, "variables"))
        missing = target.load(path)
    target.evaluate(f"__import__('os').chdir({folder!r})")  # A saved state has its own working folder.
    return list(missing)
