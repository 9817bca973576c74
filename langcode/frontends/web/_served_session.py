"""One session of the web app, and the work that clients can ask of it.

*Work* is a cell, a preview or a question. It runs in a task of its own and writes its events to the session's log,
so it goes on if the client that asked for it disconnects.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import IO, Any, Literal

from starlette.exceptions import HTTPException

from langcode._support.arguments import Duration
from langcode._support.loops import call_user
from langcode.agent import (
    Attempt,
    AttemptFinished,
    CodeAgent,
    History,
    ReviewStarted,
    RunFinished,
)
from langcode.errors import CellTimeoutError, CheckpointError, WorkspaceError
from langcode.frontends.web import _events as events
from langcode.frontends.web._chat.turns import ChatTurns
from langcode.frontends.web._client_writes import ClientWrites
from langcode.frontends.web._event_log import EventLog
from langcode.frontends.web._quota import Quota
from langcode.frontends.web._session_folder import SessionFolder, SessionManifest, title_from
from langcode.frontends.web._session_setup import KernelSetup
from langcode.frontends.web._settings import ServedSettings, WebLimits
from langcode.jupyter import AsyncJupyter, AsyncPreview, Checkpoint, ExecutionResult, RestoreReport

_NAMED_UPLOADS = 10
"""How many of the latest uploads the agent is told about."""


class ServedSession:
    """A kernel with its agent, its checkpoints and its events. It does one thing at a time.

    `run_cell`, `preview_cell` and `ask` start their work in the background, and return the id of its first event.

    Attributes:
        checkpoints: By number, each checkpoint with the agent's conversation at that moment.
        turns: The messages that chat pages have sent.
        preview: The last preview, until it is committed or discarded.
        quota: For a user's session, its part in that user's limits.
        streams: How many responses are reading the session's events.
        is_busy: Whether the session is doing something that rules out other work.
        last_used: When it last had a request or finished some work, by `time.monotonic`.
    """

    def __init__(
        self,
        jupyter: AsyncJupyter,
        folder: SessionFolder,
        manifest: SessionManifest,
        settings: ServedSettings,
        limits: WebLimits,
    ) -> None:
        self.id = folder.id
        self.jupyter, self.folder, self.manifest = jupyter, folder, manifest
        self.settings, self.limits = settings, limits
        self.agent = CodeAgent(settings.model, jupyter, **settings.agent_options)
        self.setup = KernelSetup(jupyter, settings.cell_seconds)
        self.client_writes = ClientWrites(jupyter)
        self.log = EventLog(folder.events, limits)
        self.turns = ChatTurns(self.log)
        self.checkpoints: dict[int, tuple[Checkpoint, History]] = {}
        self.preview: AsyncPreview | None = None
        self.quota: Quota | None = None
        self.streams = 0
        self.is_busy = False
        self.last_used = time.monotonic()
        self._uses = 0
        self._unused = asyncio.Event()
        self._work: asyncio.Task[None] | None = None
        self._is_stopping = False

    @property
    def idle_seconds(self) -> float:
        return 0 if self._uses else time.monotonic() - self.last_used

    # Cells and questions

    def run_cell(self, code: str, timeout: Duration, stdin: str | None, *, with_changes: bool) -> int:
        async def run() -> ExecutionResult:
            stream = self.jupyter.stream_cell(code, timeout, stdin)
            if self._is_stopping:  # A stop came before the cell was submitted.
                stream.stop()
            with contextlib.suppress(CellTimeoutError):
                async for event in stream:
                    self.log.append(event)
            return stream.result

        async def work() -> events.Event:
            if not with_changes:
                return events.CellFinished.of(await run(), None)
            point = None
            with contextlib.ExitStack() as stack:
                # Changes to files can be listed only if there is a checkpoint to compare them with.
                if self.jupyter.attempts_cover_files:
                    with contextlib.suppress(CheckpointError):
                        point = stack.enter_context(await self.jupyter.checkpoint(exact=False, files=True))
                before = await self.jupyter.take_snapshot(code, point)
                result = await run()
                return events.CellFinished.of(result, await self.jupyter.changes_since(before))

        return self._begin(events.CellStarted(code=code), work)

    def preview_cell(self, code: str, timeout: Duration, *, force: bool) -> int:
        async def work() -> events.Event:
            if self._is_stopping:
                return events.Failed(error="Stopped", message="The preview was stopped before it began.")
            try:
                self.preview = preview = await self.jupyter.preview(
                    code, timeout, force=force, event_handler=self.log.append
                )
            except CheckpointError as error:
                return events.Failed(
                    error=type(error).__name__, message=str(error), refused=bool(error.hazards)
                )
            return events.CellFinished.of(
                preview.result,
                preview.changes,
                report=vars(preview.report),
                refused=preview.refused,
                can_commit=preview.can_commit,
            )

        return self._begin(events.PreviewStarted(code=code, force=force), work)

    async def close_preview(self, *, commit: bool) -> RestoreReport:
        self.refuse_busy()
        if self.preview is None:
            raise HTTPException(
                404, "This session has no open preview. Any later cell or question discards a preview."
            )
        if not commit:
            report = self.preview.report
            self._drop_preview()
            return report
        with self.occupied():
            report = await self.preview.commit()
        self.preview = None
        self.log.append(events.PreviewClosed(committed=True, **vars(report)))
        return report

    def ask(
        self,
        question: str,
        mode: Literal["run", "chat"],
        tests: str | None,
        returns: Mapping[str, Any] | None = None,
        *,
        message: events.ChatMessage | None = None,
        review: Callable[[Attempt], Awaitable[bool]] | None = None,
    ) -> int:
        """`message` and `review` are a chat page's. Its `review` sees what the operator's own has let through."""
        self.refuse_busy()
        asked, uploads = question, self.manifest.uploads
        # The model does not know what has been uploaded, so tell it, unless the question names an upload.
        if question.strip() and uploads and not any(path in question for path in uploads):
            asked += f"\n\nFiles in the working folder: {', '.join(uploads)}"
        stream = (
            self.agent.astream(asked, tests, returns=returns)
            if mode == "run"
            else self.agent.astream_chat(asked, returns=returns)
        )
        operators_review = self.settings.agent_options.get("review")
        reviews_logged = asyncio.Semaphore(0)

        async def both_reviews(attempt: Attempt) -> bool:
            await reviews_logged.acquire()  # What `review` logs must follow the attempt's events.
            if operators_review is not None and not await call_user(operators_review, attempt):
                return False
            return review is None or await review(attempt)

        async def work() -> events.Event:
            self.agent.review = operators_review if review is None else both_reviews
            usage = None
            try:
                async with stream:
                    while not isinstance(event := await anext(stream), RunFinished):
                        self.log.append(event)
                        if isinstance(event, ReviewStarted):
                            reviews_logged.release()
                        elif isinstance(event, AttemptFinished):
                            usage = event.usage
                    return event
            except Exception as error:
                return events.Failed.of(error, usage)

        return self._begin(events.QuestionStarted(question=question, mode=mode, message=message), work)

    def _begin(
        self,
        first: events.CellStarted | events.PreviewStarted | events.QuestionStarted,
        work: Callable[[], Awaitable[events.Event]],
    ) -> int:
        """Log the event `first`, start `work` in a task, and return the event's id. `work` returns the last event."""
        # The session becomes busy now, and not when the task starts, so that no other request gets in between.
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.occupied())
            if self.quota is not None:
                stack.enter_context(self.quota.working())
            occupation = stack.pop_all()

        async def carry_out() -> None:
            with occupation:
                try:
                    await self.setup.ensure()
                    last = await work()
                except Exception as error:
                    last = events.Failed.of(error)
            is_question = isinstance(first, events.QuestionStarted)
            self.folder.record(self.manifest, self.agent.history if is_question else None)
            self.log.append(last)

        self._drop_preview()
        self._is_stopping = False
        if self.manifest.title is None:
            text = first.question if isinstance(first, events.QuestionStarted) else first.code
            self.manifest.title = title_from(text)
            self.folder.record(self.manifest)
        self.log.append(first)
        self._work = asyncio.create_task(carry_out())
        return self.log.last_id

    def call_after_work(self, function: Callable[[], None]) -> None:
        """Call a function when the work that has just been started ends."""
        assert self._work is not None
        self._work.add_done_callback(lambda _: function())

    def _drop_preview(self) -> None:
        if self.preview is not None:
            self.preview.discard()
            report, self.preview = self.preview.report, None
            self.log.append(events.PreviewClosed(committed=False, **vars(report)))

    def stop(self) -> None:
        self._is_stopping = True
        self.turns.withdraw_approval()
        self.agent.stop()
        self.jupyter.stop_execution()

    async def halt(self) -> None:
        """Stop the work, wait for its end, and discard any preview."""
        self.stop()
        if self._work is not None and not self._work.done():
            await asyncio.wait([self._work])
        self._drop_preview()

    # Files

    async def upload(self, path: str, content: IO[bytes], size: int) -> None:
        await self.jupyter.files.write(path, content)
        await self.client_writes.add(path, content, self.manifest.checkpoints_made)
        self.turns.disown(path)
        earlier = [each for each in self.manifest.uploads if each != path]
        self.manifest.uploads = [*earlier, path][-_NAMED_UPLOADS:]
        self.folder.record(self.manifest)
        self.log.append(events.FileUploaded(path=path, size=size))

    async def delete_file(self, path: str) -> None:
        await self.jupyter.files.delete(path)
        await self.client_writes.add(path, None, self.manifest.checkpoints_made)
        self.turns.disown(path)
        self.manifest.uploads = [each for each in self.manifest.uploads if each != path]
        self.folder.record(self.manifest)
        self.log.append(events.FileDeleted(path=path))

    async def delete_attachment(self, path: str) -> bool:
        """Delete a file that came with a message. Return whether it is gone, as it may have been already."""
        try:
            await self.delete_file(path)
        except WorkspaceError:
            return all(file.path != path for file in await self.jupyter.files.list())
        return True

    # Checkpoints

    async def checkpoint(self, *, exact: bool, files: bool | None) -> int:
        if len(self.checkpoints) >= self.limits.checkpoints:
            raise HTTPException(
                429, f"This session has its limit of {self.limits.checkpoints} checkpoints. Delete one first."
            )
        with self.occupied():
            saved = await self._take_checkpoint(exact, files), History(self.agent.history)
        number = self.manifest.checkpoints_made = self.manifest.checkpoints_made + 1
        self.checkpoints[number] = saved
        self.folder.record(self.manifest)
        self.log.append(events.CheckpointSaved(checkpoint=number))
        return number

    async def _take_checkpoint(self, exact: bool, files: bool | None) -> Checkpoint:
        """Unless the request or the session's options say whether to cover files, cover them if that is possible."""
        if files is None and self.settings.kernel_options.get("track_files") is None:
            with contextlib.suppress(CheckpointError):
                return await self.jupyter.checkpoint(exact=exact, files=True)
        return await self.jupyter.checkpoint(exact=exact, files=files)

    async def restore(self, number: int, attachments: Collection[str] = ()) -> RestoreReport:
        """Restore a checkpoint and its conversation. A later conversation would speak of variables that are gone.

        `attachments` are the files of the messages that are thereby taken back. They are deleted.
        """
        point, history = self._find_checkpoint(number)
        with self.occupied():
            self._drop_preview()
            report = await self.client_writes.omit_from(await self.jupyter.restore(point), number)
            left = dict(report.files_left)
            for path in attachments:
                if await self.delete_attachment(path):
                    left.pop(path, None)
                else:
                    left[path] = "it came with a later message, and could not be deleted"
            report = dataclasses.replace(report, files_left=left)
        self.agent.history[:] = history
        self.folder.record(self.manifest, self.agent.history)
        self.log.append(events.Restored(checkpoint=number, **vars(report)))
        return report

    def delete_checkpoint(self, number: int) -> None:
        point, _ = self._find_checkpoint(number)
        point.close()
        del self.checkpoints[number]

    async def restart(self) -> None:
        await self.halt()
        with self.occupied():
            await self.jupyter.restart()
        self.agent.reset()
        self.folder.record(self.manifest, self.agent.history)
        self.log.append(events.Restarted())

    def _find_checkpoint(self, number: int) -> tuple[Checkpoint, History]:
        if number not in self.checkpoints:
            raise HTTPException(404, f"This session has no checkpoint {number}.")
        return self.checkpoints[number]

    # Whether the session is idle or busy

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """During the block, the session does not count as idle, and a shutdown waits for the block to end."""
        self._uses += 1
        self._unused.clear()
        try:
            yield
        finally:
            self._uses, self.last_used = self._uses - 1, time.monotonic()
            if not self._uses:
                self._unused.set()

    async def wait_until_unused(self) -> None:
        while self._uses:
            await self._unused.wait()

    @contextlib.contextmanager
    def occupied(self) -> Iterator[None]:
        """Like `in_use`, and the session is busy too: during the block, all other work is refused."""
        self.refuse_busy()
        self.is_busy = True
        try:
            with self.in_use():
                yield
        finally:
            self.is_busy = False

    def refuse_busy(self) -> None:
        if self.is_busy:
            raise HTTPException(
                409, "This session is busy. Wait for its cell or question to end, or stop it."
            )
