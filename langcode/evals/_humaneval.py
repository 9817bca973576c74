"""HumanEval's records as questions, with the examples in their docstrings as public tests."""

import ast
import doctest
import inspect
from collections.abc import Mapping

from langcode.errors import DataError

FIELDS = ("task_id", "prompt", "entry_point", "test")


def question_fields(record: Mapping[str, str]) -> dict[str, str]:
    """Turn one of HumanEval's records into a dataset's row."""
    prompt, name = record["prompt"], record["entry_point"]
    function = _definition(prompt, name)
    # HumanEval's own harness runs the prompt first, and some tests call the helpers in it.
    setup = "\n".join(prompt.split("\n")[: function.lineno - 1]).strip()
    # Not `ast.get_docstring`: one problem has an import above its docstring.
    values = [node.value for node in function.body if isinstance(node, ast.Expr)]
    texts = [str(value.value) for value in values if isinstance(value, ast.Constant)]
    task = "\n".join(map(inspect.cleandoc, texts)).strip()
    returns = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    parts = [
        f"This is already defined:\n```python\n{setup}\n```" if "def " in setup else "",
        # As prose: a model that is shown the task as code copies the docstring, which doubles its reply.
        f"Write the Python function `{name}({ast.unparse(function.args)}){returns}`. {task}",
        "Give only the function, with no docstring, comments or examples.",
    ]
    solution = record.get("canonical_solution")
    return {
        "id": record["task_id"],
        "question": "\n\n".join(filter(None, parts)),
        "setup": setup,
        "reference": prompt + solution if solution else "",
        "tests": _examples_as_tests(task),
        "hidden_tests": f"{record['test']}\ncheck({name})",
    }


def _definition(prompt: str, name: str) -> ast.FunctionDef:
    try:
        statements = ast.parse(prompt).body
    except (SyntaxError, ValueError) as error:
        raise DataError(f"the prompt is not Python: {error}.") from None
    for node in statements:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return node
    raise DataError(f"the prompt does not define its entry point, {name!r}.")


def _examples_as_tests(docstring: str) -> str:
    """An `assert` for each `>>>` example, or nothing if any is not a call with a literal result."""
    tests = []
    try:
        for example in doctest.DocTestParser().get_examples(docstring):
            call = ast.parse(example.source, mode="eval").body
            expected = ast.literal_eval(example.want.strip() or "None")
            if not isinstance(call, ast.Call):
                return ""
            tests.append(f"assert {ast.unparse(call)} == {expected!r}")
    except (SyntaxError, ValueError):
        return ""
    return "\n".join(tests)
