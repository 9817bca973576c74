"""The prompts for planning, repairing and refining, and the check of a user's own templates."""

from collections.abc import Iterable, Sequence
from string import Formatter

from langcode._support.text import clip
from langcode.coa._placeholders import MENTION_CHARS, RESULT_CHARS, as_arguments, as_literal
from langcode.coa._records import Call
from langcode.errors import UsageError, UsageTypeError
from langcode.tools import Catalog, Tool

_PROBLEMS_SHOWN = 10

PLAN_PROMPT = """\
Reason towards the answer in a few short sentences, and leave every calculation and look-up to a function.
Write each call inside its sentence as [FUNC name(arguments) = y1], with a new placeholder each time: \
y1, y2 and so on. The calls run later, so never write or guess a result. Use its placeholder instead.
Arguments are Python literals and placeholders. A placeholder also works in a list or a string.
If no function is needed, just give the answer.

Examples, whose functions may differ from yours:

Question: Is it warmer in Oslo or in the capital of Peru?
Plan:
Oslo has [FUNC weather("Oslo") = y1].
The capital of Peru is [FUNC search("capital of Peru") = y2].
It has [FUNC weather(y2) = y3].
The answer is the warmer of y1 and y3.

Question: A ferry has 4 decks with 35 seats each. 18 seats are empty. A ticket costs $6. \
How much did the passengers pay?
Plan:
The ferry has [FUNC multiply(4, 35) = y1] seats.
It carries [FUNC subtract(y1, 18) = y2] passengers.
They paid [FUNC multiply(y2, 6) = y3] dollars.
The answer is y3.

Question: Ines picks 54 pears. Her brother picks a third as many. How many do they pick together?
Plan:
Her brother picks [FUNC divide(54, 3) = y1] pears.
Together they pick [FUNC add(54, y1) = y2] pears.
The answer is y2.

You can call only these functions:
```python
{functions}
```

Question: {question}
Plan:"""

REFINE_PROMPT = """\
The notes below work towards the answer to a question. In each [FUNC ...], the value after "=" is what a \
function really returned: rely on it as data, and do not work it out again. \
Answer the question directly and briefly, without mentioning the notes or the functions.

Question: {question}

Notes:
{prev_reasoning}

Answer:"""


_FIELDS_NOTE = '# To use one field of a result, write y1.name, y1["name"] or y1[0].'
_WITHOUT_FIELDS = {"int", "float", "str", "bool", "None", "Any", "_empty"}


def describe_tools(catalog: Catalog, tools: Iterable[Tool], question: str) -> str:
    """Return the text for a plan prompt's `{functions}`. It explains fields if any tool may return a record."""
    returns = [tool.signature.return_annotation for tool in tools]
    has_records = any(str(getattr(each, "__name__", each)) not in _WITHOUT_FIELDS for each in returns)
    return catalog.describe(question) + (f"\n\n{_FIELDS_NOTE}" if has_records else "")


def found_prompt(searches: Iterable[Call]) -> str:
    """Return the message that follows a plan which searched for functions, with what the search found."""
    found = "\n\n".join(clip(str(call.result), RESULT_CHARS) for call in searches)
    return f"The search found:\n```python\n{found}\n```\n\nNow write the whole plan, in the same format."


def check_template(name: str, template: str, slots: set[str], required: set[str]) -> str:
    """Return the template, or raise `UsageError` if it has a slot not in `slots` or lacks one of `required`."""
    if not isinstance(template, str):
        raise UsageTypeError(f"{name} must be a string, not {type(template).__name__}.")
    advice = f"Its slots are {_braced(slots)}. Write any other brace twice: {{{{ and }}}}."
    try:
        used = {field for _, field, _, _ in Formatter().parse(template) if field is not None}
    except ValueError as error:
        raise UsageError(f"{name} cannot be read: {error}. {advice}") from None
    if used - slots:
        raise UsageError(f"{name} has the unknown slot {_braced(used - slots)}. {advice}")
    if required - used:
        raise UsageError(f"{name} lacks {_braced(required - used)}. {advice}")
    return template


def _braced(names: set[str]) -> str:
    return " and ".join(f"{{{name}}}" for name in sorted(names))


def list_problems(problems: Sequence[str]) -> str:
    lines = [f"- {problem}" for problem in problems[:_PROBLEMS_SHOWN]]
    if len(problems) > _PROBLEMS_SHOWN:
        lines.append(f"- And {len(problems) - _PROBLEMS_SHOWN} more.")
    return "\n".join(lines)


def list_results(calls: Iterable[Call]) -> str:
    """Return a line for each call and its result, such as `[FUNC add(1, 2) = 3]`."""
    return "".join(
        f"[FUNC {call.tool}({as_arguments(call.args, call.kwargs, MENTION_CHARS)}) "
        f"= {as_literal(call.result, RESULT_CHARS)}]\n"
        for call in calls
    )


def repair_prompt(problems: Sequence[str], succeeded: Iterable[Call]) -> str:
    """Return the message that asks for a corrected plan. It lists the problems, and the calls that worked."""
    parts = [f"That plan did not work:\n{list_problems(problems)}"]
    if lines := [f"- {clip(it.source, 200)} gave {as_literal(it.result, MENTION_CHARS)}" for it in succeeded]:
        parts.append("\n".join(["These calls worked, and will not run again if you repeat them:", *lines]))
    return "\n\n".join([*parts, "Write the whole plan again, corrected, in the same format."])
