"""Saves a session to its folder when it is parked, and loads it into a new kernel when it is resumed."""

from __future__ import annotations

import asyncio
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

_KILLED = (
    "The server ended without saving this session. Its variables and its conversation are as they were "
    "when it was last parked, if it ever was."
)


async def save_session(session: ServedSession) -> list[str]:
    """Save the files, the variables and the conversation. Return a sentence for each that could not be saved."""

    async def conversation() -> None:
        session.folder.write_conversation(session.agent.history)

    async def variables() -> None:
        session.manifest.left_out = dict(await session.jupyter.save(session.folder.variables))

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


async def load_session(session: ServedSession, refusals: list[str]) -> None:
    """Load a parked session into its new kernel, and log a `resumed` event that names whatever did not come back.

    `refusals` has a sentence for each of the session's options that the server no longer allows.
    """
    folder, manifest = session.folder, session.manifest
    await asyncio.to_thread(session.log.load)
    problems = [*refusals, *([_KILLED] if manifest.parked_at is None else manifest.problems)]
    missing = dict(manifest.left_out)
    if not session.settings.has_folder_on_host:
        for path in await asyncio.to_thread(_ordinary_files, folder.files):
            await session.jupyter.files.write(path.relative_to(folder.files), path)
    if folder.conversation.exists():
        try:
            session.agent.history[:] = History.from_json(folder.conversation.read_bytes())
        except DataError as error:
            problems.append(f"The conversation could not be loaded: {error}")
    if folder.variables.exists():
        try:
            not_loaded = await session.jupyter.load(folder.variables)
        except ResourceError:
            raise  # The shortage, as of memory, may pass. So the session stays parked, and can be tried again.
        except LangcodeError as error:
            # Another version of Python may be able to read the file, so the next save must not replace it.
            kept = folder.variables.rename(folder.path / f"variables-{time.time_ns()}.state")
            problems.append(f"The variables could not be loaded, and are kept as {kept.name}: {error}")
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
    session.log.append(Resumed(missing=missing, problems=problems))
    manifest.parked_at, manifest.problems = None, []


def _ordinary_files(folder: Path) -> list[Path]:
    """List the files under a folder, without symbolic links.

    A kernel may have worked in the folder, and a link that it left there could point to any file on this machine.
    """
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if path.is_file() and not path.is_symlink()]


async def _fetch_files(session: ServedSession) -> None:
    """Copy the kernel's working folder into the session's folder. The earlier copy stays until the new one is whole."""
    files, draft = session.jupyter.files, session.folder.path / "files.part"
    await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
    draft.mkdir()
    for file in await files.list(hidden=True):
        await files.download(file.path, draft / file.path)
    await asyncio.to_thread(shutil.rmtree, session.folder.files, ignore_errors=True)
    draft.rename(session.folder.files)
