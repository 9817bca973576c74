"""Makes modules that the host sent importable. `_support/kernel_calls.py` is the host's side."""

from __future__ import annotations

import binascii
import json
import marshal
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Loader(ModuleType):
    """The top package of what was sent, and the importer of everything in it."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__path__ = []
        self.__spec__ = ModuleSpec(name, None, is_package=True)
        self.sources: dict[str, str | bytes] = {}
        """Each module's source, or its bytecode in base64 if the host has this version of Python."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        is_package = any(each.startswith(f"{name}.") for each in self.sources)
        if not is_package and name not in self.sources:
            return None
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: ModuleType) -> None:
        # Tracebacks leave out the frames of files in this folder.
        module.__file__ = f"<langcode>/{module.__name__.replace('.', '/')}.py"
        source = self.sources.get(module.__name__, "")
        if isinstance(source, bytes):
            code = marshal.loads(binascii.a2b_base64(source))
        else:
            code = compile(source, module.__file__, "exec", dont_inherit=True)
        exec(code, vars(module))

    def call(self, namespace: dict[str, Any], module: str, function: str, request: str) -> Any:
        """Call one of the functions and return the answer, or return None if its module has not been sent."""
        if f"{self.__name__}.{module}" not in self.sources:
            return None
        try:
            called = getattr(import_module(f"{self.__name__}.{module}"), function)
            return import_module(f"{self.__name__}.answering").answer(called, namespace, json.loads(request))
        except BaseException as error:
            raise error from None  # IPython 8.18 fails to describe an error that has a cause, and never replies.


def load(package: str, sources: dict[str, str | bytes]) -> Any:
    """Add to the package's sources, and return its loader."""
    loader: Any = sys.modules.setdefault(package, Loader(package))
    if loader not in sys.meta_path:
        sys.meta_path.append(loader)  # Last, so that the kernel's own copy of a lent package comes first.
    loader.sources.update(sources)
    return loader
