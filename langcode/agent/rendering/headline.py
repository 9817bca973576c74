"""How the end of a run is put to a person."""

from langcode.agent._records import StopReason
from langcode.models import Usage

_ENDINGS: dict[StopReason, str] = {
    "passed": "Passed",
    "max_attempts": "Failed",
    "repeated": "Failed, since the model kept repeating itself",
    "rejected": "Not approved",
    "budget": "Out of tokens",
    "stopped": "Stopped",
}


def headline(reason: StopReason, attempts: int, usage: Usage) -> str:
    """Return a sentence such as "Passed (2 attempts, 310 tokens)."."""
    tokens = f", {usage.total_tokens:,} tokens" if usage.total_tokens else ""
    return f"{_ENDINGS[reason]} ({attempts} attempt{'' if attempts == 1 else 's'}{tokens})."
