"""Stubs of the names that the compiler handles itself, so that editors and type checkers know them.

An autogram need not import them. Calling one from plain Python raises an error.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from langcode.autograms._program.nodes import Node
from langcode.errors import AutogramError

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])


def _takes_fields_of(node: Callable[P, Node]) -> Callable[[Any], Callable[P, Any]]:
    """A decorator that makes editors and type checkers see `Node`'s fields as the function's keywords."""
    return lambda function: function


def _not_compiled(word: str) -> AutogramError:
    return AutogramError(
        f"{word} has meaning only in an autogram's source, written by that name alone. "
        "Load the file with read_autogram, or run it with `langcode autogram chat`."
    )


@_takes_fields_of(Node)
def exec_node(**fields: Any) -> Any:
    """Define a node and run it at this point. The fields must be literals. Returns the node's output."""
    raise _not_compiled("exec_node")


def debug_checkpoint() -> None:
    """Open the debugger, with the current scope's variables and `memory_object`."""
    raise _not_compiled("debug_checkpoint")


def local_function(definition: F) -> F:
    """Declare a function that sees only its arguments. Its caller gets only the return value."""
    raise _not_compiled("@local_function")


def function(definition: F) -> F:
    """Declare a function that sees its caller's variables, history and prompts. Its changes are discarded."""
    raise _not_compiled("@function")


def global_function(definition: F) -> F:
    """Declare a function that shares its caller's variables, history and prompts. Its changes are kept."""
    raise _not_compiled("@global_function")
