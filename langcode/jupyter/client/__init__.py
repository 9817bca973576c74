"""What users hold: sessions, pools, cell streams and checkpoints. The logic is in `session/`."""

from langcode.jupyter.client._async import AsyncJupyter, as_async
from langcode.jupyter.client._handle import check_usable
from langcode.jupyter.client._sync import Jupyter, as_sync

__all__ = ["AsyncJupyter", "Jupyter", "as_async", "as_sync", "check_usable"]
