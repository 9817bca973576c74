"""Hints for the model about the last exception: the names, keys, columns and signatures that really exist.

A traceback says that `df["Price"]` failed. A hint adds that `df` has a column "price". Each function whose name
starts with `_hints_for` handles one kind of exception, and yields nothing for the others. They look at the values
in the failing statement, but never repeat its calls.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import difflib
import inspect
import itertools
import linecache
import os
import pkgutil
import re
import reprlib
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from ..introspection import package_of, read_signature, user_variables
from . import asserts, handles, secrets
from .columns import remark_on_spaces

_NAMES_SHOWN = 30
_NAMES_SEARCHED = 5000
_VALUES_SHOWN = 6
_LOOKUP_NODES = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load)
_OTHER_FAULTS_SHOWN = 5
_NUMBER = re.compile(r"[1-9]\d*")
_COMMON_MODULES = (
    "collections",
    "itertools",
    "functools",
    "math",
    "pathlib",
    "datetime",
    "dataclasses",
    "typing",
)
_ALIASES = {"np": "numpy", "pd": "pandas", "plt": "matplotlib.pyplot", "sns": "seaborn", "pl": "polars"}
_DATABASE_LIBRARIES = {"sqlite3", "duckdb", "_duckdb", "psycopg", "psycopg2", "pymysql", "sqlalchemy"}


class MaskingRepr(reprlib.Repr):
    """Shortens values. Secrets are masked first, since the host could not recognise a piece of one."""

    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 100

    def repr_str(self, text: str, level: int) -> str:
        passwords = secrets.passwords_in(text[:5_000] + text[5_000:][-5_000:])
        return super().repr_str(secrets.mask(text, [*secrets.values(), *passwords]), level)

    def repr_dict(self, items: dict[Any, Any], level: int) -> str:
        hidden = [key for key in items if isinstance(key, str) and secrets.PASSWORD_NAME.search(key)]
        return super().repr_dict({**items, **dict.fromkeys(hidden, secrets.MASK)} if hidden else items, level)


_short_repr = MaskingRepr().repr


class FailingStatement:
    """The innermost statement of the program or its tests that the exception passed through.

    Attributes:
        frame: The statement's frame, or None if the exception passed through none of that code.
        nodes: The parts of the statement's expressions. For an `if` or a loop, the body is left out.
    """

    def __init__(self, error: BaseException, namespace: dict[str, Any]) -> None:
        self.nodes: list[ast.AST] = []
        self.frame: FrameType | None = None
        for frame, at in traceback.walk_tb(error.__traceback__):
            is_own = frame.f_globals is namespace or frame.f_globals.get("__name__") == "__tests__"
            if is_own or (isinstance(error, AssertionError) and _is_assert(frame, at)):
                self.frame, line = frame, at
        if self.frame is None:
            return
        with contextlib.suppress(SyntaxError):
            tree = ast.parse("".join(linecache.getlines(self.frame.f_code.co_filename)))
            statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
            around = [each for each in statements if each.lineno <= line <= (each.end_lineno or 0)]
            for statement in around[-1:]:  # `ast.walk` goes breadth first, so the last is the innermost.
                parts = [part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt)]
                if isinstance(
                    statement, ast.AugAssign
                ):  # `x += 1` reads `x`, so treat the target as a value.
                    parts[0] = ast.parse(ast.unparse(statement.target), mode="eval").body
                self.nodes = [node for part in parts for node in ast.walk(part)]

    def evaluate(self, nodes: Iterable[ast.AST]) -> dict[str, Any]:
        """Return the values of those expressions that only look something up, such as `df.price`, by their source."""
        values = {}
        for node in nodes:
            if self.frame is not None and all(isinstance(each, _LOOKUP_NODES) for each in ast.walk(node)):
                with contextlib.suppress(Exception):
                    source = ast.unparse(node)
                    values[source] = eval(source, self.frame.f_globals, self.frame.f_locals)
        return values

    def data(self) -> dict[str, Any]:
        """Return the statement's variables and whatever it indexes, by their source, without functions and modules."""
        variables = [node for node in self.nodes if isinstance(node, ast.Name)]
        indexed = [node.value for node in self.nodes if isinstance(node, ast.Subscript)]
        return {
            source: value
            for source, value in self.evaluate([*indexed, *variables]).items()
            if not (callable(value) or inspect.ismodule(value))
        }


def _is_assert(frame: FrameType, line: int) -> bool:
    return linecache.getline(frame.f_code.co_filename, line).lstrip().startswith("assert ")


def for_last_error(
    namespace: dict[str, Any], imported: Sequence[Sequence[str]], needed: list[str]
) -> list[str]:
    """Return hints about the exception in `sys.last_value`, the most useful first.

    Args:
        namespace: The cells' variables.
        imported: The program's imports. Each is a module's name, with the name taken from it or an empty string.
        needed: The names that the program reads without binding them.
    """
    error = getattr(sys, "last_value", None)
    if error is None:
        return []
    failing = FailingStatement(error, namespace)
    packages = [module.partition(".")[0] for module, _ in imported]
    hints: list[str] = []
    by_kind_of_error = (
        _hints_for_assert,
        _hints_for_import,
        _hints_for_attribute,
        _hints_for_arguments,
        _hints_for_calling_module,
        _hints_for_missing_file,
        _hints_for_key,
        _hints_for_row_label,
        _hints_for_text_as_number,
    )
    passwords = _passwords(failing, namespace)
    for advice in (
        _hints_for_sql(error, failing, passwords),
        *(advise(error, failing) for advise in by_kind_of_error),
        _hints_for_undefined_name(error, failing, packages),
        # The program has not reached these faults yet. Unless they are told now, each will cost another attempt.
        itertools.islice(_other_bad_imports(error, imported), _OTHER_FAULTS_SHOWN),
        itertools.islice(_missing_imports(needed, namespace, packages), _OTHER_FAULTS_SHOWN),
        _describe_values(error, failing),
    ):
        # Each is a generator, so it runs here. It looks at arbitrary objects, which may raise anything.
        with contextlib.suppress(Exception):
            hints.extend(advice)
    return [secrets.mask(hint, [*passwords, *secrets.passwords_in(hint)]) for hint in dict.fromkeys(hints)]


def _passwords(failing: FailingStatement, namespace: dict[str, Any]) -> list[str]:
    """Return the database passwords that the kernel has now. The program may have read one since the survey."""
    local = {} if failing.frame is None or failing.frame.f_locals is namespace else failing.frame.f_locals
    keywords = [node for node in failing.nodes if isinstance(node, ast.keyword)]
    given = failing.evaluate(node.value for node in keywords if secrets.PASSWORD_NAME.search(node.arg or ""))
    found = handles.search({**user_variables(namespace), **local})[1]
    return [*found, *(value for value in given.values() if isinstance(value, str) and value)]


def _hints_for_sql(error: BaseException, failing: FailingStatement, passwords: list[str]) -> Iterator[str]:
    errors = (error, error.__cause__, error.__context__)
    is_from_driver = any(package_of(type(each)) in _DATABASE_LIBRARIES for each in errors)
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    if failing.frame and (is_from_driver or "pandas.io.sql" in modules):
        from . import sql_hints

        values = failing.evaluate(node for node in failing.nodes if isinstance(node, ast.expr))
        yield from sql_hints.for_error(error, failing.frame, values, passwords)


def _hints_for_assert(error: BaseException, failing: FailingStatement) -> Iterator[str]:
    if isinstance(error, AssertionError) and (frame := failing.frame):
        values = asserts.kept_values(frame.f_locals, are_global=frame.f_locals is frame.f_globals)
        if any(secrets.NAME.search(getattr(node, "id", "")) for node in failing.nodes):
            return
        if asserts.ACTUAL in values:
            actual, expected = values[asserts.ACTUAL], values[asserts.EXPECTED]
            yield f"The assert got {_short_repr(actual)}, expected {_short_repr(expected)}."
        else:
            yield from (f"{source} was {_short_repr(value)}." for source, value in values.items())


def _hints_for_import(error: BaseException, failing: FailingStatement) -> Iterator[str]:
    if isinstance(error, ModuleNotFoundError) and error.name:
        package, _, name = error.name.rpartition(".")
        if package in sys.modules:
            yield _suggest_names(package, name, _names_and_submodules(sys.modules[package]))
            return
        close = _closest(name, [module.name for module in pkgutil.iter_modules()], cutoff=0.8)
        similar = f" Installed, with similar names: {', '.join(close)}." if close else ""
        yield f"{error.name} is not installed, so do without it.{similar}"
    elif wanted := re.match(r"cannot import name '(\w+)' from '([\w.]+)'", str(error)):
        yield from _explain_missing_member(sys.modules[wanted[2]], wanted[1])


def _other_bad_imports(error: BaseException, imported: Sequence[Sequence[str]]) -> Iterator[str]:
    for package, name in imported:
        module = sys.modules.get(package)
        if module is None or name in ("", "*") or repr(name) in str(error) or hasattr(module, name):
            continue
        if name not in _names_and_submodules(module):
            yield _suggest_other_module(package, name) or f"{package} has no {name!r}."


def _missing_imports(needed: list[str], namespace: dict[str, Any], packages: list[str]) -> Iterator[str]:
    for name in needed:
        if (
            name not in namespace
            and not hasattr(builtins, name)
            and (line := _import_statement_for(name, packages))
        ):
            yield f"Add: {line}"


def _explain_missing_member(owner: Any, name: str) -> Iterator[str]:
    """Say where a name that `owner` lacks really is, or else which names `owner` does have."""
    label = owner.__name__ if inspect.ismodule(owner) or inspect.isclass(owner) else type(owner).__name__
    if inspect.ismodule(owner):
        if advice := _suggest_other_module(label, name):
            yield advice
            return
        classes = [each for each, kind in _classes(owner) if inspect.isroutine(getattr(kind, name, None))]
        if classes:
            yield f"{name} is not in {label}. It is a method of {' and '.join(classes[:3])}."
    yield _suggest_names(label, name, _names_and_submodules(owner))
    yield from _signature_of_closest(owner, name)


def _suggest_other_module(module: str, name: str) -> str | None:
    home = _module_that_has(name, [module.partition(".")[0]])
    return home and f"{module} has no {name!r}. Write: from {home} import {name}"


def _classes(module: Any) -> list[tuple[str, type]]:
    members = ((name, getattr(module, name, None)) for name in _public_names(module) if name[0].isupper())
    return [(name, member) for name, member in members if inspect.isclass(member)]


def _module_that_has(name: str, packages: list[str]) -> str | None:
    """Return the least nested public module of these packages that has the name. Only loaded modules are searched."""
    loaded = [each for each in list(sys.modules) if each.partition(".")[0] in packages and "._" not in each]
    for home in sorted(loaded, key=lambda each: (each.count("."), each)):
        module = sys.modules[home]
        if name in _public_names(module) and not inspect.ismodule(member := getattr(module, name, module)):
            # Without `__all__`, a module's names include what it imported from other packages. Skip those.
            origin = str(getattr(member, "__module__", home)).partition(".")[0].lstrip("_")
            if hasattr(module, "__all__") or origin in packages:
                return home
    return None


def _import_statement_for(name: str, packages: list[str]) -> str | None:
    if name in _ALIASES:
        return f"import {_ALIASES[name]} as {name}"
    if name in packages or name in getattr(sys, "stdlib_module_names", ()):
        return f"import {name}"
    common = (home for home in _COMMON_MODULES if name in _public_names(__import__(home)))
    home = _module_that_has(name, packages) or next(common, None)
    return f"from {home} import {name}" if home and len(name) > 2 else None


def _hints_for_attribute(error: BaseException, failing: FailingStatement) -> Iterator[str]:
    if not isinstance(error, AttributeError) or not (wanted := re.search(r"attribute '(\w+)'", str(error))):
        return
    owners = [
        node.value for node in failing.nodes if isinstance(node, ast.Attribute) and node.attr == wanted[1]
    ]
    found = [*failing.evaluate(owners).values(), getattr(error, "obj", None)]
    owner = next((each for each in found if each is not None and not hasattr(each, wanted[1])), None)
    if owner is not None:
        yield from _explain_missing_member(owner, wanted[1])


def _hints_for_key(error: BaseException, failing: FailingStatement) -> Iterator[str]:
    if isinstance(error, KeyError):
        written = [node.value for node in failing.nodes if isinstance(node, ast.Constant)]
        wanted = [key for key in [*written, *error.args] if isinstance(key, str) and key in str(error)]
        for source, value in failing.data().items():
            keys = [key for key in _keys(value) if isinstance(key, str)]
            for key in dict.fromkeys(wanted):
                if key in keys and key in error.args and hasattr(value, "columns"):
                    yield f"{source} has {key!r}, so the code looked in something else, such as one column of it."
                # A model accepts any suggestion, so 'Sales 2024' must not be suggested for 'Sales 2023'.
                alike = [each for each in keys if _NUMBER.findall(each) == _NUMBER.findall(key)]
                if key not in keys and (close := _closest(key, alike)):
                    yield f"{source} has no {key!r}. The closest is {close[0]!r}{remark_on_spaces(close[0])}."
                    if close[0].strip() == key and hasattr(value, "iloc") and hasattr(value, "columns"):
                        yield f"After loading {source}, add: {source}.columns = {source}.columns.str.strip()"


def _hints_for_row_label(error: BaseException, failing: FailingStatement) -> Iterator[str]:
    if isinstance(error, KeyError):
        attributes = [node for node in failing.nodes if isinstance(node, ast.Attribute)]
        by_label = [node.value for node in attributes if node.attr in ("loc", "at")]
        for source, table in failing.evaluate(by_label).items():
            if hasattr(table, "columns"):
                labels = table.index[:_NAMES_SEARCHED].tolist()
                yield f"The row labels of {source} are {_listed(map(repr, labels))} ({table.index.dtype})."
                # As when the code asks for "2024", and the label is the number 2024.
                meant = [each for each in labels if each not in error.args and str(each) in error.args]
                if meant:
                    yield f"Write {meant[0]!r}, not {str(meant[0])!r}."


def _hints_for_text_as_number(error: BaseException, failing: FailingStatement) -> Iterator[str]:
    if not (wanted := re.match(r"could not convert string to float: '(.*)'", str(error))):
        return
    for source, table in failing.data().items():
        if hasattr(table, "iloc") and hasattr(table, "columns"):
            holds = table.head(_NAMES_SEARCHED).isin([wanted[1]]).any()
            for column in holds.index[holds][:1]:
                yield (
                    f"The column {column!r} is text. Convert it, or take only the numbers: "
                    f"{source}.select_dtypes('number')"
                )


def _hints_for_arguments(error: BaseException, failing: FailingStatement) -> Iterator[str]:
    if not isinstance(error, TypeError) or not re.search(r"\(\)|\barg|parameter|keyword", str(error)):
        return
    called = failing.evaluate(node.func for node in failing.nodes if isinstance(node, ast.Call))
    if blamed := re.match(r"([\w.]+)\(\)", str(error)):
        path = [part for part in blamed[1].split(".") if part not in ("__init__", "__new__")]
        named = {source: each for source, each in called.items() if getattr(each, "__name__", "") == path[-1]}
        called = named or _find_method(path) or called
    for source, function in list(called.items())[:3]:
        if blamed or getattr(function, "__module__", "builtins") != "builtins":
            yield from _signature(source, function)
            yield from _suggest_class_methods(source, function)


def _hints_for_calling_module(error: BaseException, failing: FailingStatement) -> Iterator[str]:
    if isinstance(error, TypeError) and "'module' object is not callable" in str(error):
        called = failing.evaluate(node.func for node in failing.nodes if isinstance(node, ast.Call))
        for source, module in called.items():
            if inspect.ismodule(module):
                own = module.__name__.rpartition(".")[2].lower()
                names = sorted(_public_names(module), key=lambda name: own not in name.lower())
                yield f"{source} is a module. Call one of its members: {_listed(f'{source}.{n}' for n in names)}."


def _suggest_class_methods(source: str, kind: Any) -> Iterator[str]:
    if inspect.isclass(kind):
        methods = [name for name in _public_names(kind) if inspect.ismethod(getattr(kind, name, None))]
        if methods:
            yield f"{source} has the class methods {_listed(methods)}."


def _find_method(path: list[str]) -> dict[str, Any]:
    """Find a method by the `Class.method` in an error's message, for a call on an object that no variable holds."""
    for module in list(sys.modules.values()) if len(path) == 2 else ():
        owner = getattr(module, "__dict__", {}).get(path[0])
        if inspect.isclass(owner) and hasattr(owner, path[1]):
            return {".".join(path): getattr(owner, path[1])}
    return {}


def _hints_for_undefined_name(
    error: BaseException, failing: FailingStatement, packages: list[str]
) -> Iterator[str]:
    if isinstance(error, NameError) and failing.frame and (wanted := re.search(r"name '(\w+)'", str(error))):
        name = wanted[1]
        if line := _import_statement_for(name, packages):
            yield f"Add: {line}"
        elif close := _closest(
            name, [*failing.frame.f_locals, *failing.frame.f_globals, *vars(builtins)], 0.75
        ):
            yield f"Defined, with similar names: {', '.join(close)}."


def _hints_for_missing_file(error: BaseException, failing: FailingStatement) -> Iterator[str]:
    if isinstance(error, FileNotFoundError):
        folder, name = os.path.split(os.fsdecode(error.filename or ""))
        folder = folder if os.path.isdir(folder) else ""
        with os.scandir(folder or ".") as entries:
            files = sorted(entry.name for entry in itertools.islice(entries, _NAMES_SEARCHED))
        files = [each for each in files if each[0] != "."]
        yield _suggest_names(folder or "The working folder", name, files)
        for close in _closest(name, files, 0.8)[:1]:
            yield f"If you mean that file, write exactly {os.path.join(folder, close)!r}."


def _describe_values(error: BaseException, failing: FailingStatement) -> Iterator[str]:
    for source, value in list(failing.data().items())[:_VALUES_SHOWN]:
        kind, keys = type(value).__name__, _keys(value)
        if hasattr(value, "columns"):
            columns = list(map(repr, keys))
            if not isinstance(error, KeyError):
                dtypes = list(getattr(value, "dtypes", ()))
                columns = [f"{name} ({dtypes[at]})" if dtypes else name for at, name in enumerate(columns)]
            yield f"{source} is a {kind} with the columns {_listed(columns)}."
        elif keys and isinstance(error, KeyError):
            yield f"{source} is a {kind} with the keys {_listed(map(repr, keys))}."
        elif getattr(value, "shape", ()):
            yield f"{source} is a {kind} of shape {value.shape} and dtype {getattr(value, 'dtype', '?')}."
        elif type(value).__module__ == "builtins" and not secrets.NAME.search(source):
            yield f"{source} was {_short_repr(value)} ({kind})."


def _keys(value: Any) -> list[Any]:
    """The column names of a DataFrame, or the keys of a mapping or a pandas Series. Empty for anything else."""
    if hasattr(value, "columns"):
        value = value.columns
    elif isinstance(value, Mapping) or (hasattr(value, "iloc") and hasattr(value, "keys")):
        value = value.keys()
    else:
        return []
    return list(itertools.islice(value, _NAMES_SEARCHED))


def _public_names(owner: Any) -> list[str]:
    names = getattr(owner, "__all__", None) if inspect.ismodule(owner) else None
    return [name for name in names or dir(owner) if not name.startswith("_")]


def _names_and_submodules(owner: Any) -> list[str]:
    names = _public_names(owner)
    if inspect.ismodule(owner):
        names += [module.name for module in pkgutil.iter_modules(getattr(owner, "__path__", []))]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def _closest(wanted: str, names: Iterable[str], cutoff: float = 0.6) -> list[str]:
    by_lower = {name.lower(): name for name in names if not name.startswith("_")}
    close = difflib.get_close_matches(wanted.lower(), by_lower, 3, cutoff)
    return [by_lower[name] for name in close]


def _suggest_names(owner: str, wanted: str, names: list[str]) -> str:
    close = _closest(wanted, names)
    if close and len(names) > _NAMES_SHOWN:
        return f"{owner} has no {wanted!r}. The closest names: {', '.join(close)}."
    return f"{owner} has no {wanted!r}. It has: {_listed(dict.fromkeys([*close, *names])) or 'nothing'}."


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(name[:80] for name in names[:_NAMES_SHOWN]) + more


def _signature_of_closest(owner: Any, wanted: str) -> Iterator[str]:
    for name in _closest(wanted, _names_and_submodules(owner))[:1]:
        yield from _signature(name, getattr(owner, name, None))


def _signature(name: str, function: Any) -> Iterator[str]:
    if not callable(function):
        return
    summary = (inspect.getdoc(function) or "").strip().partition("\n")[0][:200]
    try:
        signature = read_signature(function)
    except (TypeError, ValueError):  # Some builtins have their signature only in the docstring.
        yield f"{name}: {summary}"
        return
    if len(str(signature)) > 200:
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        signature = inspect.Signature(bare)
    yield f"The signature is {name}{str(signature)[:600]}" + (f": {summary}" if summary else "")
