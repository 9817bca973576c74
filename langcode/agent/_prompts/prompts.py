"""What the model is told."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from langcode._support.text import CODE_CHARS, OUTPUT_CHARS, clip, fence, paragraphs
from langcode.agent._prompts.rewriting import is_better_rewritten
from langcode.agent._records import DOUBTS, Attempt, Solution
from langcode.agent._source import outline
from langcode.jupyter import Changes
from langcode.models import Message

_NOTHING_TO_UNDO = ", so there is nothing to undo"
_REPEAT_NOTICE = "You gave this same code before, and it failed then too."
_SECOND_OPINION = "Fix that, and give the whole corrected code. Repeat the code only if that was intended."
_TESTS_CHARS = 4_000
_EARLIER_FAILURES = 3
# A library's frame that leads only to another, or only raises. These fill a traceback, and tell a model nothing.
_INNER_FRAME = re.compile(
    r'^  File "[^<].*\n(?:    raise .*\n(?:    .*\n)*+|(?:    .*\n)*+(?=  File "[^<]))', re.M
)
# Only langcode's own kernels leave its frames out of tracebacks.
_OWN_FRAME = re.compile(r'^  File "<langcode>.*\n(?:    .*\n)*+', re.M)


@dataclass(frozen=True)
class Brief:
    """All that is known before the model answers. Each text is empty when there is nothing to tell.

    Attributes:
        question: What the caller asked.
        tests: The source of the caller's tests.
        docs: The documentation, or the parts of it that matter.
        variables: The kernel's variables.
        tables: Previews of the data files that the question names.
        tools: The stubs of the functions that the code may call.
        history: The latest part of the conversation.
        reply_format: How the model is to give its code.
        show_images: Whether the model is sent its plots.
        files: The names of the folder's files, if the question names none.
        libraries: The installed data libraries and their versions, if there is any data.
        returns: Which variable the code is to set, and to what, if the caller asked for a value.
    """

    question: str
    tests: str = ""
    docs: str = ""
    variables: str = ""
    tables: str = ""
    tools: str = ""
    history: Sequence[Message] = ()
    reply_format: Literal["tool", "fenced", "chat"] = "fenced"
    show_images: bool = False
    files: str = ""
    libraries: str = ""
    returns: str = ""


@dataclass(frozen=True)
class Prompts:
    """Replace a text by passing it, or a whole step by overriding its method.

    A request of `run` is `opening(brief) + retry(brief, attempts)`. Messages of one role in a row are joined.

    Attributes:
        instructions: The system message of `run`.
        chat_instructions: The system message of `chat`.
        repair: What is asked of the model after a failure.
        rewrite_lines: A failed program of up to this many lines may be left out, and asked for afresh.
        value_instructions: The system message of `chat` with `returns=`. Your own `chat_instructions` come first.
    """

    instructions: str = (
        "You write Python for a Jupyter kernel. Answer with one complete program, imports included, "
        "that prints any result that is asked for. Use no placeholders, and install nothing."
    )
    chat_instructions: str = (
        "You are a data analyst with a Jupyter kernel. To run code, reply with one ```python block and stop: "
        "you will be shown its output. Look at the data rather than guess, and install nothing. "
        "When you know the answer, or need no code, reply in prose with no ```python block."
    )
    repair: str = "Say in one sentence what caused this, then give the whole corrected program."
    rewrite_lines: int = 20
    value_instructions: str = (
        "You are a data analyst with a Jupyter kernel. Reply with one short ```python block, imports included, "
        "and write nothing after it: it will be run for you. Compute every value from the real data, "
        "use names exactly as they are listed, and install nothing."
    )

    def opening(self, brief: Brief) -> list[Message]:
        """The instructions, the conversation so far and the question."""
        chat = self.chat_instructions
        if brief.returns:
            chat = paragraphs("" if chat == Prompts.chat_instructions else chat, self.value_instructions)
        instructions = {
            "chat": chat,
            "fenced": f"{self.instructions} Put the program in one ```python block, and keep prose short.",
            "tool": f"{self.instructions} Submit it by calling the tool.",
        }[brief.reply_format]
        # What changes least comes first, so that prompt caches hit.
        system = paragraphs(
            brief.docs and f"<documentation>\n{brief.docs}\n</documentation>",
            instructions,
            brief.tools and f"These functions are already defined. Call them freely:\n{fence(brief.tools)}",
        )
        question = paragraphs(
            brief.variables and f"The kernel has these variables:\n{brief.variables}",
            # Asked for a complete program, a small model reads its table from a file that it makes up.
            brief.variables
            and brief.libraries
            and "These are loaded already: use them, and do not load them again.",
            "The kernel has no variables now." if brief.history and not brief.variables else "",
            brief.files and f"The working folder has: {brief.files}",
            brief.libraries and f"Installed: {brief.libraries}.",
            brief.tables,
            brief.question,
            brief.returns,
            brief.tests
            and f"These tests will be run after your code:\n{fence(clip(brief.tests, _TESTS_CHARS))}",
        )
        return [{"role": "system", "content": system}, *brief.history, {"role": "user", "content": question}]

    def retry(self, brief: Brief, attempts: Sequence[Attempt]) -> list[Message]:
        """What follows the question once `attempts` have failed, the last of them most recently."""
        *earlier, last = attempts
        repeat = _REPEAT_NOTICE if last.repeated else ""
        leftovers = _leftovers(earlier, last)
        if is_better_rewritten(attempts, self.rewrite_lines, has_docs=bool(brief.docs)):
            state = "" if last.rolled_back else _state(last)
            text = paragraphs(f"An earlier answer was wrong. {_trouble(last)}", repeat, state, leftovers)
            return [{"role": "user", "content": paragraphs(text, _fresh_start(brief, last))}]
        errors = dict.fromkeys(_headline(each) for each in earlier if _headline(each) != _headline(last))
        lines = "\n".join(f"- {error}" for error in list(errors)[-_EARLIER_FAILURES:])
        said, outcome = self.outcome(brief, last)
        request = self.repair if last.solution else "Give the whole program."
        if _is_doubted(last):
            request = _SECOND_OPINION
        elif last.failure and last.failure.check == "search":
            request = "Now give the whole program."
        elif last.passed:
            request = "Those tests were written by a model, and may be wrong. Fix the program, or repeat it."
        told = outcome["content"].replace(_NOTHING_TO_UNDO, "") if leftovers else outcome["content"]
        outcome["content"] = paragraphs(
            told, repeat, lines and f"Earlier attempts failed with:\n{lines}", leftovers, request
        )
        # A reply with no code must not push out the code that is still to be repaired.
        with_code = [] if last.solution else [each for each in earlier if each.solution][-1:]
        return [*(message for each in with_code for message in self.outcome(brief, each)), said, outcome]

    def outcome(self, brief: Brief, attempt: Attempt) -> list[Message]:
        """An attempt as two messages: what the model wrote, and what came of it."""
        if solution := attempt.solution:
            said = paragraphs(clip(solution.prefix, 1_000), fence(clip(solution.source, CODE_CHARS)))
        else:
            said = clip(attempt.reply, 300) or "(nothing)"
        if attempt.failure and (attempt.rolled_back or attempt.rollback_error or not attempt.passed):
            text = paragraphs(_trouble(attempt), _state(attempt))
        else:
            output = clip(attempt.result.text.rstrip(), OUTPUT_CHARS) if attempt.result else ""
            text = f"Output:\n{output}" if output else "The code ran, with no output."
            text = paragraphs(text, *(f"Warning: {warning}" for warning in attempt.warnings))
        seen: Message = {"role": "user", "content": text}
        if brief.show_images and attempt.result and attempt.result.images:
            seen["images"] = [image.data_url for image in attempt.result.images]
        return [{"role": "assistant", "content": said}, seen]

    def follow_up(self, brief: Brief, last: Attempt) -> list[Message]:
        """What a chat's request ends with, after the outcome of its last cell."""
        text = ""
        if _is_doubted(last):
            text = _SECOND_OPINION
        elif last.failure and last.failure.check == "computed":
            text = (
                "Reply with one ```python block that computes and prints what you need, and nothing after it."
            )
        elif last.failure and last.repeated:
            text = f"{_REPEAT_NOTICE} Take another approach."
        elif last.failure and last.solution and brief.returns:
            text = self.repair
        elif last.failure and last.rolled_back and last.files_rolled_back:
            # A model goes on as in a notebook, where the lines above the failing one would have stayed.
            text = "Nothing of that cell remains. To correct it, give the whole cell again, imports included."
        elif last.failure and (last.rolled_back or last.report):
            text = "To correct that cell, give it again, imports included, without repeating what remains."
        elif not last.failure or not last.solution:
            text = brief.returns
        return [{"role": "user", "content": text}] if text else []

    def conclude(self, brief: Brief) -> list[Message]:
        """What ends a chat's turn when it may run no more cells."""
        return [{"role": "user", "content": "Run no more code. Answer in prose, and say what is unknown."}]

    def tests(self, brief: Brief, solution: Solution) -> list[Message]:
        """The request for tests. It shows the solution's names, but not its logic, which tests would copy."""
        defined = outline(solution.source)
        request = paragraphs(
            f"Task:\n{brief.question}",
            defined and f"The solution defines:\n{fence(defined)}",
            "Do not solve it. Write up to five assert statements that a right solution passes, "
            "edge cases included, in one ```python block.",
        )
        return [{"role": "user", "content": request}]


def _is_doubted(attempt: Attempt) -> bool:
    return attempt.failure is not None and attempt.failure.check == DOUBTS


def _trouble(attempt: Attempt) -> str:
    if (failure := attempt.failure) is None:
        return ""
    lead = {"imports": "An import failed:\n", "execution": "The code failed:\n"}.get(failure.check, "")
    feedback = _INNER_FRAME.sub("", _OWN_FRAME.sub("", failure.feedback))
    return paragraphs(lead + clip(feedback, OUTPUT_CHARS), clip(failure.hints, OUTPUT_CHARS // 2))


def _fresh_start(brief: Brief, last: Attempt) -> str:
    if brief.docs and not last.tests:
        return "Start afresh. Answer the question in a few lines, with only what the documentation shows."
    # Two wordings, so that one fresh start is not a rerun of the last.
    if last.number % 2:
        return "Start afresh, with a different approach."
    return "Start afresh. Write it in small, plain steps over several lines, with a comment before each step."


def _headline(attempt: Attempt) -> str:
    if attempt.result and attempt.result.exception and attempt.result.error:
        return f"{attempt.result.exception.name}: {attempt.result.exception.message}"[:200]
    feedback = attempt.failure.feedback.strip() if attempt.failure else ""
    return " ".join(feedback.splitlines()[-2:])[-200:]


def _state(attempt: Attempt) -> str:
    """What became of an attempt that did not stay."""
    variables = attempt.changes.variables if attempt.changes else ()
    added = ", ".join(each.name for each in variables if each.kind == "added")
    gone = f" The code's own variables ({clip(added, 100)}) are gone too." if added else ""
    if attempt.rolled_back and attempt.files_rolled_back:
        return f"The kernel was rolled back{_NOTHING_TO_UNDO}.{gone}"
    if attempt.rolled_back:
        # Told only that files were not, a model may set about deleting some.
        return f"The kernel was rolled back.{gone} Any files that the code wrote remain."
    if attempt.state_lost:
        return "The kernel restarted, and its variables are gone."
    if attempt.report is not None:
        return (
            f"The kernel was not rolled back in full. {_remains(attempt)} "
            f"Do not do that a second time. All else went back.{gone}"
        )
    if attempt.rollback_error:
        return f"The kernel was not rolled back. {_remains(attempt)}"
    return ""


def _remains(attempt: Attempt) -> str:
    if attempt.report is not None:
        return clip(attempt.rollback_error or "", OUTPUT_CHARS // 2)
    changes = attempt.changes or Changes()
    changed = ", ".join(each.name for each in (*changes.variables, *changes.files))
    named = f" ({clip(changed, 100)})" if changed else ""
    return f"Take what that code changed{named} as still changed."


def _leftovers(earlier: Sequence[Attempt], last: Attempt) -> str:
    """What remains of the attempts before the last, whose outcomes the model no longer sees."""
    remains = dict.fromkeys(_remains(each) for each in earlier if each.rollback_error)
    if last.rollback_error:
        remains.pop(_remains(last), None)
    if not remains:
        return ""
    return f"Earlier attempts were not rolled back in full. {clip(' '.join(remains), OUTPUT_CHARS)}"
