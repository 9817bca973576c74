"""Imports modules of this package before they are needed, for `KernelCall.importing`."""

from __future__ import annotations

from importlib import import_module

from .reachability import inert_arguments


@inert_arguments
def import_modules(names: list[str]) -> None:
    """Import modules such as "inspecting.hints"."""
    for name in names:
        import_module(f".{name}", __name__.rpartition(".")[0])
