"""What the API reference is built from: every public name has a docstring, and its types are public too."""

import inspect
import re
import sys
import typing
from importlib import import_module
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
# The conformance suite's methods are tests, which their names describe.
MODULES = re.findall(r"^::: (\S+)(?<!conformance)$", PAGE.read_text(), re.MULTILINE)
GIVEN_NOT_MADE = {
    "Checkpoint",
    "CellStream",
    "AsyncCellStream",
    "Files",
    "AsyncFiles",
    "Lease",
    "MemoryObject",
    "Results",
    "Preview",
    "AsyncPreview",
}


def exported(module_name):
    module = import_module(module_name)
    defined = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
    names = getattr(module, "__all__", [name for name in defined if not name.startswith("_")])
    return {name: getattr(module, name) for name in names}


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("langcode")


def callables(module_name):
    """Each exported function and class, and the public methods and properties that langcode gave the classes."""
    for name, value in exported(module_name).items():
        if (inspect.isfunction(value) or inspect.isclass(value)) and is_ours(value):
            yield name, value
            for member_name, member in inspect.getmembers_static(value) if inspect.isclass(value) else ():
                member = getattr(member, "fget", None) or getattr(member, "__func__", member)
                if not member_name.startswith("_") and inspect.isfunction(member) and is_ours(member):
                    yield f"{name}.{member_name}", member


def names_in_annotations(value):
    if inspect.isclass(value):
        fields = {
            name: kind for name, kind in inspect.get_annotations(value).items() if not name.startswith("_")
        }
        made = (
            inspect.isfunction(value.__init__)
            and is_ours(value.__init__)
            and value.__name__ not in GIVEN_NOT_MADE
        )
        annotations = fields | (inspect.get_annotations(value.__init__) if made else {})
    else:
        annotations = inspect.get_annotations(value)
    return {
        word for name, kind in annotations.items() if name[0] != "_" for word in re.findall(r"\w+", str(kind))
    }


@pytest.mark.parametrize("module_name", MODULES)
def test_every_public_callable_has_a_docstring(module_name):
    def is_generated(name, value):
        return value.__doc__.startswith(f"{name}(")

    assert [
        name for name, value in callables(module_name) if not value.__doc__ or is_generated(name, value)
    ] == []


@pytest.mark.parametrize("module_name", MODULES)
def test_the_classes_that_public_signatures_mention_are_exported(module_name):
    public = {name for each in MODULES for name in exported(each)}
    hidden = set()
    for _, value in callables(module_name):
        for word in names_in_annotations(value) - public:
            found = vars(sys.modules[value.__module__]).get(word)
            if inspect.isclass(found) and typing.get_origin(found) is None and is_ours(found):
                hidden.add(f"{word}, in {value.__qualname__}")
    assert hidden == set()


def test_the_top_level_names_resolve():
    top = import_module("langcode")
    assert [getattr(top, name).__name__ for name in top.__all__] == top.__all__
