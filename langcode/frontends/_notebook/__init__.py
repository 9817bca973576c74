"""The cell magics `%%ask` and `%%isolated`, which `%load_ext langcode` adds to a notebook.

Both run code in a *second kernel*, so that a hang or a crash cannot cost the notebook its own variables. `magics.py`
reads their arguments and owns that kernel. `live_view.py` shows the second kernel's work in the notebook as it happens.
"""

from IPython.core.interactiveshell import InteractiveShell

from langcode.frontends._notebook.magics import Langcode

__all__ = ["register"]


def register(shell: InteractiveShell) -> None:
    """Add the magics, unless they are there already. So `%reload_ext` keeps the second kernel and the settings."""
    if not any(isinstance(each, Langcode) for each in shell.configurables):
        shell.register_magics(Langcode)
