"""Asking the kernel what the model should know before it writes: the variables, the files and the libraries.

`_kernel/inspecting/survey.py` is the kernel's side.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import anyio

from langcode._kernel.inspecting.data_files import READERS
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode.agent._checks.context import CheckContext, KernelCallFailed
from langcode.errors import NoAnswerError, WorkspaceError
from langcode.jupyter import Variable

_VARIABLES_CHARS = 4_000
_STRING_LITERAL = re.compile(r"""(['"])(?:\\.|(?!\1).)*+\1?(?P<is_key>:)?""")
_DATA_SUFFIX = re.compile(f"({'|'.join(map(re.escape, READERS))})(?![a-z0-9_])", re.I)
_MAX_FILE_MENTIONS = 20
_PATH_CHARS = 250
_SURVEY_SECONDS = 30


@dataclass
class Survey:
    """What was found in the kernel.

    Attributes:
        data_files: A description of each data file that the question names.
        listing: The names of the working folder's files, if the question names none.
        frames: A description of each of the newest DataFrames, by variable name.
        databases: A description of each database connection, by an expression that gives it, such as `shop.engine`.
        libraries: The installed data libraries with their versions, if there is any data to work on.
        secrets: The secrets in the kernel's environment and its databases' passwords, which are masked in everything
            that the model is sent.
        cell_ids: The agents' cells whose effects are still in the kernel, in order. None if the kernel did not
            say.
        variables: All the variables, by name.
        problem: Why the variables could not be listed, if they could not.
    """

    data_files: list[str] = field(default_factory=list)
    listing: str = ""
    frames: dict[str, str] = field(default_factory=dict)
    databases: dict[str, str] = field(default_factory=dict)
    libraries: str = ""
    secrets: list[str] = field(default_factory=list, repr=False)
    cell_ids: list[str] | None = None
    variables: Mapping[str, Variable] = field(default_factory=dict)
    problem: str = ""

    def describe_variables(self, hidden: Collection[str]) -> str:
        """List the variables for the model, except for those in `hidden`. The contents of strings are left out."""
        if self.problem:
            return f"(unknown: {self.problem})"
        # Not all may fit. DataFrames come first, since most questions are about them, and then the newest variables.
        # Databases have room of their own.
        left_out = {*hidden, *self.databases}
        ranked = [each for name, each in reversed(list(self.variables.items())) if name not in left_out]
        ranked.sort(key=lambda each: each.type != "DataFrame")
        lines: list[str] = []
        room = _VARIABLES_CHARS
        for variable in ranked:
            line = (
                str(variable)
                if variable.type == "DataFrame"
                else _STRING_LITERAL.sub(_hide_string, str(variable))
            )
            if len(columns := self.frames.get(variable.name, line)) <= room:
                line = columns
            room -= len(line)
            if room < 0:
                lines.append(f"and {len(ranked) - len(lines):,} more")
                break
            lines.append(line)
        return "\n".join([*lines, *self.databases.values()])


async def survey(context: CheckContext, question: str, also: KernelCall[None]) -> Survey:
    """Look at the kernel. Any field that the kernel fails to supply is left empty. `also` goes in the same request."""
    found, executor = Survey(), context.executor
    has_own_list = executor.has("variables")
    shares_request = not has_own_list or executor.carries_calls("variables")
    describe = KernelCall(kernel_side.transfer.summaries.describe)
    context.expect([describe if shares_request else None, also])
    # The second try goes alone and leaves the files out, so that whatever was slow does not cost the whole survey.
    for paths in (_file_mentions(question), []):
        with contextlib.suppress(KernelCallFailed):
            call = KernelCall(kernel_side.inspecting.survey.survey, paths, question)
            found = Survey(**await context.call(call, _SURVEY_SECONDS))
            break
    try:
        if has_own_list:
            along = {"along": context.quick} if shares_request else {}
            with anyio.move_on_after(_SURVEY_SECONDS) as waiting:
                found.variables = await executor.invoke("variables", **along)
            if waiting.cancelled_caught:
                found.problem = f"Listing them took longer than {_SURVEY_SECONDS} s."
        else:
            rows = await context.call(describe, _SURVEY_SECONDS)
            found.variables = {str(row[0]): Variable(*map(str, row)) for row in rows}
    except (WorkspaceError, KernelCallFailed, NoAnswerError) as error:
        found.problem = str(error)
    return found


def _file_mentions(question: str) -> list[list[str]]:
    """For each data file that the question seems to name, list the paths that it could mean, longest first.

    A name may have spaces in it, so "Read my data.csv" gives "Read my data.csv", "my data.csv" and "data.csv".
    The kernel takes the first that exists.
    """
    mentions = []
    for suffix in list(_DATA_SUFFIX.finditer(question))[:_MAX_FILE_MENTIONS]:
        text = question[max(0, suffix.start() - _PATH_CHARS) : suffix.end()].rpartition("\n")[2]
        starts = range(len(text) - len(suffix[0]))
        mentions.append([text[at:] for at in starts if at == 0 or _may_start_name(text[at - 1], text[at])])
    return mentions


def _may_start_name(before: str, first: str) -> bool:
    """Whether a file's name may start between two characters. "data.csv" is not meant by "old_data.csv".

    Scripts that put no spaces around words, such as Chinese, Japanese and Thai, have no capitals either. So a name
    may start next to any letter that has no case.
    """
    if before in "/\\":
        return False
    is_inside_word = before in "_-.~" or before.isdigit() or before.lower() != before.upper()
    return not is_inside_word or (first.isalpha() and first.lower() == first.upper())


def _hide_string(text: re.Match[str]) -> str:
    """Replace a string literal, which may be a password that nobody meant to send. A dict's keys are kept."""
    return text[0] if text["is_key"] else "<text>"
