"""The words that the compiler knows without an import. They are here so that an editor knows them too."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from langcode.autograms._program.nodes import Node
from langcode.errors import AutogramError

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])


def _takes_fields_of(node: Callable[P, Node]) -> Callable[[Any], Callable[P, Any]]:
    return lambda function: function


def _not_compiled(word: str) -> AutogramError:
    return AutogramError(
        f"{word} has meaning only in an autogram's source, written by that name alone. "
        "Load the file with read_autogram, or run it with `langcode autogram chat`."
    )


@_takes_fields_of(Node)
def exec_node(**fields: Any) -> Any:
    """Define a node, and run it here. The fields are literals, and the value is the node's output."""
    raise _not_compiled("exec_node")


def debug_checkpoint() -> None:
    """Open the debugger on the variables in scope and `memory_object`."""
    raise _not_compiled("debug_checkpoint")


def local_function(definition: F) -> F:
    """The function sees only its arguments, and only its value survives."""
    raise _not_compiled("@local_function")


def function(definition: F) -> F:
    """The function sees its caller's variables, history and prompts, and only its value survives."""
    raise _not_compiled("@function")


def global_function(definition: F) -> F:
    """The function shares its caller's variables, history and prompts, and its changes to them survive."""
    raise _not_compiled("@global_function")
