"""A trial, which is one strategy's try at one question, as it is stored."""

from typing import Any

from pydantic import BaseModel

from langcode.models import ModelReply

CODE_SCORES = ("imports", "executes", "hidden_tests")
VALUE_SCORES = ("succeeded", "right_value", "silently_wrong")
VALUE_FIELDS = ("expected_value", "success", "value", "warnings", "explanation")
"""The fields of `Trial` that are columns only where a question has an expected value."""

Key = tuple[str, int, str]
"""A question's id, a trial's number and a strategy's name."""


class AttemptRecord(BaseModel):
    """What the report shows of an attempt."""

    prefix: str = ""
    code: str = ""
    passed: bool
    feedback: str = ""
    output: str = ""


class ReplyRecord(BaseModel):
    """A reply of the model, kept so that other strategies can share it."""

    request: str
    """A digest of the request."""
    reply: ModelReply
    seconds: float


class Trial(BaseModel):
    """One line of a results file. A field that is added needs a default, since older files lack it."""

    id: str
    strategy: str
    trial: int
    position: int = 0
    """The question's place in the dataset."""
    digest: str
    """Of what the answer depends on."""
    scoring_digest: str | None = None
    """Of what only the scores depend on."""
    question: str
    reference: str = ""
    expected_value: Any = None
    scores: dict[str, float] = {}
    """A score that does not apply to the question is left out."""
    error: str | None = None
    """Why the trial failed to run."""
    calls: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    seconds: float = 0
    code: str = ""
    explanation: str = ""
    success: bool = False
    """Whether the agent called its answer a success."""
    value: Any = None
    warnings: list[str] = []
    scoring: str = ""
    """What went wrong with the code in the scoring kernel."""
    attempts: list[AttemptRecord] = []
    replies: list[ReplyRecord] = []

    @property
    def key(self) -> Key:
        return self.id, self.trial, self.strategy
