"""How the end of a run or of an attempt is put to a person."""

from langcode.agent._events import AttemptFinished
from langcode.agent._records import Attempt, StopReason
from langcode.models import Usage

_ENDINGS: dict[StopReason, str] = {
    "passed": "Passed",
    "max_attempts": "Failed",
    "repeated": "Failed, since the model kept repeating itself",
    "rejected": "Not approved",
    "budget": "Out of tokens",
    "stopped": "Stopped",
    "not_undone": "Failed, and could not be undone",
}


def headline(reason: StopReason, attempts: int, usage: Usage) -> str:
    """Return a sentence such as "Passed (2 attempts, 310 tokens)."."""
    tokens = f", {usage.total_tokens:,} tokens" if usage.total_tokens else ""
    return f"{_ENDINGS[reason]} ({attempts} attempt{'' if attempts == 1 else 's'}{tokens})."


def rollback_label(attempt: Attempt | AttemptFinished) -> str:
    """Return what follows "failed" in an attempt's heading, such as ", rolled back"."""
    if attempt.rollback_error:
        return ", not fully rolled back"
    return ", rolled back" if attempt.rolled_back else ""
