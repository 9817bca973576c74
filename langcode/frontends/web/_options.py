"""What a client may ask of its own session, and how that combines with what the operator set."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from langcode._support.arguments import from_seconds, to_seconds
from langcode.agent import CodeAgent
from langcode.jupyter import Limits, Sandbox
from langcode.models import ModelLike

_SANDBOX_LIMITS = ("total_memory_bytes", "disk_bytes", "processes", "cpus")
_KERNEL_LIMITS = ("memory_bytes", *_SANDBOX_LIMITS)
_NEED_SANDBOX = {"network", *_SANDBOX_LIMITS}


class SessionOptions(BaseModel):
    """Whatever is left out is as the operator set it. A limit can be tightened, and never loosened."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(default=None, description="One of the names that the operator allows.")
    timeout: float | None = Field(default=None, ge=1, le=1e12, description="For each cell, in milliseconds.")
    max_attempts: int | None = Field(default=None, ge=1)
    recover: bool | None = Field(default=None, description="Bring the variables back after a crash.")
    track_files: bool | None = Field(
        default=None,
        description="False leaves files out of checkpoints and attempts. True has recovery cover them too.",
    )
    sandbox: bool | None = None
    network: bool | list[str] | None = Field(default=None, description="What the sandbox may reach.")
    memory_bytes: int | None = None
    total_memory_bytes: int | None = None
    disk_bytes: int | None = None
    processes: int | None = None
    cpus: int | float | None = None


@dataclass(frozen=True)
class ServedSettings:
    """How a session's kernel and agent are made. The operator's are also the most that a client can have."""

    model: ModelLike | None
    allowed_models: Mapping[str, ModelLike]
    cell_seconds: float
    agent_options: Mapping[str, Any]
    kernel_options: Mapping[str, Any]

    @property
    def has_folder_on_host(self) -> bool:
        """A remote kernel's working folder is on its server, and one with a quota exists only in its sandbox."""
        return "url" not in self.kernel_options and self.as_options().disk_bytes is None

    def as_options(self) -> SessionOptions:
        """These settings in a client's terms. What is not set is None."""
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
        """A sentence for each option that asks for more than these settings allow."""
        most, given, found = self.as_options(), asked.model_dump(exclude_none=True), {}
        for name, value in given.items():
            limit = getattr(most, name)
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
        """These settings with the options that they allow."""
        given = asked.model_dump(exclude_none=True, exclude=set(self.refusals(asked)))
        kernel, agent = dict(self.kernel_options), dict(self.agent_options)
        seconds = given.get("timeout", math.inf) / 1000
        agent["timeout"] = from_seconds(min(seconds, to_seconds(agent["timeout"]) or math.inf))
        if "max_attempts" in given:
            agent["max_attempts"] = given["max_attempts"]
        for name in given.keys() & {"recover", "track_files"}:
            kernel[name] = given[name] and (kernel.get(name) or True)
        if limits := {name: given[name] for name in _KERNEL_LIMITS if name in given}:
            kernel["limits"] = dataclasses.replace(kernel.get("limits") or Limits(), **limits)
        if given.get("sandbox") or given.keys() & _NEED_SANDBOX:
            sandbox = kernel.get("sandbox") or Sandbox()
            kernel["sandbox"] = dataclasses.replace(sandbox, network=given.get("network", sandbox.network))
        model = self.allowed_models[given["model"]] if "model" in given else self.model
        return ServedSettings(model, self.allowed_models, min(seconds, self.cell_seconds), agent, kernel)


def _is_subset(hosts: bool | list[str], allowed: bool | list[str]) -> bool:
    """Each host must be written as the operator wrote it."""
    return isinstance(hosts, list) and isinstance(allowed, list) and set(hosts) <= set(allowed)
