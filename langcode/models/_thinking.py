"""Separating a model's thinking from its answer, in whole replies and in streamed ones."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Awaitable, Callable

from langcode.models._protocol import ModelReply, OnText

_CLOSING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_TAGS = [*_CLOSING_TAGS, *_CLOSING_TAGS.values()]
_TAG_OR_NEWLINE = re.compile("|".join([*map(re.escape, _TAGS), "\n"]))
_TAG_STARTS = {tag[:length] for tag in _TAGS for length in range(1, len(tag) + 1)}
_LONGEST_TAG = max(map(len, _TAGS))
_OPENING_FENCE = re.compile(r"^\s*+(`{3,}+|~{3,}+)[^`]*+$|(```)python\s*+$")
_TRIPLE_QUOTE = re.compile("\"\"\"|'''")


class ThinkingFilter:
    """Takes the thinking out of one model's replies.

    Attributes:
        thinks_first: Whether replies start with thinking that has no opening tag, because the model's chat template
            put that tag in the prompt. Streamed text is then held back until the closing tag. This is set
            automatically at the first such reply, whose thinking has been streamed by then.
    """

    def __init__(self, thinks_first: bool = False) -> None:
        self.thinks_first = thinks_first

    async def apply(
        self, generate: Callable[[OnText | None], Awaitable[ModelReply]], on_text: OnText | None
    ) -> ModelReply:
        """Call `generate`, and keep thinking from both `on_text` and the reply's `text`."""
        if on_text is None:
            return self.clean(await generate(None))
        streamed = _Splitter(self.thinks_first)

        async def hear(piece: str) -> None:
            if text := streamed.feed(piece):
                await on_text(text)

        reply = await generate(hear)
        if text := streamed.close(reply):
            await on_text(text)
        return self.clean(reply)

    def clean(self, reply: ModelReply) -> ModelReply:
        """Move a finished reply's thinking from `text` to `thinking`. If the thinking never ends, the reply was cut
        off.
        """
        splitter = _Splitter(self.thinks_first and not reply.thinking)
        splitter.feed(reply.text)
        splitter.close(reply)
        self.thinks_first |= splitter.began_in_thought
        return dataclasses.replace(
            reply,
            text="".join(splitter.answer),
            thinking=(reply.thinking + "".join(splitter.thinking)).strip(),
            finish="length" if splitter.ended_in_thought and reply.is_whole else reply.finish,
        )


class _Splitter:
    """Sorts one reply's text into `answer` and `thinking`. The result is the same however the stream is cut into
    pieces.

    A tag inside a code block or quotes is ordinary text, since the model may be writing code about such tags.
    """

    def __init__(self, thinks_first: bool) -> None:
        self.answer: list[str] = []
        self.thinking: list[str] = []
        self.began_in_thought = self.ended_in_thought = False
        self._holding = thinks_first
        self._released = 0
        self._unread = ""
        self._closing_tag: str | None = None
        # An opening tag in the middle of a line may only be mentioned, and never closed. This is its index in
        # `thinking`.
        self._mention: int | None = None
        self._saw_opening_tag = self._has_words = self._released_thinking = False
        self._line = _Line()

    def feed(self, piece: str) -> str:
        """Take more text, and return the part of the answer that is now certain."""
        text = self._unread + piece
        # A tag at the very end waits too, since the next character tells whether it is quoted.
        tail = range(max(0, len(text) - _LONGEST_TAG), len(text))
        end = next((start for start in tail if text[start:] in _TAG_STARTS), len(text))
        self._read(text, end)
        return self._release() if self._has_words and not self._holding else ""

    def close(self, reply: ModelReply) -> str:
        """End the text, and return the rest of the answer."""
        self._read(self._unread, len(self._unread))
        if self._closing_tag and self._mention is not None and reply.is_whole and reply.finish_is_known:
            self.answer += self.thinking[self._mention :]
            del self.thinking[self._mention :]
        elif self._closing_tag:
            self.ended_in_thought = True
            if self._mention is not None:
                del self.thinking[self._mention]
        elif self._holding and not reply.is_whole and reply.finish != "refusal":
            self.thinking, self.answer = self.answer, []
        return self._release()

    def _release(self) -> str:
        # Thinking was streamed by mistake, and the answer would seem to continue it.
        if self._released_thinking:
            return ""
        start, self._released = self._released, len(self.answer)
        return "".join(self.answer[start:])

    def _read(self, text: str, end: int) -> None:
        position = 0
        for match in _TAG_OR_NEWLINE.finditer(text, 0, end):
            self._add(text[position : match.start()])
            position = match.end()
            if match[0] == "\n" or not self._take_tag(match[0], following=text[position : position + 1]):
                self._add(match[0])
        self._add(text[position:end])
        self._unread = text[end:]

    def _add(self, text: str) -> None:
        if self._closing_tag:
            self.thinking.append(text)
            return
        if self.thinking and not self._has_words:
            text = text.lstrip()
        if text:
            self._has_words |= not text.isspace()
            self.answer.append(text)
            self._line.add(text)

    def _take_tag(self, tag: str, following: str) -> bool:
        """If the tag opens or closes thinking here, act on it and return True. Return False if it is ordinary text."""
        if self._closing_tag:
            if tag != self._closing_tag:
                return False
            if self._mention is not None:
                del self.thinking[self._mention]
            self._closing_tag = self._mention = None
            return True
        if tag in _CLOSING_TAGS:
            self._saw_opening_tag = True
            if self._line.is_code or self._line.is_quoting:
                return False
            self._closing_tag, self._holding = _CLOSING_TAGS[tag], False
            if not self._line.is_blank:
                self._mention = len(self.thinking)
                self.thinking.append(tag)
            if not self._has_words:
                self.answer.clear()
            return True
        is_quoted = following in ("`", "'", '"') and self._line.tail.endswith(following)
        is_code = self._line.is_code or (is_quoted and self._line.tail != "```")
        if is_code or self._saw_opening_tag or self.began_in_thought:
            return False
        self.thinking += [*self.answer, ""]
        self._released_thinking = self._released > 0
        self.answer, self._released, self._line = [], 0, _Line()
        self.began_in_thought, self._holding, self._has_words = True, False, False
        return True


class _Line:
    """Reads Markdown as it arrives, to tell whether the present position is inside a code block or quotes."""

    def __init__(self) -> None:
        self._fence = self._triple_quote = ""
        self._is_python = False
        self._start_line()

    def _start_line(self) -> None:
        self._pieces: list[str] = []
        self._quotes = 0
        self.is_blank = True
        self.tail = ""

    @property
    def is_code(self) -> bool:
        return bool(self._fence) and self.tail != self._fence[:3]

    @property
    def is_quoting(self) -> bool:
        return self.tail != "```" and (self._quotes % 2 == 1 or self.tail.endswith("'"))

    def add(self, text: str) -> None:
        """Take a newline, or text that has none."""
        if text == "\n":
            self._end_line("".join(self._pieces).strip())
            self._start_line()
        else:
            self._pieces.append(text)
            self._quotes += text.count('"') + text.count("`")
            self.is_blank &= text.isspace()
            self.tail = (self.tail + text)[-3:]

    def _end_line(self, line: str) -> None:
        if not self._fence:
            if opening := _OPENING_FENCE.search(line):
                self._fence, self._is_python = opening[1] or opening[2], "py" in opening[0].lower()
            return
        for quote in _TRIPLE_QUOTE.findall(line) if self._is_python else ():
            if self._triple_quote in ("", quote):
                self._triple_quote = "" if self._triple_quote else quote
        if line.endswith(self._fence) and not self._triple_quote:
            self._fence = ""
