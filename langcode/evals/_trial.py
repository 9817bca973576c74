"""The record of one strategy's try at one question, as it is stored."""

from pydantic import BaseModel

from langcode.models import ModelReply


class AttemptRecord(BaseModel):
    prefix: str = ""
    code: str = ""
    passed: bool
    feedback: str = ""
    output: str = ""


class ReplyRecord(BaseModel):
    request: str
    """A digest of the request."""
    reply: ModelReply
    seconds: float


class Trial(BaseModel):
    id: str
    strategy: str
    trial: int
    digest: str
    question: str
    reference: str = ""
    scores: dict[str, float] = {}
    """A score that does not apply to the question is left out."""
    error: str | None = None
    """Why the trial failed to run."""
    calls: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    seconds: float = 0
    code: str = ""
    scoring: str = ""
    """What went wrong with the code in the scoring kernel."""
    attempts: list[AttemptRecord] = []
    replies: list[ReplyRecord] = []

    @property
    def key(self) -> tuple[str, int, str]:
        return self.id, self.trial, self.strategy
