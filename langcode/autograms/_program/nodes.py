"""`Node`, as its author writes it, and its checks. Python source, `add_node` and sheets all produce these."""

from __future__ import annotations

import ast
import dataclasses
import difflib
import hashlib
import re
import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, get_args

from pydantic import TypeAdapter, ValidationError

from langcode.autograms._program.templates import without_wording
from langcode.errors import AutogramError

Scope = Literal["function", "local_function", "global_function"]
Action = Literal[
    "chat",
    "chat_exact",
    "chat_suffix",
    "thought",
    "thought_qa",
    "thought_exact",
    "transition",
    "python_function",
    Scope,
    "set_prompt",
    "append_prompt",
    "set_user_prompt",
    "append_user_prompt",
    "run_code",
    "code_agent",
]

SCOPES = frozenset(get_args(Scope))
CHATS = frozenset({"chat", "chat_exact", "chat_suffix"})
PYTHON_ACTIONS = SCOPES | {"python_function"}
LETTERS = string.ascii_lowercase

TEMPORARY = re.compile(r"\b__\d+\b")
"""Matches a *temporary*: a variable such as `__3`, in which the compiler keeps an intermediate value."""

RETURN = re.compile(r"return\b(?![.\-])\s*(.*)", re.DOTALL)

STATE_LISTS = (
    "prerequisite_states",
    "blocking_states",
    "up_weight_states",
    "down_weight_states",
    "required_revisit",
)
_COMMA_LISTS = ("transitions", "transition_probs", *STATE_LISTS)
_WITHOUT_EFFECT = ("notes", "lineno", "instruction_short", "conv_context", "shown_as")
_FOR_THE_MODEL = (
    *("transition_question", "transition_choices", "question_prompt", "transition_context"),
    *("reply_start", "instruction_template", "condition_interjection", "example_interjection"),
    *("user_instruction_transitions", "transition_probs", "user_interjection", "probability_interjection"),
)
_STORES = re.compile(r"\s*([^\W\d]\w*)\s*=(?!=)\s*")
# In a `run_code` instruction, `out=print(x)` stores the node's output in `out`. With spaces, `x = 1` is part
# of the code.
_STORES_BEFORE_CODE = re.compile(r"\s*([^\W\d]\w*)=(?!=)")


@dataclass(frozen=True, kw_only=True)
class Node:
    """One node of an autogram's graph. The language reference describes each field."""

    action: Action
    name: str = ""
    instruction: str = ""
    transitions: Sequence[str] = ()
    transition_question: str = ""
    transition_choices: Sequence[str] = ()
    question_prompt: str = ""
    transition_context: int | None = None
    boolean_condition: str = ""
    prerequisite_states: Sequence[str] = ()
    blocking_states: Sequence[str] = ()
    up_weight_states: Sequence[str] = ()
    down_weight_states: Sequence[str] = ()
    required_revisit: Sequence[str] = ()
    state_category: str = ""
    conv_scope: str = ""
    reply_start: str | None = None
    instruction_template: str = ""
    condition_interjection: str = ""
    example_interjection: str = ""
    user_instruction_transitions: Sequence[str] = ()
    transition_probs: Sequence[float] = ()
    user_interjection: str = ""
    probability_interjection: float = 0.01
    on_error: str = ""
    def_type: Literal["", "def", Scope] = ""
    """On a function's first node: the name of its decorator, or "def" if it has none."""
    block: str = ""
    """The function, loops and handlers around a compiled node, as in `/f()/loop 2/except __5`."""
    shown_as: str = ""
    """The author's own code, if the compiler rewrote it. The graph's page shows this."""
    notes: str = ""
    lineno: int | None = None
    instruction_short: str = ""
    conv_context: str = ""

    @cached_property
    def function(self) -> str | None:
        """The name of the function that starts here: "f" for a node named `f(a, b)`. Otherwise None."""
        match = re.fullmatch(r"(\w+)\s*\(.*\)", self.name, re.DOTALL)
        return match[1] if match else None

    @property
    def key(self) -> str:
        """The name by which transitions refer to the node. For a node named `f(a, b)`, it is `f()`."""
        return f"{self.function}()" if self.function else self.name

    def split_instruction(self) -> tuple[str | None, str]:
        """Split an instruction such as `mood = Describe the mood.` into its variable (or None) and the rest."""
        stores = (_STORES_BEFORE_CODE if self.action == "run_code" else _STORES).match(self.instruction)
        return (stores[1], self.instruction[stores.end() :]) if stores else (None, self.instruction)

    @cached_property
    def digest(self) -> str:
        """A hash of every field that affects the conversation. Saved memories hold it, to detect changes."""
        return _digest(self.given())

    @cached_property
    def flow_digest(self) -> str:
        """Like `digest`, but without the node's wording, so that a saved memory survives edits to prompts."""
        fields = {name: value for name, value in self.given().items() if name not in _FOR_THE_MODEL}
        is_code = self.action in PYTHON_ACTIONS or self.action == "run_code"
        fields["instruction"] = without_wording(self.instruction) if is_code else self.split_instruction()[0]
        fields["transitions"] = [without_wording(target) for target in self.transitions]
        fields["name"] = without_wording(self.name)
        return _digest(dict(sorted(fields.items())))

    @property
    def place(self) -> str:
        """The node's line and name, for error messages."""
        return ("" if self.lineno is None else f"line {self.lineno}, ") + f"node {self.key!r}"

    def given(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        return {f.name: value for f in FIELDS.values() if (value := getattr(self, f.name)) != f.default}

    def fault(self, problem: str) -> AutogramError:
        """Return an error that says where in the program the problem is."""
        return AutogramError(f"{self.place}: {problem}")


FIELDS = {field.name: field for field in dataclasses.fields(Node)}
COMPILER_FIELDS = frozenset({"block", "def_type", "lineno", "shown_as"})


def _digest(fields: Mapping[str, Any]) -> str:
    with_effect = {name: value for name, value in fields.items() if name not in _WITHOUT_EFFECT}
    return hashlib.sha256(ascii(with_effect).encode()).hexdigest()[:12]


def branch_keyword(name: str) -> str:
    """Return "while" for the name that the compiler gives a loop's condition, such as `_while1.a`, or else "if"."""
    return "while" if re.search(r"_while\d+\.a$", name) else "if"


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the known word that is closest, or "" if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def make_node(fields: Mapping[str, Any], line: int | None) -> Node:
    """Check an author's fields and make a node. None means unset, and a list of names may be "a, b"."""
    given = {"lineno": line} | {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        if name not in FIELDS:
            raise AutogramError(f"line {line}: a node has no field {name!r}.{suggest(name, FIELDS)}")
        if name in _COMMA_LISTS and isinstance(value, str):
            given[name] = _split_list(value)
        elif isinstance(value, list):
            given[name] = tuple(value)
    if (action := given.get("action")) not in get_args(Action):
        found = "a node needs an action." if action is None else f"there is no action {action!r}."
        hint = suggest(str(action), get_args(Action)) or f" The actions are {', '.join(get_args(Action))}."
        raise AutogramError(f"line {line}: {found}{hint}")
    try:
        return _validator().validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise AutogramError(
            f"line {line}: {first['loc'][0]} cannot be {first['input']!r}: {first['msg']}."
        ) from None


@cache
def _validator() -> TypeAdapter[Node]:
    return TypeAdapter(Node)


def _split_list(text: str) -> tuple[str, ...]:
    """Split at commas, except those inside a `return` expression."""
    items: list[str] = []
    for piece in text.split(","):
        if items and _is_unfinished_return(items[-1]):
            items[-1] += "," + piece
        else:
            items.append(piece)
    return tuple(item.strip() for item in items if item.strip())


def _is_unfinished_return(text: str) -> bool:
    match = RETURN.fullmatch(text.strip())
    try:
        ast.parse(match[1] if match else "")
    except SyntaxError:
        return True
    return False


def check_node(node: Node) -> None:
    """Raise `AutogramError` if the node breaks a rule that can be checked without the other nodes."""
    count = len(node.transitions)
    if not node.name:
        raise AutogramError(f"line {node.lineno}: a node needs a name.")
    if node.name in ("next", "quit") or RETURN.match(node.name) or re.search(r"^\$|\.\*$", node.key):
        raise node.fault("this name would read as a special transition. Choose another.")
    if count == 0:
        raise node.fault("a node needs a transition. To end the program here, write 'quit'.")
    if count > len(LETTERS):
        raise node.fault(f"it has {count} transitions, and the limit is {len(LETTERS)}.")
    if count > 1 and not (node.transition_question and node.transition_choices):
        raise node.fault("several transitions need a transition_question and transition_choices.")
    for name in ("transition_choices", "user_instruction_transitions", "transition_probs"):
        if (given := len(getattr(node, name))) not in (0, count):
            raise node.fault(f"it has {count} transitions and {given} {name}. Give one for each.")
    if node.transition_probs and not (min(node.transition_probs) >= 0 < sum(node.transition_probs) < 1e9):
        raise node.fault("transition_probs must be numbers from zero up, and not all zero.")
    if not 0 <= node.probability_interjection <= 1:
        raise node.fault("probability_interjection must be from 0 to 1.")
    if node.transition_context is not None and node.transition_context < 0:
        raise node.fault("transition_context cannot be negative.")
    if node.boolean_condition and not re.search(r"\.[a-z]$", node.name):
        raise node.fault("a boolean_condition belongs on a target of `x.*`: a node named x.a, x.b and so on.")
    if node.required_revisit and node.action not in SCOPES:
        raise node.fault("required_revisit belongs on a node that calls a function.")


def candidates(source: Node, target: str, keys: Collection[str]) -> list[str]:
    """Return the keys of the nodes that a transition can lead to. `target` is a name, `x.*` or `x.n`."""
    stem, _, suffix = target.rpartition(".")
    if suffix == "*" or (suffix == "n" and target not in keys):
        suffixes = LETTERS if suffix == "*" else map(str, range(1, len(keys) + 1))
        names = [f"{stem}.{suffix}" for suffix in suffixes]
        found = [name for name in names if name in keys]
        if len(found) < 2 or found != names[: len(found)]:
            first = "a" if suffix == "*" else "1"
            raise source.fault(
                f"{target!r} needs two or more nodes named from '{stem}.{first}' on, without a gap. "
                f"There are: {', '.join(found) or 'none'}."
            )
        return found
    key = re.sub(r"\s*\(.*\)$", "()", target)
    if key not in keys:
        raise source.fault(f"there is no node {target!r}.{suggest(target, keys)}")
    return [key]


def owner_of(node: Node) -> str | None:
    """Return the name of the function that a compiled node is in, or None at the top level."""
    match = re.match(r"/(\w+)\(\)", node.block)
    return match[1] if match else None


def is_in_statement(node: Node) -> bool:
    """Whether a compiled node is inside a loop, a `with`, an exception handler or a `try` with a `finally`."""
    return node.block.count("/") > (1 if owner_of(node) else 0)


def check_entry(source: Node, target: Node) -> None:
    """Refuse a jump into or out of a function, or into a loop, `try` or `with`. It would skip their setup."""
    if owner_of(source) != owner_of(target):
        if owner_of(target):
            raise source.fault(f"a transition cannot go into the function {owner_of(target)}. Call it.")
        raise source.fault(f"a transition cannot leave the function {owner_of(source)}. Return from it.")
    for entered in _blocks_only_in(target.block, source.block):
        kind = "a loop" if entered.startswith("loop") else "a try or with statement"
        raise source.fault(
            f"a transition cannot go into {kind}, where {target.key!r} is (line {target.lineno}). "
            "Go to a node before it."
        )


def check_exit(source: Node, block: str) -> None:
    """Refuse a jump to `block` that would skip a `finally`, or the end of a `with`."""
    if any(left.startswith("guard") for left in _blocks_only_in(source.block, block)):
        raise source.fault(
            "a transition cannot leave a `with`, or a `try` that has a `finally`. Use break or return."
        )


def _blocks_only_in(block: str, other: str) -> list[str]:
    """Given the `block` fields of two nodes, return the blocks that are around the first and not the second."""
    return [part for part in block.split("/") if part not in other.split("/")]
