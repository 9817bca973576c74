"""The rules of docs/architecture.md on what is public, who may import what, and how things are named."""

import ast
import collections
import functools
import graphlib
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest

from langcode._kernel.files.audit_hook import UNDO_PACKAGES
from langcode._support.kernel_modules import _with_imports

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "langcode").rglob("*.py"))
}
PACKAGES = sorted(path.parent.name for path in (ROOT / "langcode").glob("*/__init__.py"))
PUBLIC = re.findall(r"^::: (\S+)$", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
SHARED = ("langcode._support.", "langcode._kernel.")
"""Every package may use these."""
SHARED_BELOW_FRONT_ENDS = ("langcode.jupyter._adapter.", "langcode.tools._mcp.")
SHARED_WITH_FRONT_ENDS = ("langcode.jupyter._served.",)


@functools.cache
def parse(module):
    return ast.parse(MODULES[module].read_text("utf-8"))


def modules_of(package):
    return [module for module in MODULES if module.split(".")[1:2] == [package]]


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def imports(tree, module):
    """Each imported name in full, also from inside functions and `TYPE_CHECKING` blocks."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = MODULES[module].relative_to(ROOT).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*home, node.module, alias.name])) for alias in node.names)


def is_public(name):
    home, _, last = name.rpartition(".")
    if name in PUBLIC or home == "langcode.errors":
        return True
    return home in PUBLIC and last in getattr(import_module(home), "__all__", [last])


def private_imports(tree, module):
    package = ".".join(module.split(".")[:2])
    shared = SHARED_WITH_FRONT_ENDS if package == "langcode.frontends" else SHARED_BELOW_FRONT_ENDS
    allowed = (f"{package}.", *SHARED, *shared)
    for name in imports(tree, module):
        if name.startswith("langcode.") and not f"{name}.".startswith(allowed) and not is_public(name):
            yield f"{module} imports {name}"


def defined_names(trees):
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.attr if isinstance(node, ast.Attribute) else node.id


@functools.cache
def all_defined_names():
    return set(defined_names(map(parse, MODULES)))


def private_attributes(tree):
    """Those that are used on anything but the object's own `self` or `cls`."""
    for node in ast.walk(tree):
        is_private_use = isinstance(node, ast.Attribute) and is_private(node.attr)
        if is_private_use and getattr(node.value, "id", None) not in ("self", "cls"):
            yield node.attr


def repeated(names):
    return sorted(name for name, count in collections.Counter(names).items() if count > 1)


def test_a_module_is_public_unless_its_path_has_an_underscore():
    plain = {module for module in MODULES if not any(map(is_private, module.split(".")))}
    assert plain - {"langcode", "langcode.__main__", "langcode.frontends"} == set(PUBLIC)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_uses_only_the_public_api_of_others(package):
    assert [fault for module in modules_of(package) for fault in private_imports(parse(module), module)] == []


# The private attributes that kernel-side code uses are those of IPython and other libraries.
@pytest.mark.parametrize("package", [package for package in PACKAGES if package != "_kernel"])
def test_no_attribute_of_another_package_is_used_if_private(package):
    foreign = all_defined_names() - set(defined_names(map(parse, modules_of(package))))
    used = [(module, name) for module in modules_of(package) for name in private_attributes(parse(module))]
    assert [f"{module} uses .{name}" for module, name in used if name in foreign] == []


def test_kernel_side_code_needs_only_the_standard_library_and_ipykernel():
    brought = {"ipykernel", "IPython", "jupyter_client", "traitlets", "zmq", "comm", "cloudpickle"}
    imported = {
        (module, name.partition(".")[0])
        for module in modules_of("_kernel")
        if not module.startswith("langcode._kernel.testing.")  # It uses pytest if the kernel has that.
        for node in parse(module).body
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0)
        for name in imports(node, module)
    }
    assert {each for each in imported if each[1] not in {*sys.stdlib_module_names, *brought}} == set()


def test_a_kernel_is_sent_every_module_that_its_code_imports():
    for module in modules_of("_kernel"):
        sent = set(_with_imports([module.removeprefix("langcode._kernel.")]).values())
        names = {each for name in imports(parse(module), module) for each in (name, name.rpartition(".")[0])}
        needed = {MODULES[name] for name in names & MODULES.keys() if MODULES[name].stem != "__init__"}
        assert needed <= sent, module


def test_no_modules_import_each_other():
    def home(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {module: set(map(home, imports(parse(module), module))) for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()


def test_no_two_packages_have_one_name():
    folders = [path.parent for path in MODULES.values() if path.name == "__init__.py"]
    assert repeated(folder.name.lstrip("_") for folder in folders) == []


def test_no_two_classes_have_one_name():
    classes = [node for module in MODULES for node in parse(module).body if isinstance(node, ast.ClassDef)]
    # `langcode.frontends.smolagents.Executor` is public, and has the name that smolagents gives to its role.
    assert repeated(node.name.lstrip("_") for node in classes) == ["Executor"]


def test_the_files_that_docstrings_name_exist():
    paths = [f"/{path.relative_to(ROOT).as_posix()}" for path in [*MODULES.values(), Path(__file__)]]
    named = [
        (source.name, name)
        for source in [*MODULES.values(), ROOT / "docs" / "architecture.md"]
        for name in re.findall(r"`(\w+/[\w/]*(?:/|\.py))`", source.read_text("utf-8"))
    ]
    assert [each for each in named if not any(f"/{each[1]}" in path for path in paths)] == []


def test_the_packages_that_the_audit_hook_names_exist():
    assert {f"langcode._kernel.{name}" for name in UNDO_PACKAGES} <= MODULES.keys()


def test_the_faults_are_noticed():
    tree = ast.parse(
        "def f(jupyter):\n"
        "    from langcode.jupyter._limits import Limits\n"
        "    from langcode.jupyter._adapter import release\n"
        "    from langcode.jupyter import Jupyter\n"
        "    jupyter._queue"
    )
    assert len(list(private_imports(tree, "langcode.agent"))) == 1
    assert len(list(private_imports(tree, "langcode.frontends"))) == 2
    assert list(private_attributes(tree)) == ["_queue"]
