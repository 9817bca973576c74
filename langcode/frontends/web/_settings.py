"""The server's limits and settings, and the options with which a client may tighten them for its session."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from langcode._support.arguments import Duration, check_count, from_seconds, to_seconds
from langcode.agent import CodeAgent
from langcode.jupyter import Limits, Sandbox
from langcode.models import ModelLike

_SANDBOX_LIMITS = ("total_memory_bytes", "disk_bytes", "processes", "cpus")
_KERNEL_LIMITS = ("memory_bytes", *_SANDBOX_LIMITS)
_NEED_SANDBOX = {"network", *_SANDBOX_LIMITS}


@dataclass(frozen=True)
class WebLimits:
    """Limits on what clients can cost the server. Durations are milliseconds or a `timedelta`.

    Attributes:
        sessions: How many sessions may have a kernel at once. Parked sessions do not count. If there is a state
            folder, the session that has been idle for longest is parked to make room for another.
        checkpoints: How many checkpoints each session may have.
        streams: How many responses may be reading one session's events at once.
        request_bytes: The largest request, other than an upload.
        replay_bytes: How much of a session's latest events is kept in memory. A client that is slow, or that
            reconnects, misses nothing unless it is further behind than this.
        idle: A session that runs nothing and gets no request for this long is parked. If there is no state
            folder, it is closed.
        stall: If a client reads nothing from a stream for this long, the stream is closed.
        file_bytes: The largest file that can be uploaded or downloaded.
        history_bytes: How much of a session's output is kept on disk, for reloading the page and for
            exporting a notebook.
        grace: How long running cells and questions get to finish when the server shuts down.
        sessions_per_user: With `authenticate`, how many of one user's sessions may have a kernel at once, on all
            workers together. To make room, the one that has been idle for longest is parked.
        running_per_user: How many cells and questions one user may have running, on all workers together.
        disk_bytes_per_user: The space that all of one user's sessions may take, with their files, histories and
            saved variables. Past it, a cell that writes is stopped, and new work is refused.
        retention: A parked session that has not been used for this long is deleted, with its files. None keeps
            sessions until a client deletes them.

    Raises:
        UsageError: If a limit is not above zero.
    """

    sessions: int = 64
    checkpoints: int = 32
    streams: int = 16
    request_bytes: int = 1 << 20
    replay_bytes: int = 16 << 20
    idle: Duration = timedelta(hours=1)
    stall: Duration = timedelta(minutes=1)
    file_bytes: int = 2 << 30
    history_bytes: int = 256 << 20
    grace: Duration = timedelta(seconds=20)
    sessions_per_user: int = 8
    running_per_user: int = 4
    disk_bytes_per_user: int = 10 << 30
    retention: Duration | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("idle", "stall", "grace", "retention"):
                to_seconds(value, f"WebLimits.{name}")
            else:
                check_count(f"WebLimits.{name}", value)


class SessionOptions(BaseModel):
    """The options of one session. Each defaults to the server's setting, and a limit can only be made stricter."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(
        default=None, description="The agent's model: one of the names in `models` of GET /options."
    )
    timeout: float | None = Field(
        default=None, ge=1, le=1e12, description="The longest that a cell may run, in milliseconds."
    )
    max_attempts: int | None = Field(
        default=None, ge=1, description="How many attempts the agent gets for a question."
    )
    recover: bool | None = Field(
        default=None, description="If a cell crashes the kernel, bring back the variables from before it."
    )
    track_files: bool | None = Field(
        default=None,
        description="By default, restoring a checkpoint or undoing an attempt also puts files back. "
        "False turns that off. True also puts files back after a crash.",
    )
    sandbox: bool | None = Field(default=None, description="Run the kernel in a sandbox.")
    network: bool | list[str] | None = Field(
        default=None,
        description="The hosts that the sandbox may connect to, true for all, or false for none.",
    )
    memory_bytes: int | None = Field(default=None, description="The kernel is killed if it uses more memory.")
    total_memory_bytes: int | None = Field(
        default=None, description="The memory of all the sandbox's processes together."
    )
    disk_bytes: int | None = Field(default=None, description="The space that the sandbox's files may take.")
    processes: int | None = Field(
        default=None, description="How many processes and threads the sandbox may have at once."
    )
    cpus: int | float | None = Field(
        default=None, description="How many processor cores the sandbox may use."
    )


@dataclass(frozen=True)
class ServedSettings:
    """How to make a session's kernel and agent.

    The server's settings come from `create_app`, and are both the defaults and the limits for every session.
    `for_session` applies a client's options to them.
    """

    model: ModelLike | None
    allowed_models: Mapping[str, ModelLike]
    cell_seconds: float
    agent_options: Mapping[str, Any]
    kernel_options: Mapping[str, Any]

    @property
    def has_folder_on_host(self) -> bool:
        """Whether the kernel's working folder is an ordinary folder on this machine.

        It is not for a remote kernel, or for a sandbox with a disk limit, which keeps its files in memory.
        """
        return "url" not in self.kernel_options and self.as_options().disk_bytes is None

    def as_options(self) -> SessionOptions:
        """Return these settings as a client sees them. An option that is not set is None."""
        kernel, sandbox = self.kernel_options, self.kernel_options.get("sandbox")
        attempts = inspect.signature(CodeAgent).parameters["max_attempts"].default
        return SessionOptions(
            timeout=None if math.isinf(self.cell_seconds) else min(max(self.cell_seconds * 1000, 1), 1e12),
            max_attempts=self.agent_options.get("max_attempts", attempts),
            recover=kernel.get("recover"),
            track_files=None if kernel.get("track_files") is None else bool(kernel["track_files"]),
            sandbox=sandbox is not None,
            network=sandbox.network if sandbox else None,
            **{name: getattr(kernel.get("limits"), name, None) for name in _KERNEL_LIMITS},
        )

    def refusals(self, asked: SessionOptions) -> dict[str, str]:
        """Return an error message for each option that asks for more than these settings allow, by its name."""
        most, given = self.as_options(), asked.model_dump(exclude_none=True)
        found = {}
        for name, value in given.items():
            limit = getattr(most, name)
            if name == "disk_bytes" and limit is None:  # It would take the place of the limit on /tmp.
                limit = getattr(self.kernel_options.get("limits"), "tmp_bytes", None)
            if name == "model":
                is_allowed, limit = value in self.allowed_models, list(self.allowed_models)
            elif name in {"sandbox", *_NEED_SANDBOX} and "url" in self.kernel_options:
                is_allowed, limit = (name, value) == ("sandbox", False), "no sandbox on a remote kernel"
            elif name == "sandbox":
                is_allowed = value or not (limit or given.keys() & _NEED_SANDBOX)
            elif name == "network":
                is_allowed = limit in (None, True) or not value or _is_subset(value, limit)
            else:
                is_allowed = limit is None or value <= limit
            if not is_allowed:
                found[name] = f"{name} cannot be {value!r:.200} on this server, which allows {limit!r}."
        return found

    def for_session(self, asked: SessionOptions) -> ServedSettings:
        """Return these settings with a client's options applied. Options that they do not allow are ignored."""
        given = asked.model_dump(exclude_none=True, exclude=set(self.refusals(asked)))
        kernel, agent = dict(self.kernel_options), dict(self.agent_options)
        seconds = given.get("timeout", math.inf) / 1000
        agent["timeout"] = from_seconds(min(seconds, to_seconds(agent["timeout"]) or math.inf))
        if "max_attempts" in given:
            agent["max_attempts"] = given["max_attempts"]
        for name in given.keys() & {"recover", "track_files"}:
            # Turning an option on keeps the server's own value for it, which may be a `FileTracking`.
            kernel[name] = given[name] and (kernel.get(name) or True)
        if limits := {name: given[name] for name in _KERNEL_LIMITS if name in given}:
            kernel["limits"] = dataclasses.replace(kernel.get("limits") or Limits(), **limits)
        if given.get("sandbox") or given.keys() & _NEED_SANDBOX:
            sandbox = kernel.get("sandbox") or Sandbox()
            kernel["sandbox"] = dataclasses.replace(sandbox, network=given.get("network", sandbox.network))
        model = self.allowed_models[given["model"]] if "model" in given else self.model
        return ServedSettings(model, self.allowed_models, min(seconds, self.cell_seconds), agent, kernel)


def _is_subset(hosts: bool | list[str], allowed: bool | list[str]) -> bool:
    """Whether every host is in the allowed list, spelled the same. Wildcards are not expanded."""
    return isinstance(hosts, list) and isinstance(allowed, list) and set(hosts) <= set(allowed)


async def call_operator(function: Callable[[Any], Any], argument: object) -> Any:
    """Call a function of the operator's, sync or async. A sync one runs in a thread, since it may query a database."""
    is_async = inspect.iscoroutinefunction(function)
    result = function(argument) if is_async else await run_in_threadpool(function, argument)
    return await result if inspect.isawaitable(result) else result
