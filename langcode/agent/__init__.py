"""The retry agent: generate, check, repair."""

from langcode.agent._agent import CodeAgent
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
from langcode.agent._prompts import Brief, Prompts
from langcode.agent._records import Attempt, ChatReply, Run, Solution, TestResult, Verdict
from langcode.agent._trial import agrade, grade

__all__ = [
    "AgentEvent",
    "Attempt",
    "AttemptFinished",
    "AttemptStarted",
    "Brief",
    "ChatReply",
    "CheckFinished",
    "CodeAgent",
    "History",
    "ModelText",
    "Prompts",
    "Run",
    "RunFinished",
    "Solution",
    "SolutionWritten",
    "TestResult",
    "Verdict",
    "agrade",
    "grade",
]
