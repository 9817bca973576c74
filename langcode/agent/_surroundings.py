"""What the model is told of the kernel before it writes."""

import re

from langcode.agent._bench import Bench, ProbeFailed

_TABLE_SUFFIX = re.compile(r"\.[ct]sv\b", re.I)
_MENTIONS = 20
_PATH_CHARS = 250


async def describe_variables(bench: Bench, hidden: set[str]) -> str:
    return ""


async def describe_tables(bench: Bench, question: str) -> str:
    paths = []
    for suffix in list(_TABLE_SUFFIX.finditer(question))[:_MENTIONS]:
        text = question[max(0, suffix.start() - _PATH_CHARS) : suffix.end()]
        paths.append([text[start.end() :] for start in re.finditer(r"^|[\s\"'`(=:,]", text)])
    try:
        return str(await bench.probe("tables", paths=paths)) if paths else ""
    except ProbeFailed:
        return ""
