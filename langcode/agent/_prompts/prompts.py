"""`Prompts`: the wording of each request to the model, and the rules of thumb that help small models."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from langcode._support.text import CODE_CHARS, OUTPUT_CHARS, clip, fence, paragraphs
from langcode.agent._records import DOUBTS, Attempt, Solution
from langcode.agent._source import outline
from langcode.jupyter import Changes
from langcode.models import Message

_NOTHING_TO_UNDO = ", so there is nothing to undo"
_REPEAT_NOTICE = "That repeated an earlier answer that had failed."
_SECOND_OPINION = "Fix that, and give the whole corrected code. Repeat the code only if that was intended."
_TESTS_CHARS = 4_000
_EARLIER_FAILURES = 3
_ASKS_FOR_DEFINITION = re.compile(r"\b(write|implement|define)\b.{0,40}(\w\(|\bfunction|\bclass\b)", re.I)
_NEAR_MISS = 0.75
"""A program that passes more than this share of the tests nearly works."""
_WRONG_INTERFACE = ("AttributeError", "ImportError", "ModuleNotFoundError", "NameError", "TypeError")
# A traceback's frame in a library that only calls more library code, or only raises. It tells a model nothing.
_INNER_FRAME = re.compile(
    r'^  File "[^<].*\n(?:    raise .*\n(?:    .*\n)*+|(?:    .*\n)*+(?=  File "[^<]))', re.M
)
# A frame of langcode's kernel-side code. langcode's own kernels hide these already, but other executors do not.
_OWN_FRAME = re.compile(r'^  File "<langcode>.*\n(?:    .*\n)*+', re.M)


@dataclass(frozen=True)
class Brief:
    """The facts from which `Prompts` builds a request. A text is empty if there is nothing to tell.

    Attributes:
        question: What the caller asked.
        tests: The source of the caller's tests.
        docs: The documentation, or the passages of it that match the question.
        variables: A description of the kernel's variables.
        tables: The columns and first rows of the data files that the question names.
        tools: The signatures and docstrings of the functions that the code may call.
        history: The latest part of the conversation.
        reply_format: How the model is to give its code.
        show_images: Whether the model is sent the plots that its code made.
        files: The names of the working folder's files, if the question names none.
        libraries: The installed data libraries and their versions, if there is any data to work on.
        returns: Which variable the code is to set, and to what, if the caller asked for a value.
        reference: Further passages of the documentation, and further tools, that match the last error.
        undone: The start of each cell in `history` that a restore or a restart has undone since.
        damaged: The warnings of earlier cells that lost data, each after the variables that it still bears on.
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
    reference: str = ""
    undone: str = ""
    damaged: str = ""


@dataclass(frozen=True)
class Prompts:
    """What the model is told. Replace a text by passing it, or replace a whole step by overriding its method.

    Each request of `run` is `opening(brief)`, followed after a failure by `retry(brief, attempts)`. Neighbouring
    messages of the same role are joined before they are sent.

    `asks_for_definition`, `should_rewrite` and `fresh_start` are rules of thumb for small models. A strong model
    may do better if the first two always return False.

    Attributes:
        instructions: The system message of `run`.
        chat_instructions: The system message of `chat`.
        repair: What the model is asked to do after a failure.
        rewrite_lines: The most lines that a program can have to count as short in `should_rewrite`.
        value_instructions: The system message of `chat` with `returns=`. If you pass `chat_instructions`, those
            are put before it.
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
        """Return the messages that open every request: the instructions, the conversation so far and the question."""
        chat = self.chat_instructions
        if brief.returns:
            chat = paragraphs("" if chat == Prompts.chat_instructions else chat, self.value_instructions)
        else:
            chat += " Every ```python block is run, so put an example in a plain ``` block."
        instructions = {
            "chat": chat,
            "fenced": f"{self.instructions} Put the program in one ```python block, and keep prose short.",
            "tool": f"{self.instructions} Submit it by calling the tool.",
        }[brief.reply_format]
        # The parts that change least come first, so that the server can reuse its cache of the prompt.
        system = paragraphs(
            brief.docs and f"<documentation>\n{brief.docs}\n</documentation>",
            instructions,
            brief.tools and f"These functions are already defined. Call them freely:\n{fence(brief.tools)}",
        )
        question = paragraphs(
            brief.undone
            and "The kernel has been restored or restarted since these cells ran. What they did is undone, "
            f"and their outputs above no longer hold:\n{brief.undone}",
            brief.variables and f"The kernel has these variables:\n{brief.variables}",
            # A small model that is asked for a complete program would load the table from a made-up file.
            brief.variables
            and brief.libraries
            and "These are loaded already: use them, and do not load them again.",
            brief.damaged and f"These variables come from cells that lost data:\n{brief.damaged}",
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
        """Return the messages that follow the question after these attempts, oldest first, have failed.

        `run` calls this after every failure, and `chat` after one that is a repeat. After a repeat, or if there
        are no messages, the model is also asked to vary its sampling.
        """
        *earlier, last = attempts
        repeat = _REPEAT_NOTICE if last.repeated else ""
        leftovers = _describe_earlier_remains(earlier, last)
        if self.should_rewrite(brief, attempts):
            state = "" if last.rolled_back else _describe_rollback(last)
            text = paragraphs(
                f"An earlier answer was wrong. {_describe_failure(last)}",
                repeat,
                state,
                leftovers,
                brief.reference,
            )
            return [{"role": "user", "content": paragraphs(text, self.fresh_start(brief, last))}]
        errors = dict.fromkeys(
            _short_error(each) for each in earlier if _short_error(each) != _short_error(last)
        )
        lines = "\n".join(f"- {error}" for error in list(errors)[-_EARLIER_FAILURES:])
        said, outcome = self.outcome(brief, last)
        request = self.repair if last.solution else "Give the whole program."
        if _has_doubtful_value(last):
            request = _SECOND_OPINION
        elif last.failure and last.failure.check == "search":
            request = "Now give the whole program."
        elif last.passed:
            request = "Those tests were written by a model, and may be wrong. Fix the program, or repeat it."
        told = outcome["content"].replace(_NOTHING_TO_UNDO, "") if leftovers else outcome["content"]
        outcome["content"] = paragraphs(
            told,
            repeat,
            lines and f"Earlier attempts failed with:\n{lines}",
            leftovers,
            brief.reference,
            request,
        )
        # If the last reply had no code, the model must still see the program that it is to repair.
        with_code = [] if last.solution else [each for each in earlier if each.solution][-1:]
        return [*(message for each in with_code for message in self.outcome(brief, each)), said, outcome]

    def should_rewrite(self, brief: Brief, attempts: Sequence[Attempt]) -> bool:
        """Return whether `retry` leaves the last program out and asks for a new one, rather than for a repair.

        A small model that is shown its wrong answer tends to copy it. So a program is left out if it is short and
        seems to be on the wrong track, or if it is a repeat. It is shown if it is worth keeping: it is
        long, it nearly works, or a traceback points at the line to change.
        """
        last = attempts[-1]
        if last.solution is None or last.passed:
            return False
        is_short = last.solution.source.count("\n") < self.rewrite_lines
        is_on_wrong_track = _gives_wrong_values(last) or (bool(brief.docs) and _misuses_library(last))
        return last.repeated or (is_short and is_on_wrong_track)

    def fresh_start(self, brief: Brief, last: Attempt) -> str:
        """Return the words that ask for a new program, when `should_rewrite` has said to leave the last one out."""
        if brief.docs and not last.tests:
            return "Start afresh. Answer the question in a few lines, with only what the documentation shows."
        if not last.repeated:
            return "Start afresh, with a different approach."
        return "Start afresh. Write it in small, plain steps over several lines, with a comment before each step."

    def asks_for_definition(self, question: str, tests: str) -> bool:
        """Return whether the question asks for a function or a class, rather than for work on data.

        If so, the brief lists none of the folder's files, because a small model that is shown files sets about
        reading them. It also names the data libraries only if there is a DataFrame, or the question names a file.
        """
        return bool(tests or _ASKS_FOR_DEFINITION.search(question))

    def outcome(self, brief: Brief, attempt: Attempt) -> list[Message]:
        """Return an attempt as two messages: what the model wrote, and the output or the failure that came of it."""
        if solution := attempt.solution:
            said = paragraphs(clip(solution.prefix, 1_000), fence(clip(solution.source, CODE_CHARS)))
        else:
            said = clip(attempt.reply, 300) or "(nothing)"
        if attempt.failure and (attempt.rolled_back or attempt.rollback_error or not attempt.passed):
            text = paragraphs(_describe_failure(attempt), _describe_rollback(attempt))
        else:
            output = clip(attempt.result.text.rstrip(), OUTPUT_CHARS) if attempt.result else ""
            text = f"Output:\n{output}" if output else "The code ran, with no output."
            text = paragraphs(text, *(f"Warning: {warning}" for warning in attempt.warnings))
        seen: Message = {"role": "user", "content": text}
        if brief.show_images and attempt.result and attempt.result.images:
            seen["images"] = [image.data_url for image in attempt.result.images]
        return [{"role": "assistant", "content": said}, seen]

    def follow_up(self, brief: Brief, last: Attempt) -> list[Message]:
        """Return the messages that end a chat's request, after the outcome of its last cell. There may be none."""
        text = ""
        if _has_doubtful_value(last):
            text = _SECOND_OPINION
        elif last.failure and last.failure.check == "computed":
            text = (
                "Reply with one ```python block that computes and prints what you need, and nothing after it."
            )
        elif last.failure and last.solution and brief.returns:
            text = self.repair
        elif last.failure and last.rolled_back and last.files_rolled_back:
            # A model assumes, as in a notebook, that the lines before the failing one have taken effect.
            text = "Nothing of that cell remains. To correct it, give the whole cell again, imports included."
        elif last.failure and (last.rolled_back or last.report):
            text = "To correct that cell, give it again, imports included, without repeating what remains."
        elif not last.failure or not last.solution:
            text = brief.returns
        text = paragraphs("" if last.passed else brief.reference, text)
        return [{"role": "user", "content": text}] if text else []

    def conclude(self, brief: Brief) -> list[Message]:
        """Return the messages that make the model answer, once a chat may run no more cells."""
        return [{"role": "user", "content": "Run no more code. Answer in prose, and say what is unknown."}]

    def tests(self, brief: Brief, solution: Solution) -> list[Message]:
        """Return the request for the model's own tests, for `write_tests=True`.

        It shows the names that the solution defines but not its code, since the tests would copy the code's
        mistakes.
        """
        defined = outline(solution.source)
        request = paragraphs(
            f"Task:\n{brief.question}",
            defined and f"The solution defines:\n{fence(defined)}",
            "Do not solve it. Write up to five assert statements that a right solution passes, "
            "edge cases included, in one ```python block.",
        )
        return [{"role": "user", "content": request}]


def _has_doubtful_value(attempt: Attempt) -> bool:
    return attempt.failure is not None and attempt.failure.check == DOUBTS


def _describe_failure(attempt: Attempt) -> str:
    if (failure := attempt.failure) is None:
        return ""
    lead = {"imports": "An import failed:\n", "execution": "The code failed:\n"}.get(failure.check, "")
    feedback = _INNER_FRAME.sub("", _OWN_FRAME.sub("", failure.feedback))
    return paragraphs(lead + clip(feedback, OUTPUT_CHARS), clip(failure.hints, OUTPUT_CHARS // 2))


def _gives_wrong_values(attempt: Attempt) -> bool:
    """Whether the program runs the tests without an error, but fails too many of them to be nearly right."""
    statuses = [test.status for test in attempt.tests]
    is_only_wrong = "failed" in statuses and set(statuses) <= {"passed", "failed"}
    return is_only_wrong and statuses.count("passed") <= _NEAR_MISS * len(statuses)


def _misuses_library(attempt: Attempt) -> bool:
    """Whether the error suggests that the model made up a module, a name or a signature."""
    if attempt.failure is not None and attempt.failure.check == "imports":
        return True
    exception = attempt.result.exception if attempt.result else None
    return exception is not None and exception.name.endswith(_WRONG_INTERFACE)


def _short_error(attempt: Attempt) -> str:
    if attempt.result and attempt.result.exception and attempt.result.error:
        return f"{attempt.result.exception.name}: {attempt.result.exception.message}"[:200]
    feedback = attempt.failure.feedback.strip() if attempt.failure else ""
    return " ".join(feedback.splitlines()[-2:])[-200:]


def _describe_rollback(attempt: Attempt) -> str:
    """Tell the model how much of an attempt was undone."""
    variables = attempt.changes.variables if attempt.changes else ()
    added = ", ".join(each.name for each in variables if each.kind == "added")
    gone = f" The code's own variables ({clip(added, 100)}) are gone too." if added else ""
    if attempt.rolled_back and attempt.files_rolled_back:
        return f"The kernel was rolled back{_NOTHING_TO_UNDO}.{gone}"
    if attempt.rolled_back:
        # A model that reads "files were not rolled back" may set about deleting files.
        return f"The kernel was rolled back.{gone} Any files that the code wrote remain."
    if attempt.state_lost:
        return "The kernel restarted, and its variables are gone."
    if attempt.report is not None:
        return (
            f"The kernel was not rolled back in full. {_describe_remains(attempt)} "
            f"Do not do that a second time. All else went back.{gone}"
        )
    if attempt.rollback_error:
        return f"The kernel was not rolled back. {_describe_remains(attempt)}"
    return ""


def _describe_remains(attempt: Attempt) -> str:
    if attempt.report is not None:
        return clip(attempt.rollback_error or "", OUTPUT_CHARS // 2)
    changes = attempt.changes or Changes()
    changed = ", ".join(each.name for each in (*changes.variables, *changes.files))
    named = f" ({clip(changed, 100)})" if changed else ""
    return f"Take what that code changed{named} as still changed."


def _describe_earlier_remains(earlier: Sequence[Attempt], last: Attempt) -> str:
    """Tell the model what remains of the attempts before the last one, since the request no longer shows them."""
    remains = dict.fromkeys(_describe_remains(each) for each in earlier if each.rollback_error)
    if last.rollback_error:
        remains.pop(_describe_remains(last), None)
    if not remains:
        return ""
    return f"Earlier attempts were not rolled back in full. {clip(' '.join(remains), OUTPUT_CHARS)}"
