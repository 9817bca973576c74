"""A conversation's state as JSON, and back."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from langcode._support.formats import read_record
from langcode.autograms._memory.values import MAX_DEPTH, Decoder, Encoder, UnsavableError
from langcode.autograms._program.nodes import TEMPORARY
from langcode.autograms._program.program import Program
from langcode.autograms._runtime.interpreter import run_import
from langcode.autograms._runtime.state import ConversationState, Frame, Turn
from langcode.errors import AutogramError, DataError

JSON_VERSION = 1
_KIND = "autogram_memory"
_PLAIN_FIELDS = (
    "status",
    "replies",
    "visits_at_call",
    "last_state",
    "last_user_reply",
    "last_code",
    "last_code_ok",
)
_NODES_NAMED = 3


def save(state: ConversationState) -> str:
    encoder = Encoder(state)
    frame = state.frames[0]
    try:
        top = encoder.scope(state.top)
        frames = []
        for frame in state.frames:
            aside = None if frame.set_aside is None else encoder.scope(frame.set_aside)
            values = {"set_aside": aside, "variables": encoder.encode(frame.variables)}
            frames.append(vars(frame) | values | {"step": frame.step and frame.step.key})
        frame = state.frames[0]
        binders = encoder.scope(state.binders)
        output = encoder.scope({"_last_variable_output": state.output})
    except (UnsavableError, RecursionError) as error:
        raise AutogramError(_why_unsavable(encoder.variable, frame, error)) from None
    record = {
        "type": _KIND,
        "version": JSON_VERSION,
        **{name: getattr(state, name) for name in _PLAIN_FIELDS},
        "turns": [vars(turn) for turn in state.turns],
        "imports": list(state.imported),
        "top": top,
        "frames": frames,
        "binders": binders,
        "output": output,
        "visits": state.visits,
        "nodes": {key: step.node.digest for key, step in state.program.steps.items()},
        "flow": {key: step.node.flow_digest for key, step in state.program.steps.items()},
    }
    return json.dumps(record)


def _why_unsavable(variable: str, frame: Frame, error: Exception) -> str:
    holder = f"the variable {variable!r}" + (f" in {frame.function}()" if frame.function else "")
    cure = "Delete it before the chat node, or keep plain data in it."
    if TEMPORARY.fullmatch(variable) and frame.step:
        holder = f"a loop or statement that is under way at {frame.step.node.place}"
        cure = "Loop over a list, and leave any `with` before a chat node."
    if isinstance(error, RecursionError):
        return f"This memory cannot be saved: {holder} is nested more than {MAX_DEPTH} levels deep."
    return (
        f"This memory cannot be saved: {holder} holds {error}. {cure} An object that all conversations "
        "share, or a class, can be given a name in python_modules."
    )


def load(text: str | bytes, program: Program) -> ConversationState:
    try:
        record = read_record(text, _KIND, JSON_VERSION)
        _check_unchanged(record["nodes"], record.get("flow", {}), program)
        return _restore(record, program)
    except (AutogramError, DataError):
        raise
    except KeyError as error:
        raise DataError(
            f"This memory cannot be loaded: it, or the autogram's config, lacks {error}."
        ) from error
    except Exception as error:  # Rebuilding a value runs its class's code, which may raise anything.
        raise DataError(f"This memory cannot be loaded: {type(error).__name__}: {error}") from error


def _check_unchanged(digests: dict[str, str], flow: dict[str, str], program: Program) -> None:
    """Refuse a change to anything but wording. A memory from 0.2.0 has no `flow`, and allows none."""
    steps = program.steps
    changes = [
        f"{steps[key].node.place} differs" if key in steps else f"node {key!r} is gone"
        for key, digest in digests.items()
        if key not in steps
        or (steps[key].node.digest != digest and steps[key].node.flow_digest != flow.get(key))
    ]
    if changes:
        more = f"; and {len(changes) - _NODES_NAMED} more" if len(changes) > _NODES_NAMED else ""
        raise AutogramError(
            f"The autogram has changed since this memory was saved: {'; '.join(changes[:_NODES_NAMED])}"
            f"{more}. Resume it with the earlier program, or start a new conversation."
        )


def _restore(record: dict[str, Any], program: Program) -> ConversationState:
    state = ConversationState(program, **{name: record[name] for name in _PLAIN_FIELDS})
    state.visits = Counter(record["visits"])
    state.turns = [Turn(**turn) for turn in record["turns"]]
    for key in record["imports"]:
        code = program.steps[key].code
        if not (code and code.fixed and code.fixed.is_import):
            raise ValueError(f"the node {key!r} is not an import")
        state.imported[key] = run_import(code.fixed)
    decoder = Decoder(state)

    def scope(pairs: list[Any]) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        decoder.fill(variables, pairs)
        return variables

    decoder.fill(state.top, record["top"])
    state.frames = []
    for saved in record["frames"]:
        aside = None if saved["set_aside"] is None else scope(saved["set_aside"])
        values = {"set_aside": aside, "variables": decoder.decode(saved["variables"])}
        state.frames.append(
            Frame(**saved | values | {"step": saved["step"] and program.steps[saved["step"]]})
        )
    state.binders = scope(record["binders"])
    (state.output,) = scope(record["output"]).values()
    if state.status not in ("new", "waiting", "finished") or (state.status == "waiting") != bool(
        state.frames[-1].step
    ):
        raise ValueError("its status does not fit its frames")
    return state
