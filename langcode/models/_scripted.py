"""A model for tests."""

from collections import deque
from collections.abc import Iterable

from langcode.errors import ModelError
from langcode.models._protocol import ModelReply, ModelRequest, OnText
from langcode.models._thinking import ThinkingFilter


class ScriptedModel:
    """A model that gives fixed answers, for tests.

    Args:
        answers: What to give, in order. An exception is raised.

    Attributes:
        requests: What the model has been asked so far.
    """

    def __init__(self, answers: Iterable[str | ModelReply | Exception]) -> None:
        self._answers = deque([answers] if isinstance(answers, str) else answers)
        self.requests: list[ModelRequest] = []

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        """Return the next answer, streamed line by line. Raises `ModelError` when none is left."""
        self.requests.append(ModelRequest([message.copy() for message in request.messages], request.tool))
        if not self._answers:
            raise ModelError(f"The ScriptedModel has no answer left for request {len(self.requests)}.")
        answer = self._answers.popleft()
        if isinstance(answer, Exception):
            raise answer
        reply = ThinkingFilter().clean(ModelReply(answer) if isinstance(answer, str) else answer)
        if on_text is not None:
            for line in reply.text.splitlines(keepends=True):
                await on_text(line)
        return reply
