"""The actions that are not Python: those that talk, think, choose and use a kernel."""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from langcode._support.arguments import to_seconds
from langcode._support.log import log
from langcode._support.streams import Emit, discard
from langcode.autograms._program.nodes import Node
from langcode.autograms._program.program import LinkedNode
from langcode.autograms._program.templates import Prose
from langcode.autograms._runtime import messages as _messages
from langcode.autograms._runtime.state import ConversationState, Turn
from langcode.errors import ModelError, UsageError
from langcode.models import Message, Model, ModelReply, ModelRequest, Usage

if TYPE_CHECKING:
    from langcode.jupyter import ExecutionResult
    from langcode.jupyter._adapter import ExecutorAdapter

_TRIES_WITH_BANNED_PHRASES = 3
_TRIES_FOR_A_WHOLE_REPLY = 2
_FIRST_TURN_THAT_MAY_END = 3


@dataclass
class Environment:
    """What a turn reaches outside its conversation."""

    wait_for: Callable[..., Any]
    """Blocks for the result of an async function and its arguments."""
    model: Callable[[], Model]
    kernel: Callable[[], Awaitable[ExecutorAdapter]]
    emit: Emit[str] = discard


class Actions:
    """Performs those actions for one turn, and counts its model calls."""

    def __init__(
        self, state: ConversationState, environment: Environment, halt: Callable[[str], BaseException]
    ) -> None:
        self._state = state
        self._config = state.program.config
        self._environment = environment
        self._halt = halt
        self._model_calls = 0
        self.usage = Usage(0, 0)

    def perform(self, step: LinkedNode) -> str:
        """Run a step's action, and give its output."""
        assert step.text is not None
        node, frame = step.node, self._state.frames[-1]
        text = step.text.render(self._state.lookup)
        match node.action:
            case "chat":
                return self._remember(node, text, self._write(node, text, self._environment.emit))
            case "chat_exact":
                return self._remember(node, "Say your next line.", self._send(text))
            case "chat_suffix":
                instruction = f"Reply, and end your reply with exactly this text: {text}"
                reply = _messages.with_suffix(self._write(node, instruction), text)
                return self._remember(node, instruction, self._send(reply))
            case "thought":
                return self._remember(node, text, self._write(node, text))
            case "thought_qa":
                return f"{text}\n\n{self._remember(node, text, self._write(node, text))}"
            case "thought_exact":
                return self._remember(node, "Think to yourself before you go on.", text)
            case "run_code":
                return str(self._environment.wait_for(self._run_code, text))
            case "code_agent":
                self._count_model_call()
                return str(self._environment.wait_for(self._solve, text))
            case "set_prompt":
                frame.prompt = text
            case "append_prompt":
                frame.prompt += f"\n{text}"
            case "set_user_prompt":
                frame.user_prompt = text
            case "append_user_prompt":
                frame.user_prompt += f"\n{text}"
        return ""

    def choose(self, step: LinkedNode) -> int:
        """The transition that the model picks. The first, if its answer names none."""
        question = cast(Prose, step.question).render(self._state.lookup)
        return self._classify(step.node, question, step.node.transition_choices) or 0

    def interjection(self, steps: Sequence[LinkedNode]) -> LinkedNode | None:
        """The interjection that the user's reply calls for."""
        if not steps:
            return None
        config, chat = self._config, cast(LinkedNode, self._state.frames[-1].step)
        choices = [
            node.condition_interjection
            + (f" (For example: {node.example_interjection})" if node.example_interjection else "")
            for node in (step.node for step in steps)
        ]
        choices.append(config.interjection_default_answer)
        index = self._classify(chat.node, config.interjection_question, choices)
        return None if index is None or index == len(steps) else steps[index]

    def simulate_user(
        self, interjections: Sequence[LinkedNode], max_turns: int, chance: random.Random
    ) -> tuple[str, str, bool]:
        state, config = self._state, self._config
        if state.status != "waiting":
            raise UsageError(
                "There is nothing for a user to answer: the conversation has not begun, or is over."
            )
        node = cast(LinkedNode, state.frames[-1].step).node
        instruction, target = self._sample(node, [step.node for step in interjections], max_turns, chance)
        if instruction == config.end_signal:
            return instruction, target, True
        instruction = Prose(instruction).render(state.lookup)
        messages = _messages.for_user(config, state.frames[-1].user_prompt, self._visible(), instruction)
        text = self._generate(messages, [f"{config.user_name}'s reply:", f"{config.user_name}:"])
        return text, target, bool(text)

    def _sample(
        self, node: Node, interjections: Sequence[Node], max_turns: int, chance: random.Random
    ) -> tuple[str, str]:
        """An instruction for the simulated user, and where it should lead."""
        turn = self._state.replies + 1
        playable = [each for each in interjections if each.user_interjection]
        endings = [each for each in playable if each.user_interjection == self._config.end_signal]
        if endings and turn >= max_turns:
            return endings[0].user_interjection, endings[0].key
        roll = chance.random()
        for each in playable:
            if each not in endings or turn >= _FIRST_TURN_THAT_MAY_END:
                roll -= each.probability_interjection
                if roll < 0:
                    return each.user_interjection, each.key
        count, lead = len(node.transitions), self._config.default_primary_prob_delta
        weights = node.transition_probs or [(1 - lead) / count + lead * (i == 0) for i in range(count)]
        (index,) = chance.choices(range(count), weights)
        instruction = node.user_instruction_transitions[index] if node.user_instruction_transitions else ""
        if not instruction and count > 1:
            choice = node.transition_choices[index]
            instruction = f'Reply so that the answer to "{node.transition_question}" is "{choice}".'
        return instruction or "Reply as you naturally would.", node.transitions[index]

    def _visible(self, category: str = "") -> list[Turn]:
        turns = self._state.turns[self._state.frames[-1].first_visible_turn :]
        return [turn for turn in turns if turn.category == category] if category else turns

    def _remember(self, node: Node, instruction: str, answer: str) -> str:
        frame, is_thought = self._state.frames[-1], node.action.startswith("thought")
        kept = instruction if is_thought or frame.pending is None else None
        self._state.turns.append(Turn(frame.pending, kept, answer, is_thought, node.state_category))
        frame.pending = None
        return answer

    def _send(self, text: str) -> str:
        if text and self._environment.emit is not discard:
            self._environment.wait_for(self._environment.emit, text)
        return text

    def _write(self, node: Node, instruction: str, emit: Emit[str] = discard) -> str:
        config, frame = self._config, self._state.frames[-1]
        now = Turn(frame.pending, instruction)
        messages = _messages.for_agent(config, node, frame.prompt, self._visible(node.conv_scope), now)
        labels = [label for label in (_messages.cue_of(node, config), f"{config.agent_name}:") if label]
        if not config.banned_phrases:
            return self._generate(messages, labels, emit)
        # A reply that may be thrown away cannot be streamed.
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
        turns, pending = self._visible(node.conv_scope), self._state.frames[-1].pending
        messages = _messages.for_choice(self._config, node, turns, pending, question, choices)
        return _messages.read_choice(self._generate(messages, []), choices)

    def _count_model_call(self) -> None:
        self._model_calls += 1
        if self._model_calls > (limit := self._config.max_model_calls):
            raise self._halt(f"the turn passed its limit of {limit:,} model calls (max_model_calls).")

    def _generate(self, messages: list[Message], labels: Sequence[str], emit: Emit[str] = discard) -> str:
        """The text of a whole reply. Part of one must never choose a branch, or be run as code."""
        labels = labels if self._config.post_process_response else []
        for _ in range(_TRIES_FOR_A_WHOLE_REPLY):
            self._count_model_call()
            reply: ModelReply = self._environment.wait_for(
                _generate, self._environment.model(), messages, labels, emit
            )
            self.usage += reply.usage
            if reply.is_whole:
                return reply.text
            if reply.text and emit is not discard:  # What has been streamed cannot be taken back.
                break
        raise ModelError(reply.problem)

    async def _run_code(self, code: str) -> str:
        kernel = await self._environment.kernel()
        result = await kernel.run_cell(code, to_seconds(self._config.code_timeout))
        return self._ran(code, result, not result.error)

    async def _solve(self, question: str) -> str:
        from langcode.agent import CodeAgent

        kernel = await self._environment.kernel()
        agent = CodeAgent(self._environment.model(), kernel.executor, timeout=self._config.code_timeout)
        run = await agent.arun(question)
        self.usage += run.usage
        if any(attempt.rollback_error for attempt in run.attempts):
            log.warning("A failed attempt of a code_agent node was not fully undone.")
        code = run.solution and f"{run.solution.imports}\n{run.solution.code}".strip()
        return self._ran(code or None, run.result, run.success)

    def _ran(self, code: str | None, result: ExecutionResult | None, is_ok: bool) -> str:
        self._state.last_code, self._state.last_code_ok = code, is_ok
        return result.text.rstrip("\n") if result else ""


async def _generate(
    model: Model, messages: list[Message], labels: Sequence[str], emit: Emit[str]
) -> ModelReply:
    """The reply without its speaker's label. The pieces that `emit` gets add up to it."""
    written = sent = ""

    async def send(text: str) -> None:
        nonlocal sent
        # They differ only if the stream turned out to be thinking that had no opening tag.
        if piece := text[len(sent) :] if text.startswith(sent) else f"\n\n{text}":
            sent = text
            await emit(piece)

    async def on_text(piece: str) -> None:
        nonlocal written
        written += piece
        start = written.lstrip().casefold()
        if not any(label.casefold().startswith(start) for label in labels):
            await send(_messages.without_label(written, labels))

    reply = await model.generate(ModelRequest(messages), None if emit is discard else on_text)
    text = _messages.without_label(reply.text, labels)
    await send(text)
    return replace(reply, text=text)
