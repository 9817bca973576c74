"""Opening what the host sends: a pickle, or the data-only format if this kernel could not load the pickle."""

from __future__ import annotations

import pickle
import sys
from typing import Any

from . import codec
from .wire import Refusal, explain


def unpack(message: bytearray, form: str) -> Any:
    """`form` is "data", "pickle", or the cache tag of the Python whose bytecode is in the pickle."""
    if form == "data":
        return codec.decode(message)
    if form not in ("pickle", sys.implementation.cache_tag):  # Running it could crash the kernel.
        raise Refusal(
            f"it holds code compiled for {form}, and the kernel runs {sys.implementation.cache_tag}. "
            "Define it in a cell, or use expose()"
        )
    try:
        return pickle.loads(message)
    except ModuleNotFoundError as error:
        raise Refusal(
            f"it needs the module {error.name!r}, which the kernel cannot import. "
            "Install that, or send plain data"
        ) from None
    except Exception as error:
        raise Refusal(f"the kernel could not load it ({explain(error)})") from None
