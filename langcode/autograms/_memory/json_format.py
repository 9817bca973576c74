"""The JSON of `MemoryObject.to_json`. Users store it, so every version that was released must keep loading."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from langcode._support.records import read_record
from langcode.autograms._memory.value_encoding import MAX_DEPTH, Decoder, Encoder, UnsavableError
from langcode.autograms._program.linking import Program
from langcode.autograms._program.nodes import TEMPORARY
from langcode.autograms._runtime.conversation_state import ConversationState, Frame, Turn
from langcode.autograms._runtime.node_runner import run_import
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
            saved = vars(frame) | values | {"step": frame.current and frame.current.key}
            del saved["current"]  # The format calls this field "step".
            frames.append(saved)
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
        "nodes": {key: linked.node.digest for key, linked in state.program.linked_nodes.items()},
        "flow": {key: linked.node.flow_digest for key, linked in state.program.linked_nodes.items()},
    }
    return json.dumps(record)


def _why_unsavable(variable: str, frame: Frame, error: Exception) -> str:
    holder = f"the variable {variable!r}" + (f" in {frame.function}()" if frame.function else "")
    advice = "Delete it before the chat node, or keep plain data in it."
    if TEMPORARY.fullmatch(variable) and frame.current:
        holder = f"a loop or statement that is under way at {frame.current.node.place}"
        advice = "Loop over a list, and leave any `with` before a chat node."
    if isinstance(error, RecursionError):
        return f"This memory cannot be saved: {holder} is nested more than {MAX_DEPTH} levels deep."
    return (
        f"This memory cannot be saved: {holder} holds {error}. {advice} An object that all conversations "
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
    """Refuse a program whose nodes have changed in more than their wording since the memory was saved.

    A memory from version 0.2.0 has no `flow` hashes, so it does not allow changes of wording either.
    """
    linked_nodes = program.linked_nodes
    changes = [
        f"{linked_nodes[key].node.place} differs" if key in linked_nodes else f"node {key!r} is gone"
        for key, digest in digests.items()
        if key not in linked_nodes
        or (linked_nodes[key].node.digest != digest and linked_nodes[key].node.flow_digest != flow.get(key))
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
        code = program.linked_nodes[key].code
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
        key = saved.pop("step")
        state.frames.append(Frame(**saved | values, current=key and program.linked_nodes[key]))
    state.binders = scope(record["binders"])
    (state.output,) = scope(record["output"]).values()
    if state.status not in ("new", "waiting", "finished") or (state.status == "waiting") != bool(
        state.frames[-1].current
    ):
        raise ValueError("its status does not fit its frames")
    return state
