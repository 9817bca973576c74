"""Following one `%%ask` to its end. The notebook's own thread shows the events, and asks for any review."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from IPython.core.error import StdinNotImplementedError
from IPython.display import display

from langcode._support.streams import Stream
from langcode.agent import AgentEvent, Attempt, AttemptFinished, ChatReply, CodeAgent, Run
from langcode.errors import UsageError
from langcode.frontends._notebook.live import AttemptsView


class NotebookQuestion:
    """`screen` makes events safe to show. `noun` is what the headings call an attempt."""

    def __init__(self, screen: Callable[[Iterable[AgentEvent]], None], noun: str) -> None:
        self._screen, self._view = screen, AttemptsView(noun)
        self._inbox: queue.SimpleQueue[AgentEvent | tuple[Attempt, Future[bool]] | None] = queue.SimpleQueue()
        self._error: BaseException | None = None

    def review(self, attempt: Attempt) -> bool:
        """The agent's `review`. It runs in another thread, where `input` could not be interrupted."""
        answer: Future[bool] = Future()
        self._inbox.put((attempt, answer))
        return answer.result()

    def follow(self, agent: CodeAgent, stream: Stream[AgentEvent, Any]) -> Run | ChatReply:
        """Show the stream's events, and return its result. An interrupt stops the agent, and is raised again."""
        threading.Thread(target=self._read, args=(stream,), daemon=True).start()
        try:
            self._show_all(is_stopped=False)
        except BaseException:
            agent.stop()
            self._view.end("stopped")
            self._show_all(is_stopped=True)
            raise
        if self._error is not None:
            self._view.end("ended by an error")
            raise self._error
        outcome: Run | ChatReply = stream.result
        return outcome

    def _read(self, stream: Stream[AgentEvent, Any]) -> None:
        try:
            with stream:
                for event in stream:
                    self._inbox.put(event)
        except BaseException as error:
            self._error = error
        self._inbox.put(None)

    def _show_all(self, *, is_stopped: bool) -> None:
        while (item := self._inbox.get()) is not None:
            if isinstance(item, tuple):
                is_kept = False
                try:
                    is_kept = not is_stopped and _is_accepted(item[0])
                finally:
                    item[1].set_result(is_kept)
            else:
                self._screen([item])
                self._view(item)
                if isinstance(item, AttemptFinished) and item.rollback_error:
                    print(f"Not fully rolled back. {item.rollback_error}")


def _is_accepted(attempt: Attempt) -> bool:
    display(attempt.changes)
    try:
        return input("Keep these changes? [y/N] ").strip().lower() in ("y", "yes")
    except StdinNotImplementedError:
        raise UsageError(
            "--review asks a question, and this notebook is being run without a person."
        ) from None
