"""What the model is told of the kernel before it writes."""

import re

from langcode.agent.checks._context import CheckContext, KernelCallFailed
from langcode.errors import WorkspaceError

_VARIABLES_CHARS = 4_000
_TEXT = re.compile(r"""(['"])(?:\\.|(?!\1).)*+\1?(?P<is_key>:)?""")
_TABLE_SUFFIX = re.compile(r"\.[ct]sv\b", re.I)
_MENTIONS = 20
_PATH_CHARS = 250


async def describe_variables(context: CheckContext, hidden: set[str]) -> str:
    if not context.executor.has("variables"):
        return "(unknown)"
    try:
        variables = await context.executor.invoke("variables")
    except WorkspaceError as error:
        return f"(unknown: {error})"
    # The newest are the likeliest to matter, and tables are what questions are most often about.
    ranked = [each for name, each in reversed(variables.items()) if name not in hidden]
    ranked.sort(key=lambda each: each.type != "DataFrame")
    lines: list[str] = []
    room = _VARIABLES_CHARS
    for variable in ranked:
        line = str(variable) if variable.type == "DataFrame" else _TEXT.sub(_withhold, str(variable))
        room -= len(line)
        if room < 0:
            return "\n".join([*lines, f"and {len(ranked) - len(lines):,} more"])
        lines.append(line)
    return "\n".join(lines)


def _withhold(text: re.Match[str]) -> str:
    """A string may be a password that nobody meant to send. A dict's keys are kept."""
    return text[0] if text["is_key"] else "<text>"


async def describe_tables(context: CheckContext, question: str) -> str:
    paths = []
    for suffix in list(_TABLE_SUFFIX.finditer(question))[:_MENTIONS]:
        text = question[max(0, suffix.start() - _PATH_CHARS) : suffix.end()]
        paths.append([text[start.end() :] for start in re.finditer(r"^|[\s\"'`(=:,]", text)])
    try:
        return str(await context.call("tables:main", paths=paths)) if paths else ""
    except KernelCallFailed:
        return ""
