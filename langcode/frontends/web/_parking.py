"""Saves a session to its folder when it is parked, and loads it into a new kernel when it is resumed."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import time
from pathlib import Path

from langcode._support.telemetry import log
from langcode.agent import History
from langcode.errors import DataError, LangcodeError, ResourceError
from langcode.frontends._saved_state import failed_to_load, keep_copy
from langcode.frontends.web._events import Failed, Resumed
from langcode.frontends.web._served_session import ServedSession

_TO_THE_MODEL = (
    "The kernel has been restarted, and what the latest code did to its variables is lost. "
    "Make any variable that you need again."
)
_CHANGING_VARIABLES = ("cell_started", "question_started", "restored", "restarted")


async def save_session(session: ServedSession) -> list[str]:
    """Save the files, the variables and the conversation. Return a sentence for each that could not be saved."""

    async def conversation() -> None:
        session.folder.write_conversation(session.agent.history)

    async def variables() -> None:
        async with session.setup.withheld() as replaced:
            session.manifest.left_out = replaced | await session.jupyter.save(session.folder.variables)
        session.manifest.saved_at = session.log.last_id

    async def files() -> None:
        if not session.settings.has_folder_on_host:
            await _fetch_files(session)

    problems = []
    for save in (files, variables, conversation):
        try:
            await save()
        except (LangcodeError, OSError) as error:
            log.warning("The %s of web session %s could not be saved.", save.__name__, session.id)
            problems.append(f"The latest {save.__name__} could not be saved: {error}")
    return problems


async def send_files(session: ServedSession) -> None:
    """Put a parked session's files into its new kernel's working folder, unless that is the session's own folder."""
    if not session.settings.has_folder_on_host:
        for path in await asyncio.to_thread(_ordinary_files, session.folder.files):
            await session.jupyter.files.write(path.relative_to(session.folder.files), path)


async def load_session(session: ServedSession, refusals: list[str]) -> None:
    """Load a parked session into its new kernel, and log a `resumed` event that names whatever did not come back.

    `refusals` has a sentence for each of the session's options that the server no longer allows.
    """
    folder, manifest = session.folder, session.manifest
    await asyncio.to_thread(session.log.load)
    problems, missing, lost_after = [*refusals, *manifest.problems], dict(manifest.left_out), None
    if manifest.parked_at is None or manifest.problems:
        lost_after = await asyncio.to_thread(_lost_after, session)
    if manifest.parked_at is None:
        problems += _losses_in_a_kill(session, lost_after)
    if folder.conversation.exists():
        try:
            session.agent.history[:] = History.from_json(folder.conversation.read_bytes())
        except DataError as error:
            name = _set_aside(folder.conversation)
            problems.append(f"The conversation could not be loaded, and is kept as {name}: {error}")
    if folder.variables.exists():
        try:
            not_loaded = await session.jupyter.load(folder.variables)
        except ResourceError:
            raise  # The shortage, as of memory, may pass. So the session stays parked, and can be tried again.
        except LangcodeError as error:
            name = _set_aside(folder.variables)
            lost_after = manifest.saved_at = 0
            problems.append(f"The variables could not be loaded, and are kept as {name}: {error}")
        else:
            missing |= not_loaded
            if names := failed_to_load(folder.variables, not_loaded):
                kept = await asyncio.to_thread(keep_copy, folder.variables)
                problems.append(
                    f"The earlier saved state, which still has {', '.join(names)}, is kept as {kept.name}."
                )
    if session.log.has_unfinished_work:
        session.log.append(
            Failed(
                error="ServerKilled", message="The server stopped while this cell or question was running."
            )
        )
    history = session.agent.history
    if lost_after is not None and history and history[-1]["content"] != _TO_THE_MODEL:
        history.append({"role": "user", "content": _TO_THE_MODEL})
    session.log.append(Resumed(missing=missing, problems=problems, lost_after=lost_after))
    manifest.parked_at, manifest.problems = None, []


def _set_aside(path: Path) -> str:
    """Rename a file that cannot be loaded, so that the next save does not replace it. Return its new name.

    Another version of Python or of langcode may be able to read it.
    """
    return path.rename(path.with_stem(f"{path.stem}-{time.time_ns()}")).name


def _lost_after(session: ServedSession) -> int | None:
    """Return the id of the last event before the variables were saved, or None if they have not changed since."""
    number = last_change = last_parking = 0
    for event in session.log.history():
        number += event["missed"] if event["type"] == "gap" else 1
        if event["type"] in _CHANGING_VARIABLES or event.get("committed"):
            last_change = number
        elif event["type"] == "parked":
            last_parking = number
    saved_at = last_parking if session.manifest.saved_at is None else session.manifest.saved_at
    return saved_at if last_change > saved_at else None


def _losses_in_a_kill(session: ServedSession, lost_after: int | None) -> list[str]:
    lost = [] if lost_after is None else ["variables"]
    if not session.settings.has_folder_on_host:
        lost.append("files")
    if not lost:
        return []
    fate = "as they were when it was last saved" if session.folder.variables.exists() else "gone"
    return [f"The server ended without saving this session. Its {' and '.join(lost)} are {fate}."]


def _ordinary_files(folder: Path) -> list[Path]:
    """List the files under a folder, without symbolic links.

    A kernel may have worked in the folder, and a link that it left there could point to any file on this machine.
    """
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if path.is_file() and not path.is_symlink()]


async def _fetch_files(session: ServedSession) -> None:
    """Copy the kernel's working folder into the session's folder. The earlier copy stays until the new one is whole."""
    files, folder = session.jupyter.files, session.folder
    draft, earlier = folder.path / "files.part", folder.path / "files.old"
    for leftover in (draft, earlier):
        await asyncio.to_thread(shutil.rmtree, leftover, ignore_errors=True)
    draft.mkdir()
    for file in await files.list(hidden=True):
        await files.download(file.path, draft / file.path)
    with contextlib.suppress(FileNotFoundError):
        folder.files.rename(earlier)
    draft.rename(folder.files)
    await asyncio.to_thread(shutil.rmtree, earlier, ignore_errors=True)
