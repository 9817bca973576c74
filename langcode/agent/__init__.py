"""The retry agent: generate, check, repair."""

from langcode._support.streams import AsyncStream, Stream
from langcode.agent._agent import CodeAgent
from langcode.agent._checks.grading import agrade, grade
from langcode.agent._checks.kinds import CheckLike
from langcode.agent._conversation import Approve, Review
from langcode.agent._events import (
    AgentEvent,
    AttemptFinished,
    AttemptStarted,
    CheckFinished,
    ModelText,
    RunFinished,
    SolutionWritten,
)
from langcode.agent._history import History
from langcode.agent._prompts.prompts import Brief, Prompts
from langcode.agent._records import Attempt, ChatReply, Run, Solution, StopReason, TestResult, Verdict
from langcode.agent._rendering.headline import headline, rollback_label

__all__ = [
    "AgentEvent",
    "Approve",
    "AsyncStream",
    "Attempt",
    "AttemptFinished",
    "AttemptStarted",
    "Brief",
    "ChatReply",
    "CheckFinished",
    "CheckLike",
    "CodeAgent",
    "History",
    "ModelText",
    "Prompts",
    "Review",
    "Run",
    "RunFinished",
    "Solution",
    "SolutionWritten",
    "StopReason",
    "Stream",
    "TestResult",
    "Verdict",
    "agrade",
    "grade",
    "headline",
    "rollback_label",
]
