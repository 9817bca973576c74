"""Builds the messages that the model is sent, and reads its answers. Nothing here calls a model."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence

from langcode.autograms._config import AutogramConfig
from langcode.autograms._program.nodes import LETTERS, Node
from langcode.autograms._runtime.conversation_state import Turn
from langcode.models import Message

_SLOT = re.compile(r"<(last_response|instruction|agent_name|user_name)>")


def fill(template: str, config: AutogramConfig, last_response: str = "", instruction: str = "") -> str:
    """Fill in a template's slots. This takes one pass, so "<user_name>" in a user's text is left alone."""
    slots = {
        "last_response": last_response,
        "instruction": instruction,
        "agent_name": config.agent_name,
        "user_name": config.user_name,
    }
    return _SLOT.sub(lambda match: slots[match[1]], template).strip()


def cue_of(node: Node, config: AutogramConfig) -> str:
    """Return the words that prompt the model to speak at this node, such as "Agent's reply:"."""
    return fill(config.default_reply_start_template if node.reply_start is None else node.reply_start, config)


def for_agent(
    config: AutogramConfig, node: Node, prompt: str, turns: Sequence[Turn], now: Turn
) -> list[Message]:
    """Return the messages that ask the model for a chat reply or a thought. `now` is the turn to complete."""

    def layout(turn: Turn, template: str) -> str:
        if turn.instruction is None:
            return turn.user or ""
        return fill(template, config, _said(config.user_name, turn.user), turn.instruction)

    past = [(layout(turn, config.instruction_template), turn.agent) for turn in turns]
    last = layout(now, node.instruction_template or config.instruction_template)
    return _alternating(config, fill(prompt, config), past, last, cue_of(node, config))


def for_user(config: AutogramConfig, prompt: str, turns: Sequence[Turn], instruction: str) -> list[Message]:
    """Return the messages that ask the model to play the user. The roles are swapped, and thoughts are hidden."""
    past: list[tuple[str, str | None]] = []
    unanswered: list[str] = []
    for turn in turns:
        if turn.user is not None:
            past.append(("\n\n".join(unanswered), turn.user))
            unanswered = []
        if turn.agent is not None and not turn.is_thought:
            unanswered.append(turn.agent)
    heard = _said(config.agent_name, "\n\n".join(unanswered))
    last = fill(config.user_instruction_template, config, heard, instruction)
    return _alternating(config, fill(prompt, config), past, last, f"{config.user_name}'s reply:")


def _alternating(
    config: AutogramConfig, prompt: str, past: Sequence[tuple[str, str | None]], last: str, cue: str
) -> list[Message]:
    """Arrange a conversation as alternating user and assistant messages.

    `past` has pairs of what the model was told and what it answered, if it did. The oldest pairs are left out
    to keep within `max_history_chars`.
    """
    room, first = config.max_history_chars, len(past)
    while first and (room := room - len(past[first - 1][0]) - len(past[first - 1][1] or "")) >= 0:
        first -= 1
    messages: list[Message] = []
    waiting = [prompt]
    for heard, answer in past[first:]:
        waiting.append(heard)
        if answer is not None:
            messages.append({"role": "user", "content": _paragraphs(waiting) or "(No reply.)"})
            messages.append({"role": "assistant", "content": answer})
            waiting = []
    ending = cue if config.reply_start_type == "suffix" else ""
    messages.append({"role": "user", "content": _paragraphs([*waiting, last, ending])})
    if config.reply_start_type == "prefix" and cue:
        messages.append({"role": "assistant", "content": cue})
    return messages


def for_choice(
    config: AutogramConfig,
    node: Node,
    turns: Sequence[Turn],
    pending: str | None,
    question: str,
    choices: Sequence[str],
) -> list[Message]:
    """Return the message that shows the latest exchanges, and asks the model a multiple-choice question."""
    count = config.default_transition_context if node.transition_context is None else node.transition_context
    lines = []
    for index, turn in enumerate(turns[-count:] if count else []):
        # A `Turn` starts with the user's text, but an exchange ends with it. So if a reply is pending, the
        # first turn's user text belongs to an earlier exchange, and is left out.
        if index or pending is None:
            lines.append(_said(config.user_name, turn.user))
        lines.append(_said(config.agent_name, turn.agent))
    lines.append(_said(config.user_name, pending))
    if _is_yes_or_no(choices):
        asked = f"{question}\nAnswer with one word, Yes or No."
    else:
        listed = "\n".join(
            f"{letter.upper()}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False)
        )
        asked = f"{question}\n{listed}\nAnswer with the letter alone."
    preamble = fill(node.question_prompt or config.default_question_prompt, config)
    return [{"role": "user", "content": _paragraphs([preamble, "\n".join(filter(None, lines)), asked])}]


def read_choice(answer: str, choices: Sequence[str]) -> int | None:
    """Return the index of the choice that the answer names, by letter or in words, or None if it names none."""
    answer = re.sub(
        r"(?i)^\W*(?:(?:the )?(?:correct )?(?:answer|choice|option)(?: is)?\b\W*)?", "", answer.strip()
    )
    words = [choice.strip().casefold() for choice in choices]
    alone = re.match(r"([A-Za-z])(?:[^\w\s'’]|[ \t]*(?:\n|$))", answer)  # noqa: RUF001
    if alone and (index := LETTERS.index(alone[1].lower())) < len(choices):
        return index
    named = [word for word in words if re.match(rf"{re.escape(word)}(?!\w)", answer.casefold())]
    if named:
        return words.index(max(named, key=len))
    leading = re.match(r"([A-Z]) ", answer)
    index = LETTERS.index(leading[1].lower()) if leading else len(choices)
    return index if index < len(choices) and not _is_yes_or_no(choices) else None


def _is_yes_or_no(choices: Sequence[str]) -> bool:
    return sorted(choice.strip().casefold() for choice in choices) == ["no", "yes"]


def with_suffix(reply: str, suffix: str) -> str:
    """Make the reply end with exactly `suffix`. If the reply has nothing close to it, return only the suffix."""
    half = suffix[: len(suffix) // 2]
    match = difflib.SequenceMatcher(None, reply, half, autojunk=False).find_longest_match()
    return reply[: match.a] + suffix[match.b :] if match.size > min(40, len(suffix) / 3) else suffix


def without_label(text: str, labels: Sequence[str]) -> str:
    """Remove a speaker's label, such as "Agent:", from the start of the text."""
    text = text.strip()
    for label in labels:
        if text[: len(label)].casefold() == label.casefold():
            return text[len(label) :].lstrip()
    return text


def _said(speaker: str, text: str | None) -> str:
    return f"{speaker}: {text}" if text else ""


def _paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))
