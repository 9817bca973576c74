"""The one way for the host to call a function of `langcode._kernel` in a running kernel.

    names = await kernels.call(KernelCall(kernel_side.databases.servers.named, code=code))

mypy checks the function's name, arguments and result. Arguments and results travel as JSON, so a tuple arrives as a
list. A kernel that runs untrusted code can answer anything, so callers still check what they get.

- A function whose first parameter is called `namespace` is given the cells' variables there.
- Bytes can go in an argument called `chunk`, and can come back in a result of the form `(value, bytes)`.
- If the function raises an exception, the call raises `KernelCallError`.

The kernel may be on another machine, without langcode. So each module is sent once for each kernel, with the
modules that it imports: as bytecode if the kernel has the host's version of Python, and otherwise as source.
`_kernel/loader.py` receives them, and `_kernel/answering.py` makes the call.
"""

from __future__ import annotations

import ast
import base64
import errno
import functools
import hashlib
import importlib.util
import json
import marshal
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, cast, overload

from langcode.errors import EvaluationError, KernelError

if TYPE_CHECKING:
    # Every module that the host calls.
    import langcode._kernel.changes.variables
    import langcode._kernel.copying.preparing
    import langcode._kernel.copying.restoring
    import langcode._kernel.copying.taking
    import langcode._kernel.databases.servers
    import langcode._kernel.files.audit_hook
    import langcode._kernel.files.reopening
    import langcode._kernel.files.scan_evidence
    import langcode._kernel.files.scan_requests
    import langcode._kernel.files.uncovered
    import langcode._kernel.frameworks.steps
    import langcode._kernel.frameworks.subprocesses
    import langcode._kernel.inspecting.answer
    import langcode._kernel.inspecting.cell
    import langcode._kernel.inspecting.hints
    import langcode._kernel.inspecting.imports
    import langcode._kernel.inspecting.survey
    import langcode._kernel.shell.seeding
    import langcode._kernel.shell.stock
    import langcode._kernel.shell.widgets
    import langcode._kernel.testing.steps
    import langcode._kernel.transfer.file_access
    import langcode._kernel.transfer.namespace
    import langcode._kernel.transfer.packages
    import langcode._kernel.transfer.proxies
    import langcode._kernel.transfer.summaries  # noqa: F401
    from langcode import _kernel as kernel_side
else:

    class _DottedName:
        """Stands for `langcode._kernel` at run time, so that the host imports none of the code that it calls.

        Importing it all would take about 70 ms, and some of it needs IPython or Linux.
        """

        def __init__(self, *parts):
            self._parts = parts

        def __getattr__(self, name):
            return _DottedName(*self._parts, name)

        def __str__(self):
            return ".".join(self._parts)

    kernel_side = _DottedName()

__all__ = ["KernelCall", "KernelCallError", "Route", "kernel_side"]

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_ROOT = Path(__file__).parents[1] / "_kernel"
_LENT = ("cloudpickle",)
"""Pure-Python packages that kernel-side code may import. A kernel that lacks one gets the host's copy."""
_REASON_CHARS = 2_000
_BYTECODE_VERSION = "__import__('importlib.util').util.MAGIC_NUMBER.hex()"


class KernelCallError(EvaluationError):
    """A kernel-side function raised an exception.

    Attributes:
        reason: The exception in words that can follow "Cannot read the file:".
        errno: For an `OSError`, its number on the host's system. Otherwise None.
    """

    reason: str
    errno: int | None


class Route:
    """How a call's chunk of bytes travels. This route, base64 inside the JSON, works with any kernel.

    `jupyter/_workspace/transfer.py` has faster ones.
    """

    def __init__(self) -> None:
        self.description = {"by": "text"}
        self.buffers: list[bytes] = []
        """The binary buffers of the request, and afterwards those of its answer."""

    def send(self, chunk: bytes) -> str:
        """Make the chunk available to the kernel, and return the text that stands for it in the request."""
        return base64.b64encode(chunk).decode()

    def receive(self, text: str) -> bytes:
        """Return the chunk that this text in an answer stands for."""
        return base64.b64decode(text)

    def close(self) -> None:
        """Free what the route holds."""


class _TakesNamespace(Protocol[P, T_co]):
    def __call__(self, namespace: dict[str, Any], *args: P.args, **kwargs: P.kwargs) -> T_co: ...


class KernelCall(Generic[T_co]):
    """A function from `kernel_side` with its arguments, which has not run yet."""

    @overload
    def __init__(
        self: KernelCall[T], function: _TakesNamespace[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...

    @overload
    def __init__(
        self: KernelCall[T], function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...

    def __init__(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        self._module, _, self._function = str(function).rpartition(".")
        self._chunk: bytes | None = kwargs.pop("chunk", None)
        self._args, self._kwargs = args, kwargs

    async def run(
        self, evaluate: Callable[[str], Awaitable[Any]], route: Route | None = None, *, is_first: bool = False
    ) -> T_co:
        """Make the call, and return the function's result.

        Args:
            evaluate: Evaluates a Python expression in the kernel, as `AsyncJupyter.evaluate` does.
            route: How chunks of bytes travel. Default: in base64.
            is_first: Send the module's source at once, without first asking whether the kernel has it.

        Raises:
            KernelCallError: If the function raised an exception.
            KernelError: If the kernel did not answer, or its answer has the wrong shape.
        """
        route = route or Route()
        # A kernel that lacks the module answers with the version of its bytecode.
        answer = "" if is_first else await evaluate(f"{self._expression(route)} or {_BYTECODE_VERSION}")
        if isinstance(answer, str):
            loader = _loading(self._module, as_bytecode=answer == importlib.util.MAGIC_NUMBER.hex())
            answer = await evaluate(self._expression(route, loader))
        match answer:
            case {"value": value, "chunk": str(text)}:
                return cast(T_co, (value, route.receive(text)))
            case {"value": value}:
                return cast(T_co, value)
            case {
                "error": {"name": str(name), "message": str(message), "reason": str(reason), "errno": code}
            }:
                error = KernelCallError(name, message)
                error.reason = reason[:_REASON_CHARS]
                error.errno = _ERROR_NUMBERS.get(str(code), errno.EIO) if code else None
                raise error
        raise KernelError(f"The kernel's answer to langcode's call of {self._function} is malformed.")

    def as_cell(self) -> str:
        """The code of a cell that makes the call, so that its output streams. An exception fails the cell."""
        return f"{self._expression(Route(), _loading(self._module), raises=True)} and None"

    def _expression(self, route: Route, loader: str = "", *, raises: bool = False) -> str:
        """Python whose value is the answer. Without a `loader` from `_loading`, None if the kernel lacks the module."""
        request = {
            "args": self._args,
            "kwargs": self._kwargs,
            "chunk": None if self._chunk is None else route.send(self._chunk),
            "route": route.description,
            "raises": raises,
        }
        loader = loader or f"__import__('sys').modules.get({_package()!r})"
        given = (
            f"__import__('builtins').globals(), {self._module!r}, {self._function!r}, {json.dumps(request)!r}"
        )
        return f"(lambda loader, *given: loader and loader.call(*given))({loader}, {given})"


_ERROR_NUMBERS = {name: number for number, name in errno.errorcode.items()}


@functools.cache
def _package() -> str:
    """The name of `_kernel` in a kernel. It depends on the code, as another version of langcode may be there too."""
    digest = hashlib.sha256()
    for path in sorted(_ROOT.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"_langcode_{digest.hexdigest()[:8]}"


@functools.cache
def _loading(module: str, *, as_bytecode: bool = False) -> str:
    """An expression that gives the kernel this module and those that it imports. Its value is the loader.

    Bytecode spares every new kernel the compiling, which would be most of the time of an agent's first attempt.
    """
    sources: dict[str, str | bytes] = {}
    pending = [f"{_package()}.{module}", f"{_package()}.answering"]
    while pending:
        name = pending.pop()
        if name not in sources and (path := _path_of(name)) is not None:
            sources[name] = _bytecode(name, path) if as_bytecode else path.read_text("utf-8")
            pending += _imports_of(name, path)
    loader = (_ROOT / "loader.py").read_text("utf-8")
    run = f"b.exec(b.compile({loader!r}, '<langcode>/loader.py', 'exec'), scope)"
    return f"(lambda b, scope: {run} or scope['load']({_package()!r}, {sources!r}))(__import__('builtins'), {{}})"


@functools.cache
def _bytecode(name: str, path: Path) -> bytes:
    filename = f"<langcode>/{name.replace('.', '/')}.py"  # As the loader names a module's file.
    code = compile(path.read_bytes(), filename, "exec", dont_inherit=True, optimize=0)
    return base64.b64encode(marshal.dumps(code))


@functools.cache
def _imports_of(name: str, path: Path) -> list[str]:
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    return list(_imported(path.read_text("utf-8"), package))


def _path_of(name: str) -> Path | None:
    """The file of a module that is to be sent. langcode's packages are not: the loader makes empty ones."""
    top, *parts = name.split(".")
    if top == _package():
        path = _ROOT.joinpath(*parts).with_suffix(".py")
    elif top in _LENT and (spec := importlib.util.find_spec(top)) is not None and spec.origin:
        path = Path(spec.origin).parent.joinpath(*parts or ["__init__"]).with_suffix(".py")
    else:
        return None
    return path if path.is_file() else None


def _imported(source: str, package: str) -> Iterator[str]:
    """Every name that an import in the source could refer to a module by."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
