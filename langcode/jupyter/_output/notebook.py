"""Names that `events.py` and `jupyter/display.py` define, for the modules that import them from here."""

from langcode.jupyter._output.events import Outputs
from langcode.jupyter.display import write_notebook

__all__ = ["Outputs", "write_notebook"]
