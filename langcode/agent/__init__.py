"""An agent that has a model write code, checks the code in a kernel, and asks again until it works.

`CodeAgent` (`_agent.py`) takes a question and starts one of two loops. `run` (`_run.py`) makes attempts until a
program passes. `chat` (`_chat.py`) makes an attempt for each cell that the model wants to run, until the model
answers. An attempt is one reply of the model, and `_attempt.py` has its whole life, in this order:

1. **Ask.** The kernel's variables and files are surveyed, `Prompts` words the request, and the program is
   found in the model's reply (all in `_prompts/`).
2. **Approve.** The caller's `approve` function may refuse the program before any of it runs.
3. **Checkpoint.** The agent holds the session, so that nobody else's cell comes between, and takes a checkpoint.
4. **Check.** The checks in `checks=` run the program and give verdicts, and the tests follow. If all of them
   pass, the checks for doubts, such as lost data, add warnings (all in `_checks/`).
5. **Keep or roll back.** An attempt that passed stays in the kernel, unless the caller's `review` function
   rejects it. Any other attempt is undone (`_rollback.py`), and the next request tells the model what went wrong.

With `candidates=`, several replies share an attempt's number, and one of them is kept (`_candidates.py`). An attempt
that is nothing new (`_repeats.py`) makes the model start afresh, with other sampling.

Each step is recorded in an `Attempt` (`_records.py`) and streamed as an event (`_events.py`). The caller gets a
`Run` or a `ChatReply` (`_results.py`), which a notebook shows with `_display.py`. What the agent remembers for the
next question is in `_conversation.py`, and what it knows of the kernel's cells in `_kernel_record.py`.
`_provenance.py` picks the cells that an answer rests on, and `_export.py` writes them as a script or a notebook.
"""

from langcode._support.streams import AsyncStream, Stream
from langcode.agent._agent import CodeAgent
from langcode.agent._checks.checklist import DEFAULT_CHECKS, CheckLike
from langcode.agent._checks.grading import agrade, grade
from langcode.agent._conversation import Approve, History, Review
from langcode.agent._display import headline, rollback_label
from langcode.agent._events import (
    AgentEvent,
    AttemptFinished,
    AttemptStarted,
    CheckFinished,
    ModelText,
    ReviewStarted,
    RunFinished,
    SolutionWritten,
)
from langcode.agent._prompts.prompts import Brief, Prompts
from langcode.agent._records import Attempt, Solution, StopReason, TestResult, Verdict
from langcode.agent._results import ChatReply, Run

__all__ = [
    "DEFAULT_CHECKS",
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
    "ReviewStarted",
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
