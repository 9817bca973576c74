"""Performs the actions of nodes that chat, think, set a prompt or use a kernel, and asks the model to choose."""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from langcode._support.arguments import to_seconds
from langcode._support.streams import Emit, discard
from langcode._support.telemetry import log
from langcode.autograms._program.linking import LinkedNode
from langcode.autograms._program.nodes import Node
from langcode.autograms._program.templates import TextTemplate
from langcode.autograms._runtime.conversation_state import ConversationState, Turn
from langcode.autograms._runtime.messages import (
    cue_of,
    for_agent,
    for_choice,
    for_user,
    read_choice,
    with_suffix,
    without_label,
)
from langcode.errors import ModelError, UsageError
from langcode.models import Message, Model, ModelReply, ModelRequest, Usage

if TYPE_CHECKING:
    from langcode.agent import Attempt, Run
    from langcode.jupyter import ExecutionResult
    from langcode.jupyter._adapter import ExecutorAdapter

_TRIES_WITH_BANNED_PHRASES = 3
_TRIES_FOR_A_WHOLE_REPLY = 2
_FIRST_TURN_THAT_MAY_END = 3


@dataclass
class TurnServices:
    """What a turn needs from outside the conversation: the model, a kernel, and somewhere to stream text."""

    wait_for: Callable[..., Any]
    """Calls an async function with the given arguments, and blocks until it has the result."""
    model: Callable[[], Model]
    kernel: Callable[[], Awaitable[ExecutorAdapter]]
    emit: Emit[str] = discard


class Actions:
    """Performs the actions of one turn, and counts the turn's model calls and tokens."""

    def __init__(
        self, state: ConversationState, services: TurnServices, halt: Callable[[str], BaseException]
    ) -> None:
        self._state = state
        self._config = state.program.config
        self._services = services
        self._halt = halt
        self._model_calls = 0
        self.usage = Usage(0, 0)

    def perform(self, linked: LinkedNode) -> str:
        """Perform the node's action, and return its output."""
        assert linked.text is not None
        node, frame = linked.node, self._state.frames[-1]
        text = linked.text.render(self._state.lookup)
        match node.action:
            case "chat":
                return self._add_to_history(node, text, self._write(node, text, self._services.emit))
            case "chat_exact":
                return self._add_to_history(node, "Say your next line.", self._send(text))
            case "chat_suffix":
                instruction = f"Reply, and end your reply with exactly this text: {text}"
                reply = with_suffix(self._write(node, instruction), text)
                return self._add_to_history(node, instruction, self._send(reply))
            case "thought":
                return self._add_to_history(node, text, self._write(node, text))
            case "thought_qa":
                return f"{text}\n\n{self._add_to_history(node, text, self._write(node, text))}"
            case "thought_exact":
                return self._add_to_history(node, "Think to yourself before you go on.", text)
            case "run_code":
                return str(self._services.wait_for(self._run_code, text))
            case "code_agent":
                self._count_model_call()
                return str(self._services.wait_for(self._run_code_agent, text))
            case "set_prompt":
                frame.prompt = text
            case "append_prompt":
                frame.prompt += f"\n{text}"
            case "set_user_prompt":
                frame.user_prompt = text
            case "append_user_prompt":
                frame.user_prompt += f"\n{text}"
        return ""

    def choose(self, linked: LinkedNode) -> int:
        """Ask the model the node's `transition_question`. Return its choice's index, or 0 if that is unclear."""
        question = cast(TextTemplate, linked.question).render(self._state.lookup)
        return self._classify(linked.node, question, linked.node.transition_choices) or 0

    def interjection(self, linked_nodes: Sequence[LinkedNode]) -> LinkedNode | None:
        """Ask the model whether the user's reply meets one of these nodes' conditions, and return that node."""
        if not linked_nodes:
            return None
        config, chat = self._config, cast(LinkedNode, self._state.frames[-1].current)
        choices = [
            node.condition_interjection
            + (f" (For example: {node.example_interjection})" if node.example_interjection else "")
            for node in (linked.node for linked in linked_nodes)
        ]
        choices.append(config.interjection_default_answer)
        index = self._classify(chat.node, config.interjection_question, choices)
        return None if index is None or index == len(linked_nodes) else linked_nodes[index]

    def simulate_user(
        self, interjections: Sequence[LinkedNode], max_turns: int, rng: random.Random
    ) -> tuple[str, str, bool]:
        state, config = self._state, self._config
        if state.status != "waiting":
            raise UsageError(
                "There is nothing for a user to answer: the conversation has not begun, or is over."
            )
        node = cast(LinkedNode, state.frames[-1].current).node
        instruction, target = self._pick_user_goal(
            node, [linked.node for linked in interjections], max_turns, rng
        )
        if instruction == config.end_signal:
            return instruction, target, True
        instruction = TextTemplate(instruction).render(state.lookup)
        messages = for_user(config, state.frames[-1].user_prompt, self._visible_turns(), instruction)
        text = self._generate(messages, [f"{config.user_name}'s reply:", f"{config.user_name}:"])
        return text, target, bool(text)

    def _pick_user_goal(
        self, node: Node, interjections: Sequence[Node], max_turns: int, rng: random.Random
    ) -> tuple[str, str]:
        """Pick a transition or an interjection at random. Return an instruction for the user, and its target."""
        turn = self._state.replies + 1
        playable = [each for each in interjections if each.user_interjection]
        endings = [each for each in playable if each.user_interjection == self._config.end_signal]
        if endings and turn >= max_turns:
            return endings[0].user_interjection, endings[0].key
        roll = rng.random()
        for each in playable:
            if each not in endings or turn >= _FIRST_TURN_THAT_MAY_END:
                roll -= each.probability_interjection
                if roll < 0:
                    return each.user_interjection, each.key
        count, lead = len(node.transitions), self._config.default_primary_prob_delta
        weights = node.transition_probs or [(1 - lead) / count + lead * (i == 0) for i in range(count)]
        (index,) = rng.choices(range(count), weights)
        instruction = node.user_instruction_transitions[index] if node.user_instruction_transitions else ""
        if not instruction and count > 1:
            choice = node.transition_choices[index]
            instruction = f'Reply so that the answer to "{node.transition_question}" is "{choice}".'
        return instruction or "Reply as you naturally would.", node.transitions[index]

    def _visible_turns(self, category: str = "") -> list[Turn]:
        """Return the turns that the current scope can see, or only those with this `state_category`."""
        turns = self._state.turns[self._state.frames[-1].first_visible_turn :]
        return [turn for turn in turns if turn.category == category] if category else turns

    def _add_to_history(self, node: Node, instruction: str, answer: str) -> str:
        """Add a turn to the history, with the user's unanswered reply if there is one. Return `answer`."""
        frame, is_thought = self._state.frames[-1], node.action.startswith("thought")
        kept = instruction if is_thought or frame.pending is None else None
        self._state.turns.append(Turn(frame.pending, kept, answer, is_thought, node.state_category))
        frame.pending = None
        return answer

    def _send(self, text: str) -> str:
        if text and self._services.emit is not discard:
            self._services.wait_for(self._services.emit, text)
        return text

    def _write(self, node: Node, instruction: str, emit: Emit[str] = discard) -> str:
        """Have the model write a chat reply or a thought, and ask again if it uses a banned phrase."""
        config, frame = self._config, self._state.frames[-1]
        now = Turn(frame.pending, instruction)
        messages = for_agent(config, node, frame.prompt, self._visible_turns(node.conv_scope), now)
        labels = [label for label in (cue_of(node, config), f"{config.agent_name}:") if label]
        if not config.banned_phrases:
            return self._generate(messages, labels, emit)
        # These replies are not streamed, because one with a banned phrase is discarded.
        for _ in range(_TRIES_WITH_BANNED_PHRASES):
            text = self._generate(messages, labels)
            if not any(phrase.casefold() in text.casefold() for phrase in config.banned_phrases):
                break
        else:
            if config.error_response is None:
                raise ModelError(
                    f"The model's last {_TRIES_WITH_BANNED_PHRASES} replies had a banned phrase."
                )
            text = config.error_response
        return text if emit is discard else self._send(text)

    def _classify(self, node: Node, question: str, choices: Sequence[str]) -> int | None:
        turns, pending = self._visible_turns(node.conv_scope), self._state.frames[-1].pending
        messages = for_choice(self._config, node, turns, pending, question, choices)
        return read_choice(self._generate(messages, []), choices)

    def _count_model_call(self) -> None:
        self._model_calls += 1
        if self._model_calls > (limit := self._config.max_model_calls):
            raise self._halt(f"the turn passed its limit of {limit:,} model calls (max_model_calls).")

    def _generate(self, messages: list[Message], labels: Sequence[str], emit: Emit[str] = discard) -> str:
        """Return the text of a complete reply, or raise `ModelError`.

        A reply that was cut off must never choose a branch or be run as code.
        """
        labels = labels if self._config.post_process_response else []
        for _ in range(_TRIES_FOR_A_WHOLE_REPLY):
            self._count_model_call()
            reply: ModelReply = self._services.wait_for(
                _generate, self._services.model(), messages, labels, emit
            )
            self.usage += reply.usage
            if reply.is_whole:
                return reply.text
            # The user has seen part of this reply, so a second try cannot replace it.
            if reply.text and emit is not discard:
                break
        raise ModelError(reply.problem)

    async def _run_code(self, code: str) -> str:
        self._record_result(code, None, False)  # This stands if the program catches an exception from here.
        kernel = await self._services.kernel()
        result = await kernel.run_cell(code, to_seconds(self._config.code_timeout))
        return self._record_result(code, result, not result.error)

    async def _run_code_agent(self, question: str) -> str:
        from langcode.agent import CodeAgent

        self._record_result(None, None, False)  # This stands if the program catches an exception from here.
        kernel = await self._services.kernel()
        agent = CodeAgent(self._services.model(), kernel.executor, timeout=self._config.code_timeout)
        run = await agent.arun(question)
        self.usage += run.usage
        if any(attempt.rollback_error for attempt in run.attempts):
            log.warning("A failed attempt of a code_agent node was not fully undone.")
        code = run.solution and f"{run.solution.imports}\n{run.solution.code}".strip()
        output = self._record_result(code or None, run.result, run.success)
        return "\n".join(filter(None, [output, *_not_undone(run)]))

    def _record_result(self, code: str | None, result: ExecutionResult | None, is_ok: bool) -> str:
        """Set `_last_code` and `_last_code_ok`, and return the cell's text as the node's output."""
        self._state.last_code, self._state.last_code_ok = code, is_ok
        return result.text.rstrip("\n") if result else ""


def _not_undone(run: Run) -> list[str]:
    """Return a line for the node's output about each failed attempt whose effects remain.

    A program may parse the output of a run that succeeded. So that output gets no line for an attempt that only
    added variables or files, as most failed attempts on an executor without checkpoints do.
    """
    lines = [
        f"A failed attempt was not fully undone. {attempt.rollback_error}"
        for attempt in run.attempts
        if attempt.rollback_error and (not run.success or _may_have_changed_data(attempt))
    ]
    return list(dict.fromkeys(lines))


def _may_have_changed_data(attempt: Attempt) -> bool:
    """Whether the attempt called a tool, changed or removed a variable or a file, or has unknown effects."""
    changes = attempt.changes
    if changes is None or changes.calls:
        return True
    return any(change.kind != "added" for change in (*changes.variables, *changes.files))


async def _generate(
    model: Model, messages: list[Message], labels: Sequence[str], emit: Emit[str]
) -> ModelReply:
    """Get the model's reply without a speaker's label such as "Agent:", and stream the same text to `emit`."""
    written = sent = ""

    async def send(text: str) -> None:
        nonlocal sent
        # `text` continues `sent`, unless what was streamed turned out to be thinking with no opening tag.
        # Then the real reply is sent as a new paragraph.
        if piece := text[len(sent) :] if text.startswith(sent) else f"\n\n{text}":
            sent = text
            await emit(piece)

    async def on_text(piece: str) -> None:
        nonlocal written
        written += piece
        start = written.lstrip().casefold()
        # Hold the text back while it could still turn out to be a label.
        if not any(label.casefold().startswith(start) for label in labels):
            await send(without_label(written, labels))

    reply = await model.generate(ModelRequest(messages), None if emit is discard else on_text)
    text = without_label(reply.text, labels)
    await send(text)
    return replace(reply, text=text)
