"""The settings of an autogram."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from langcode._support.arguments import Duration, check_count, from_seconds, to_seconds
from langcode.errors import UsageError, UsageTypeError


@dataclass(frozen=True, kw_only=True)
class AutogramConfig:
    """An autogram's prompts, limits and other settings. The language reference describes each.

    Templates have the slots `<last_response>`, `<instruction>`, `<agent_name>` and `<user_name>`.

    Raises:
        UsageError: A setting has an invalid value.
    """

    start_state: str | None = None
    """The first node to run. By default `start1` if there is one, else the first."""

    agent_name: str = "Agent"
    user_name: str = "User"
    default_prompt: str = (
        "You are <agent_name>, in a conversation with <user_name>. Follow each instruction in square "
        "brackets. <user_name> cannot see the instructions, so do not mention them."
    )
    instruction_template: str = "<last_response>\n\n[Instruction for <agent_name>: <instruction>]"
    default_reply_start_template: str = "<agent_name>'s reply:"
    reply_start_type: Literal["suffix", "prefix", "none"] = "suffix"
    post_process_response: bool = True
    """Whether to remove a speaker's label, such as `Agent:`, from the start of the model's replies."""
    banned_phrases: Sequence[str] = ()
    error_response: str | None = None
    """The reply to use if the model writes a banned phrase three times in a row. With None, the turn fails."""

    default_question_prompt: str = "Read the end of this conversation, then answer the question about it."
    default_transition_context: int = 1
    interjection_question: str = "Which of these is true of the last message?"
    interjection_default_answer: str = "None of these."

    default_user_prompt: str = (
        "You are <user_name>, talking with <agent_name>. Write only what you would say."
    )
    user_instruction_template: str = "<last_response>\n\n[Instruction for <user_name>: <instruction>]"
    end_signal: str = "<end>"
    default_primary_prob_delta: float = 0.3

    python_imports: Sequence[str] = ()
    """Import statements to run for the program. It always has `math`, `operator`, `functools` and `ast`."""
    python_modules: Mapping[str, Any] = field(default_factory=dict)
    python_built_ins: Sequence[str] | None = None
    """The only built-ins that the program may name. This catches mistakes; it is not a sandbox."""
    self_referential: bool = False
    reference_memory_object: bool = False
    allow_code_injection: bool = False

    max_steps: int = 10_000_000
    max_model_calls: int = 1_000
    max_call_depth: int = 10_000
    max_history_chars: int = 200_000
    code_timeout: Duration = 60_000

    def __post_init__(self) -> None:
        for name in ("banned_phrases", "python_imports", "python_built_ins"):
            if isinstance(value := getattr(self, name), str):
                raise UsageTypeError(f"{name} is a list of strings. Write [{value!r}].")
        if not isinstance(self.python_modules, Mapping):
            raise UsageTypeError("python_modules maps names to objects, as in {'json': json}.")
        for name in ("max_steps", "max_model_calls", "max_call_depth", "max_history_chars"):
            value = getattr(self, name)  # A limit may be a float such as 1e6, or math.inf for no limit.
            check_count(name, int(min(value, 2**63)) if isinstance(value, float) and value >= 1 else value)
        if self.reply_start_type not in ("suffix", "prefix", "none"):
            raise UsageError(
                f"reply_start_type is 'suffix', 'prefix' or 'none', not {self.reply_start_type!r}."
            )
        if not 0 <= self.default_primary_prob_delta <= 1:
            raise UsageError(
                f"default_primary_prob_delta must be from 0 to 1, not {self.default_primary_prob_delta!r}."
            )
        if (seconds := to_seconds(self.code_timeout, "code_timeout")) is not None:
            object.__setattr__(self, "code_timeout", from_seconds(seconds))
