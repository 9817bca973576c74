"""Packages meet through public names only, and no modules import each other in a circle."""

import ast
import functools
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "langcode").rglob("*.py"))
}
PACKAGES = sorted({path.parent.name for path in (ROOT / "langcode").glob("[a-z]*/__init__.py")})
# A record may import the code that draws it, when a notebook asks for that.
DISPLAY_HOOKS = ("_ipython_display_", "_repr_html_", "_repr_mimebundle_")


@functools.cache
def parse(module):
    return ast.parse(MODULES[module].read_text("utf-8"))


def modules_of(package):
    return [module for module in MODULES if module.split(".")[1:2] == [package]]


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def imports(node, module):
    """Each imported name in full, also from inside functions and `TYPE_CHECKING` blocks."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        home = MODULES[module].relative_to(ROOT).parts[: -node.level] if node.level else ()
        yield from (".".join(filter(None, [*home, node.module, alias.name])) for alias in node.names)
    elif getattr(node, "name", None) not in DISPLAY_HOOKS:
        for child in ast.iter_child_nodes(node):
            yield from imports(child, module)


def private_imports(tree, module):
    for name in imports(tree, module):
        top, package, *inside = [*name.split("."), ""]
        if top == "langcode" and package in PACKAGES and module not in modules_of(package):
            yield from [f"{module} imports {name}"] * any(map(is_private, inside))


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


@pytest.mark.parametrize("package", PACKAGES)
def test_no_import_reaches_into_another_package(package):
    assert [fault for module in modules_of(package) for fault in private_imports(parse(module), module)] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_no_attribute_of_another_package_is_used_if_private(package):
    own = set(defined_names(map(parse, modules_of(package))))
    foreign = all_defined_names() - own
    # Kernel-side code cannot import other packages, and the private names that it uses are IPython's.
    hosted = [module for module in modules_of(package) if ".kernel." not in module]
    used = [(module, name) for module in hosted for name in private_attributes(parse(module))]
    assert [f"{module} uses .{name}" for module, name in used if name in foreign] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_no_modules_import_each_other(package):
    """Circles between packages are ruled out by import-linter's layers."""

    def home(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {module: set(map(home, imports(parse(module), module))) for module in modules_of(package)}
    graphlib.TopologicalSorter(graph).prepare()


def test_the_faults_are_noticed():
    tree = ast.parse("def f(jupyter):\n    from langcode.jupyter._limits import Limits\n    jupyter._queue")
    assert list(private_imports(tree, "langcode.agent")) == [
        "langcode.agent imports langcode.jupyter._limits.Limits"
    ]
    assert list(private_attributes(tree)) == ["_queue"]
