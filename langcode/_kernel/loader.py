"""Makes modules that the host sent importable. `_support/kernel_modules.py` is the host's side."""

from __future__ import annotations

import binascii
import contextlib
import json
import marshal
import sys
import zlib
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
        """Each module's source, or its compressed bytecode in base64 if the host has this version of Python."""
        self.present: set[str] = set()
        """The modules that the host has asked for, such as "shell.seeding". What they import is in `sources` too."""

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
            code = marshal.loads(zlib.decompress(binascii.a2b_base64(source)))
        else:
            code = compile(source, module.__file__, "exec", dont_inherit=True)
        exec(code, vars(module))

    def call_all(self, namespace: dict[str, Any], modules: list[str], calls: list[Any]) -> list[Any] | None:
        """Answer the first call, and then the others while they are quick. Return None if a module is lacking."""
        if not self.present.issuperset(modules):
            return None
        first, *others = calls
        if others and not self._is_quick(namespace, *first):
            others = []
        answers = [self.call(namespace, *first)]
        with contextlib.suppress(Exception):  # The host asks again for what it has no answer to.
            for other in others:
                if not self._is_quick(namespace, *other):
                    break
                answers.append(self.call(namespace, *other))
        return answers

    def call(self, namespace: dict[str, Any], module: str, function: str, request: str) -> Any:
        """Call one of the functions, and return the answer."""
        try:
            called = getattr(self._module(module), function)
            return self._module("answering").answer(called, namespace, json.loads(request))
        except BaseException as error:
            raise error from None  # IPython 8.18 fails to describe an error that has a cause, and never replies.

    def _is_quick(self, namespace: dict[str, Any], module: str, function: str, request: str) -> bool:
        try:
            called = getattr(self._module(module), function)
            return bool(self._module("answering").is_quick(called, namespace, request))
        except Exception:
            return False

    def _module(self, name: str) -> Any:
        return import_module(f"{self.__name__}.{name}")


def load(package: str, sources: dict[str, str | bytes], modules: list[str], expected: list[str]) -> Any:
    """Add to the package's sources, and return its loader.

    Args:
        package: The name of the top package.
        sources: The `modules` and all that they import, apart from the `expected` modules and what those import.
        modules: The modules that the host wants to call.
        expected: The modules that the host believes to be here. If any is not, nothing is added.
    """
    loader: Any = sys.modules.setdefault(package, Loader(package))
    if loader not in sys.meta_path:
        sys.meta_path.append(loader)  # Last, so that the kernel's own copy of a lent package comes first.
    if loader.present.issuperset(expected):
        loader.sources.update(sources)
        loader.present.update(modules)
    return loader
