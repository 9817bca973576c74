"""Nodes in the order that they are written, each joined to the next."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from langcode.autograms._nodes import Node


@dataclass
class Exit:
    """A transition, which may still be waiting to learn what follows it."""

    target: str = "next"
    written: bool = False
    """Whether it leaves a node that the author wrote with `exec_node`."""


class GraphBuilder:
    def __init__(self) -> None:
        self.line = 0
        self.function = ""
        self.open: list[Exit] = []
        """The transitions that lead to whatever comes next."""
        self._drafts: list[tuple[Node, list[Exit]]] = []
        self._counts: Counter[str] = Counter()
        self._block = ""
        self._on_error = ""

    def number(self, kind: str) -> int:
        self._counts[kind] += 1
        return self._counts[kind]

    def temporary(self) -> str:
        return f"__{self.number('temporary')}"

    def fresh_name(self, kind: str) -> str:
        stem = f"_{self.function}_{kind}" if self.function else f"_{kind}"
        return f"{stem}{self.number(stem)}"

    def add(self, node: Node, *, written: bool = False) -> Node:
        node = dataclasses.replace(
            node,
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
        for exit in self.detach():
            exit.target = target

    def detach(self) -> list[Exit]:
        """Take the open transitions, to join them to something later."""
        exits, self.open = self.open, []
        return exits

    def bookmark(self) -> Exit:
        """Learns the target that leads to whatever comes next, for a loop to come back to."""
        self.open.append(Exit())
        return self.open[-1]

    def wildcard(self, kind: str) -> str:
        stem = self.fresh_name(kind)
        self.go_to(f"{stem}.*")
        return stem

    def arm(self, name: str, condition: str = "") -> None:
        """Start a target of a wildcard. Open transitions must have been detached."""
        self.add(Node(name=name, action="transition", boolean_condition=condition))

    def fork(self, condition: str) -> list[Exit]:
        """Go on where `condition` is true, and return the way on where it is false."""
        stem = self.wildcard("if")
        self.arm(f"{stem}.a", condition)
        true = self.detach()
        self.arm(f"{stem}.b")
        false, self.open = self.open, true
        return false

    @contextmanager
    def inside(self, block: str = "", on_error: str = "") -> Iterator[None]:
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
