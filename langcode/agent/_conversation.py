"""An agent's options, and what it remembers from one question to the next."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from langcode.agent._checks.kinds import Check
from langcode.agent._history import History
from langcode.agent._prompts.prompts import Prompts
from langcode.agent._records import Attempt, Solution
from langcode.agent._tools import AgentTools
from langcode.models import Model

if TYPE_CHECKING:
    from langcode.context import Docs

Approve = Callable[[Solution], bool | Awaitable[bool]]
"""Says whether a solution may run."""
Review = Callable[[Attempt], bool | Awaitable[bool]]
"""Says whether an attempt that has passed may stay."""


@dataclass
class Conversation:
    """`CodeAgent` documents the options.

    Attributes:
        kept_code: The source of each cell that was kept, under the mark that it left in the kernel.
        value_name: The variable that an earlier question's value was put in, which is not the user's.
    """

    model: Model
    prompts: Prompts
    checks: list[Check]
    docs: str | Docs | None
    tools: AgentTools
    approve: Approve | None
    review: Review | None
    seconds: float
    max_attempts: int
    max_cells: int
    candidates: int
    token_budget: int | None
    write_tests: bool
    show_images: bool
    reply_format: Literal["tool", "fenced"]
    history: History
    kept_code: dict[str, str] = field(default_factory=dict)
    value_name: str = ""
