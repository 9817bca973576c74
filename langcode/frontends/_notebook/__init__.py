"""`%%ask` and `%%isolated`, which `%load_ext langcode` adds to a notebook."""

from IPython.core.interactiveshell import InteractiveShell

from langcode.frontends._notebook.commands import Langcode

__all__ = ["register"]


def register(shell: InteractiveShell) -> None:
    """A reload keeps the second kernel and the settings."""
    if not any(isinstance(each, Langcode) for each in shell.configurables):
        shell.register_magics(Langcode)
