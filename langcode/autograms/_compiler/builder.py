"""Collects the compiler's nodes in order, and joins each to the one that follows it."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from langcode._support.text import clip
from langcode.autograms._compiler.labels import without_temporaries
from langcode.autograms._program.nodes import TEMPORARY, Node, branch_keyword

_SHOWN_CHARS = 200
_STORES_TEMPORARY = re.compile(rf"^{TEMPORARY.pattern} ?=(?!=) ?")
_METHOD_OF_TEMPORARY = re.compile(rf"{TEMPORARY.pattern}\.\w+")


@dataclass
class Exit:
    """One transition of a node. Its target is "next" until the node that follows is known."""

    target: str = "next"
    written: bool = False
    """Whether the transition is from a node that the author wrote with `exec_node`."""


class GraphBuilder:
    """Collects nodes, and fills in each `next` transition once the node after it is known."""

    def __init__(self) -> None:
        self.line = 0
        self.function = ""
        self.statement = ""
        """The first line of the statement that is being compiled."""
        self.shown_as: dict[str, str] = {}
        """The author's code that each temporary stands for. A key such as `__1.close` labels a whole node."""
        self.open: list[Exit] = []
        """The transitions that will lead to the next node that is added."""
        self._drafts: list[tuple[Node, list[Exit]]] = []
        self._counts: Counter[str] = Counter()
        self._block = ""
        self._on_error = ""

    def number(self, kind: str) -> int:
        self._counts[kind] += 1
        return self._counts[kind]

    def temporary(self, meaning: str = "") -> str:
        """Return the name of a new temporary, such as `__3`. `meaning` is the code whose value it will hold."""
        name = f"__{self.number('temporary')}"
        if meaning:
            self.stands_for(name, meaning)
        return name

    def stands_for(self, temporary: str, meaning: str) -> None:
        self.shown_as[temporary] = self._with_meanings(meaning)

    def as_written(self, code: str) -> str:
        """Return compiled code with the author's expressions in place of the temporaries, for display."""
        if (method := _METHOD_OF_TEMPORARY.search(code)) and method[0] in self.shown_as:
            return self.shown_as[method[0]]
        code = self._with_meanings(_STORES_TEMPORARY.sub("", code))
        return clip(self.statement if TEMPORARY.search(code) else code, _SHOWN_CHARS)

    def _with_meanings(self, code: str) -> str:
        return without_temporaries(code.replace("\\$", "$"), self.shown_as)

    def fresh_name(self, kind: str) -> str:
        stem = f"_{self.function}_{kind}" if self.function else f"_{kind}"
        return f"{stem}{self.number(stem)}"

    def add(self, node: Node, *, written: bool = False) -> Node:
        """Add a node after the open transitions. `written` says that it comes from an `exec_node`."""
        code = node.instruction or node.boolean_condition or "".join(node.transitions[:1])
        node = dataclasses.replace(
            node,
            shown_as=node.shown_as or (self.as_written(code) if TEMPORARY.search(code) else ""),
            name=node.name or self.fresh_name("node"),
            block=self._block,
            on_error=node.on_error or self._on_error,
            lineno=self.line,
        )
        self.go_to(node.key)
        exits = [Exit(target, written) for target in node.transitions or ["next"]]
        self.open = [exit for exit in exits if exit.target == "next"]
        self._drafts.append((node, exits))
        return node

    def go_to(self, target: str) -> None:
        """Point all open transitions at `target`."""
        for exit in self.detach():
            exit.target = target

    def detach(self) -> list[Exit]:
        """Remove the open transitions and return them, so that the caller can join them to a later node."""
        exits, self.open = self.open, []
        return exits

    def bookmark(self) -> Exit:
        """Return an exit whose target will be the next node that is added. A loop uses it to jump back."""
        self.open.append(Exit())
        return self.open[-1]

    def wildcard(self, kind: str) -> str:
        """Point the open transitions at a new wildcard, such as `_if1.*`, and return its stem, `_if1`."""
        stem = self.fresh_name(kind)
        self.go_to(f"{stem}.*")
        return stem

    def arm(self, name: str, condition: str = "", shown_as: str = "") -> None:
        """Add one branch of a wildcard, such as `_if1.a`. Call `detach` first if any transition is open."""
        if not shown_as and TEMPORARY.search(condition):
            shown_as = f"{branch_keyword(name)} {self.as_written(condition)}"
        self.add(Node(name=name, action="transition", boolean_condition=condition, shown_as=shown_as))

    def fork(self, condition: str, shown_as: str = "", *, is_negated: bool = False) -> list[Exit]:
        """Add a two-way branch. The next node follows if `condition` is true. Return the exits for false.

        `is_negated` says that the author wrote the opposite of `condition`, so `shown_as` labels the false branch.
        """
        stem = self.wildcard("if")
        self.arm(f"{stem}.a", condition, "else" if is_negated else shown_as)
        true = self.detach()
        self.arm(f"{stem}.b", shown_as=shown_as if is_negated else "")
        false, self.open = self.open, true
        return false

    @contextmanager
    def inside(self, block: str = "", on_error: str = "") -> Iterator[None]:
        """Mark the nodes that are added in the `with` body as inside `block`, with their errors going to `on_error`."""
        outer = self._block, self._on_error
        self._block += block and f"/{block}"
        self._on_error = on_error or self._on_error
        yield
        self._block, self._on_error = outer

    def nodes(self) -> list[Node]:
        return [
            dataclasses.replace(node, transitions=tuple(exit.target for exit in exits))
            for node, exits in self._drafts
        ]
