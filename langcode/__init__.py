"""Run model-written code in Jupyter kernels that cannot be wedged and can go back in time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from langcode.agent import CodeAgent
    from langcode.context import Docs
    from langcode.errors import LangcodeError
    from langcode.jupyter import AsyncJupyter, Jupyter

__all__ = ["AsyncJupyter", "CodeAgent", "Docs", "Jupyter", "LangcodeError"]

# Imported at first use, so that the executor alone loads no model SDK.
_HOMES = {
    "AsyncJupyter": "jupyter",
    "CodeAgent": "agent",
    "Docs": "context",
    "Jupyter": "jupyter",
    "LangcodeError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'langcode' has no attribute {name!r}")
    return getattr(import_module(f"langcode.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """Add the `%%ask` and `%%isolated` magics. IPython calls this for `%load_ext langcode`."""
    from langcode.frontends._notebook.magics import register

    register(shell)
