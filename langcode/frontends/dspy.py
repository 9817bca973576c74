"""Run the code of DSPy's modules, such as `dspy.RLM`, in a langcode kernel."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

from langcode._support.arguments import Duration
from langcode._support.clear_errors import needs_extra
from langcode._support.loops import callers
from langcode.errors import LangcodeError, SessionClosedError, UsageTypeError
from langcode.frontends._steps import CodeSteps
from langcode.jupyter import AsyncJupyter, Jupyter, KernelPool

with needs_extra("dspy", "langcode.frontends.dspy"):
    from dspy.primitives.code_interpreter import CodeExecutionError, CodeInterpreterError, FinalOutput
    from dspy.utils.callback import with_callbacks

__all__ = ["Interpreter"]

_INSTRUCTIONS = (
    "The code runs in a Jupyter kernel, in CPython with its installed packages. Variables, imports and "
    "functions last from one step to the next. Tools and SUBMIT are global functions."
)
_SYNTAX_ERRORS = ("SyntaxError", "IndentationError", "TabError")

_Source = Jupyter | AsyncJupyter | KernelPool | Callable[[], Jupyter | AsyncJupyter]


class Interpreter:
    """A DSPy `CodeInterpreter` with a kernel of its own. Give DSPy's modules `Interpreter.factory(...)`.

    Args:
        source: Where the kernel comes from: a session, a pool, or a function that opens a new session. A session is
            forked, so the interpreter starts with the session's variables and exposed functions, and never changes
            the session's own. A session that a function has opened is closed with the interpreter.
        tools: Functions that the code can call, by name. They run on the host.
        output_fields: The parameters of `SUBMIT`, each as a dict with a "name". Default: one, called "output".
        rollback: Undo a step that fails, and tell the model so.
        timeout: For each step. Default: the session's, or else a minute.
        callbacks: DSPy's callbacks for this interpreter.
    """

    execution_instructions = _INSTRUCTIONS

    def __init__(
        self,
        source: _Source,
        tools: dict[str, Callable[..., Any]] | None = None,
        output_fields: list[dict[str, Any]] | None = None,
        *,
        rollback: bool = False,
        timeout: Duration | None = None,
        callbacks: list[Any] | None = None,
    ) -> None:
        self.tools = dict(tools or {})
        self.output_fields = output_fields
        self.callbacks = list(callbacks or ())
        self._source, self._rollback, self._timeout = _checked(source), rollback, timeout
        self._exposed_tools: dict[str, Callable[..., Any]] | None = None
        self._resources = contextlib.ExitStack()
        self._steps: CodeSteps | None = None
        self._has_ended = False

    @classmethod
    def factory(
        cls,
        source: _Source,
        *,
        rollback: bool = False,
        timeout: Duration | None = None,
    ) -> Callable[[], Interpreter]:
        """Return a function to pass as a module's `interpreter_factory`. The arguments are those of `Interpreter`.

        Copies of the module share the source. DSPy can save the whole program if the source is a function or a
        pool, but not if it is a session.
        """
        return _Factory(cls, _checked(source), rollback, timeout)

    @with_callbacks  # type: ignore[untyped-decorator]
    def start(self) -> None:
        """Start the kernel, if it has not been started. Raises `CodeInterpreterError` if that fails."""
        if self._has_ended:
            raise CodeInterpreterError("This interpreter has been shut down.")
        if self._steps is None:
            with _as_interpreter_error():
                jupyter = self._resources.enter_context(_open(self._source))
            self._steps = CodeSteps(
                jupyter, self._rollback, self._timeout, "SUBMIT", ("llm_query", "llm_query_batched")
            )

    @with_callbacks  # type: ignore[untyped-decorator]
    def execute(self, code: str, variables: dict[str, Any] | None = None) -> Any:
        """Run code, after giving the kernel a copy of each of `variables`.

        Returns:
            A `FinalOutput` if the code called `SUBMIT`. Otherwise the printed text or the value of the last
            expression. If there are both, a list of the two, and if there is neither, None.

        Raises:
            SyntaxError: If the code is not Python.
            CodeExecutionError: If the code failed or timed out. The interpreter can still be used.
            CodeInterpreterError: If the kernel's state is lost. The interpreter is then shut down.
        """
        if self._steps is None:
            self.start()
        assert self._steps is not None
        with _as_interpreter_error():
            step = callers.run(self._step, self._steps, code, variables or {})
        failure = step.result.exception
        if step.result.state_lost:
            self.shutdown()
            raise CodeInterpreterError(step.output)
        if step.result.error:
            is_syntax = failure is not None and failure.name in _SYNTAX_ERRORS
            raise SyntaxError(step.output) if is_syntax else CodeExecutionError(step.output)
        if step.is_final:
            return FinalOutput(step.value)
        printed = step.output.rstrip("\n")
        if step.value is None:
            return printed or None
        return [printed, step.value] if printed else step.value

    @with_callbacks  # type: ignore[untyped-decorator]
    def invoke_tool(self, tool_name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call one of `tools` on the host. The code's calls of tools come through here, so callbacks see them."""
        value = self.tools[tool_name](*args, **kwargs)
        return callers.run(lambda: value) if inspect.isawaitable(value) else value

    @with_callbacks  # type: ignore[untyped-decorator]
    def shutdown(self) -> None:
        """Close the interpreter's kernel. The session or the pool that it came from stays open."""
        self._has_ended, self._steps = True, None
        with contextlib.suppress(SessionClosedError):
            self._resources.close()

    def __enter__(self) -> Interpreter:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def _step(self, steps: CodeSteps, code: str, variables: dict[str, Any]) -> Any:
        if taken := variables.keys() & {"SUBMIT", *self.tools}:
            raise CodeInterpreterError(
                f"The variable {min(taken)!r} has the name of a tool. Rename one of them."
            )
        if self._exposed_tools != self.tools:  # DSPy changes `tools` in place, so compare it with a copy.
            self._exposed_tools = dict(self.tools)
            calls = {
                name: (self._caller(name), inspect.getdoc(tool) or "") for name, tool in self.tools.items()
            }
            await steps.set_tools(calls | {"SUBMIT": (self._submit, "End the task with these outputs.")})
        for name, value in variables.items():
            await steps.jupyter.set(name, value)
        return await steps.step(code)

    def _caller(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.invoke_tool(name, list(args), kwargs)

    def _submit(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """`SUBMIT`: match its arguments to the output fields, as for a function with those parameters."""
        names = [field["name"] for field in self.output_fields or [{"name": "output"}]]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        try:
            return inspect.Signature(parameters).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"SUBMIT({', '.join(names)}): {error}") from None


class _Factory:
    """What `Interpreter.factory` returns. DSPy copies it with a module, and pickles it with a program."""

    execution_instructions = _INSTRUCTIONS

    def __init__(
        self, kind: type[Interpreter], source: _Source, rollback: bool, timeout: Duration | None
    ) -> None:
        self._kind, self._source, self._rollback, self._timeout = kind, source, rollback, timeout

    def __call__(self) -> Interpreter:
        return self._kind(self._source, rollback=self._rollback, timeout=self._timeout)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._source, Jupyter | AsyncJupyter):
            raise TypeError(
                "Interpreter.factory was given a session, which cannot be saved: its variables and exposed functions "
                "live in running processes. Give it a KernelPool, or a function that opens a session and loads its data"
            )
        return _Factory, (self._kind, self._source, self._rollback, self._timeout)


def _checked(source: _Source) -> _Source:
    if not (isinstance(source, Jupyter | AsyncJupyter | KernelPool) or callable(source)):
        raise UsageTypeError(
            f"source is a session, a pool or a function that opens a session, not {source!r:.80}."
        )
    return source


def _open(source: _Source) -> contextlib.AbstractContextManager[Jupyter]:
    """Return a context manager for a session of the interpreter's own."""
    if isinstance(source, KernelPool):
        return source.acquire()
    if isinstance(source, Jupyter | AsyncJupyter):
        return source.as_sync().fork(exact=False)
    session: object = source()
    if not isinstance(session, Jupyter | AsyncJupyter):
        raise UsageTypeError(
            f"The function must return a new session, such as Jupyter.local(), not {session!r:.80}."
        )
    return session.as_sync()


@contextlib.contextmanager
def _as_interpreter_error() -> Iterator[None]:
    try:
        yield
    except LangcodeError as error:
        raise CodeInterpreterError(str(error)) from error
