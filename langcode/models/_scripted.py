"""A model for tests."""

from collections import deque
from collections.abc import Iterable

from langcode.errors import ModelError
from langcode.models._protocol import ModelReply, ModelRequest, OnText


class ScriptedModel:
    """Replays `answers` in order, raising any that is an exception, and keeps what it got in `requests`."""

    def __init__(self, answers: Iterable[str | ModelReply | Exception]) -> None:
        self._answers = deque([answers] if isinstance(answers, str) else answers)
        self.requests: list[ModelRequest] = []

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        self.requests.append(ModelRequest([message.copy() for message in request.messages], request.tool))
        if not self._answers:
            raise ModelError(f"The ScriptedModel has no answer left for request {len(self.requests)}.")
        answer = self._answers.popleft()
        if isinstance(answer, Exception):
            raise answer
        reply = ModelReply(answer) if isinstance(answer, str) else answer
        if on_text is not None:
            for line in reply.text.splitlines(keepends=True):
                await on_text(line)
        return reply
