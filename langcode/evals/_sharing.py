"""The model as one strategy sees it: its calls are counted, and shared with other strategies."""

import hashlib
import json
import time
from collections.abc import Sequence

from langcode.evals._trial import ReplyRecord
from langcode.models import Model, ModelReply, ModelRequest, OnText


class SharedModel:
    """Wraps a model. The nth time that a strategy sends a request, it gets another strategy's nth reply to it.

    Each strategy still draws its samples independently of one another, so its score is what it would be
    alone. Strategies differ only from where they ask differently, which costs fewer calls and less noise.
    """

    def __init__(self, model: Model, earlier: Sequence[Sequence[ReplyRecord]]) -> None:
        self._model = model
        self._unused: dict[str, list[ReplyRecord]] = {}
        for replies in earlier:
            for digest in {record.request for record in replies}:
                own = [record for record in replies if record.request == digest]
                self._unused[digest] = max(self._unused.get(digest, []), own, key=len)
        self.replies: list[ReplyRecord] = []
        self.saved_seconds = 0.0

    @property
    def prefers_tool(self) -> bool:
        return bool(getattr(self._model, "prefers_tool", False))

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        text = json.dumps([list(request.messages), request.tool and vars(request.tool)])
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        if self._unused.get(digest):
            record = self._unused[digest].pop(0)
            self.saved_seconds += record.seconds
        else:
            started = time.monotonic()
            # Not streamed, since some servers count tokens only for a whole answer.
            reply = await self._model.generate(request)
            record = ReplyRecord(request=digest, reply=reply, seconds=time.monotonic() - started)
        self.replies.append(record)
        if on_text is not None and record.reply.text:
            await on_text(record.reply.text)
        return record.reply
