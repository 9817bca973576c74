"""What the model is told of the kernel before it writes: its variables, its files and its libraries."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from langcode._kernel.inspecting.files import READERS
from langcode._support.kernel_calls import Call, kernel_side
from langcode.agent._checks.context import CheckContext, KernelCallFailed
from langcode.errors import WorkspaceError
from langcode.jupyter import Variable

_VARIABLES_CHARS = 4_000
_TEXT = re.compile(r"""(['"])(?:\\.|(?!\1).)*+\1?(?P<is_key>:)?""")
_DATA_SUFFIX = re.compile(f"({'|'.join(map(re.escape, READERS))})\\b", re.I)
_MENTIONS = 20
_PATH_CHARS = 250
_SURVEY_SECONDS = 30


@dataclass
class Survey:
    """What was found in the kernel.

    Attributes:
        previews: A description of each data file that the question names.
        listing: The names of the folder's files, if the question names none.
        frames: A description of each of the newest DataFrames, by name.
        libraries: The data libraries that are installed, with their versions, if there is any data.
        secrets: The values that must be masked in all that the model is sent.
        marks: Those of the agents' cells whose effects the kernel has.
        variables: All the variables, by name.
        problem: Why the variables could not be listed.
    """

    previews: list[str] = field(default_factory=list)
    listing: str = ""
    frames: dict[str, str] = field(default_factory=dict)
    libraries: str = ""
    secrets: list[str] = field(default_factory=list, repr=False)
    marks: list[str] | None = None
    variables: Mapping[str, Variable] = field(default_factory=dict)
    problem: str = ""

    def describe_variables(self, hidden: Collection[str]) -> str:
        """The variables within a bounded length, without the contents of strings."""
        if self.problem:
            return f"(unknown: {self.problem})"
        # The newest are the likeliest to matter, and tables are what questions are most often about.
        ranked = [each for name, each in reversed(list(self.variables.items())) if name not in hidden]
        ranked.sort(key=lambda each: each.type != "DataFrame")
        lines: list[str] = []
        room = _VARIABLES_CHARS
        for variable in ranked:
            line = str(variable) if variable.type == "DataFrame" else _TEXT.sub(_withhold, str(variable))
            if len(columns := self.frames.get(variable.name, line)) <= room:
                line = columns
            room -= len(line)
            if room < 0:
                return "\n".join([*lines, f"and {len(ranked) - len(lines):,} more"])
            lines.append(line)
        return "\n".join(lines)


async def survey(context: CheckContext, question: str) -> Survey:
    """Look at the kernel. Whatever it cannot tell is left empty."""
    paths = []
    for suffix in list(_DATA_SUFFIX.finditer(question))[:_MENTIONS]:
        text = question[max(0, suffix.start() - _PATH_CHARS) : suffix.end()]
        paths.append([text[start.end() :] for start in re.finditer(r"^|[\s\"'`(=:,*]", text)])
    found = Survey()
    # Without the files in the second try, since one that is slow to open must not cost the rest.
    for mentions in (paths, []) if paths else (paths,):
        with contextlib.suppress(KernelCallFailed):
            found = Survey(
                **await context.call(
                    Call(kernel_side.inspecting.survey.survey, paths=mentions), _SURVEY_SECONDS
                )
            )
            break
    try:
        if context.executor.has("variables"):
            found.variables = await context.executor.invoke("variables")
        else:
            rows = await context.call(Call(kernel_side.inspecting.survey.variables), _SURVEY_SECONDS)
            found.variables = {row[0]: Variable(*row) for row in rows}
    except (WorkspaceError, KernelCallFailed) as error:
        found.problem = str(error)
    return found


def _withhold(text: re.Match[str]) -> str:
    """A string may be a password that nobody meant to send. A dict's keys are kept."""
    return text[0] if text["is_key"] else "<text>"
