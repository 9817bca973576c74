"""docs/api.md is made from the exported names. Run this module to rewrite it."""

import dataclasses
import functools
import inspect
import re
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = {
    "langcode.jupyter": "executor.md",
    "langcode.models": "models.md",
    "langcode.agent": "agent.md",
    "langcode.context": "context.md",
    "langcode.tools": "coa.md",
    "langcode.coa": "coa.md",
    "langcode.autograms": "autograms.md",
    "langcode.evals": "evaluation.md",
    "langcode.frontends.openai": "recipes.md",
    "langcode.frontends.web": "web.md",
}
GIVEN_NOT_MADE = {"Checkpoint", "JupyterServer"}


class Shown(str):
    __repr__ = str.__str__


def parameters(function):
    """Names and defaults. An editor shows the types."""
    shown = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and (len(repr(default)) > 24 or "<" in repr(default)):
            default = Shown("...")
        if parameter.name != "self" and not parameter.name.startswith("_"):
            shown.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(shown))


def summary(value):
    text = value.__doc__ or ""
    is_generated = text.startswith(f"{getattr(value, '__name__', '')}(")
    return "" if is_generated else " ".join(text.split("\n\n")[0].split())


def members(cls):
    for owner in cls.__mro__:
        if owner.__module__.startswith("langcode"):
            for name, member in vars(owner).items():
                if not name.startswith("_") and inspect.getattr_static(cls, name) is member:
                    yield name, member


def describe(name, value):
    if inspect.isfunction(value):
        return [f"### `{name}`", "", f"`{call(name, value)}`", "", summary(value)]
    if not inspect.isclass(value):
        return [f"### `{name}`", "", "A constant or a type alias."]
    lines = [f"### `{name}`", "", summary(value), ""]
    if dataclasses.is_dataclass(value) or hasattr(value, "model_fields"):
        lines.append(f"- Fields: `{parameters(value)[1:-1]}`")
    elif (
        "__init__" in vars(value) and not getattr(value, "_is_protocol", False) and name not in GIVEN_NOT_MADE
    ):
        lines.append(f"- `{name}{parameters(value)}`")
    for member_name, member in sorted(members(value), key=lambda item: not isinstance(item[1], classmethod)):
        if isinstance(member, property | functools.cached_property):
            lines.append(f"- `{member_name}` {summary(member)}".rstrip())
        elif inspect.isroutine(member):
            method = getattr(value, member_name)
            lines.append(f"- `{call(member_name, method)}` {summary(method)}".rstrip())
    return lines


def call(name, function):
    return f"{'await ' * inspect.iscoroutinefunction(function)}{name}{parameters(function)}"


def render():
    top, errors = import_module("langcode"), import_module("langcode.errors")
    lines = [
        "# API reference",
        "",
        "Every public name. Modules and names that start with `_` may change in any release.",
        "",
    ]
    lines.append(f"`langcode` itself offers {', '.join(f'`{name}`' for name in top.__all__)}.")
    for module_name, guide in MODULES.items():
        module = import_module(module_name)
        lines += ["", f"## `{module_name}`", "", f"See [the guide]({guide})."]
        for name in module.__all__:
            lines += ["", *describe(name, getattr(module, name))]
    tree = errors.__doc__.split("\n\n")[1]
    lines += ["", "## `langcode.errors`", "", "```text", tree, "```", ""]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines))


def test_the_reference_is_up_to_date():
    assert PAGE.read_text() == render(), "Run: python -m tests.test_api"


def test_the_top_level_names_resolve():
    top = import_module("langcode")
    assert [getattr(top, name).__name__ for name in top.__all__] == top.__all__


if __name__ == "__main__":
    PAGE.write_text(render())
