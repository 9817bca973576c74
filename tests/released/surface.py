"""Every public name, parameter, flag, route and MCP tool that langcode has now. Run it to print them as JSON.

`manual.py` narrows these down to what a release promises.
"""

import dataclasses
import enum
import inspect
import json
import re
import sys
from importlib import import_module
from pathlib import Path

import anyio
import typer

from langcode.errors import MissingExtraError

ROOT = Path(__file__).parents[2]
MODULES = ["langcode", *re.findall(r"(?m)^::: (\S+)$", (ROOT / "docs/api.md").read_text("utf-8"))]
PROTOCOLS = {"__enter__", "__aenter__", "__await__", "__iter__", "__aiter__", "__call__", "__len__"}


def describe_default(value):
    """Objects and factories have no stable text, so only their presence is kept."""
    is_plain = isinstance(value, str | int | float | tuple | None) and not isinstance(value, enum.Enum)
    return repr(value) if is_plain else "..."


def describe_function(function):
    parameters = [
        [each.name, each.kind.name, None if each.default is each.empty else describe_default(each.default)]
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return {"async": inspect.iscoroutinefunction(function), "parameters": parameters}


def describe_class(path, cls):
    ours = [owner for owner in cls.__mro__ if owner.__module__.startswith("langcode")]
    found = {path: {}}
    if issubclass(cls, BaseException):
        found[path] = {"bases": [base.__name__ for base in cls.__mro__[1:]]}
    elif hasattr(cls, "model_fields") or "__init__" in vars(cls):
        found[path] = describe_function(cls)
    if dataclasses.is_dataclass(cls):
        found |= {f"{path}.{each.name}": {} for each in dataclasses.fields(cls) if each.name[0] != "_"}
    found |= {f"{path}.{name}": {} for name in getattr(cls, "model_fields", ())}
    names = {name for owner in ours for name in vars(owner) if name[0] != "_" or name in PROTOCOLS}
    for name in names:
        member = getattr(cls, name, None)
        is_method = inspect.isroutine(member) and callable(member) and name not in PROTOCOLS
        found[f"{path}.{name}"] = describe_function(member) if is_method else {}
    return found


def describe_python():
    found = {}
    for module_name in MODULES:
        try:
            module = import_module(module_name)
        except MissingExtraError:  # As for the frameworks' adapters in `make test-lowest`.
            found[module_name] = {"not_installed": True}
            continue
        defined = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
        for name in getattr(module, "__all__", [name for name in defined if name[0] != "_"]):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                found |= describe_class(path, value)
            else:
                found[path] = describe_function(value) if inspect.isfunction(value) else {}
    return found


def describe_command(path, command):
    found = {path: {}}
    for parameter in command.params:
        found |= {f"{path} {flag}": {"required": parameter.required} for flag in parameter.opts}
        found |= {f"{path} {flag}": {} for flag in parameter.secondary_opts}
    for name, child in getattr(command, "commands", {}).items():
        found |= describe_command(f"{path} {name}", child)
    return found


def describe_fields(path, schema):
    required = schema.get("required", ())
    return {path: {}} | {
        f"{path} {name}": {"required": name in required} for name in schema.get("properties", ())
    }


def describe_routes():
    from langcode.frontends.web import create_app

    description = create_app("a" * 16, model=lambda messages: "").openapi()
    found = {}
    for route, methods in description["paths"].items():
        for method, operation in methods.items():
            # A client never sees the names of a path's parameters.
            path = f"{method.upper()} {re.sub('{.*?}', '{}', route)}"
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            name = body.get("schema", {}).get("$ref", "").rpartition("/")[2]
            found |= describe_fields(path, description["components"]["schemas"].get(name, {}))
            parameters = operation.get("parameters", ())
            found |= {f"{path} {each['name']}": {} for each in parameters if each["in"] != "path"}
    return found


async def describe_mcp():
    import mcp

    server = mcp.StdioServerParameters(command=sys.executable, args=["-m", "langcode", "mcp"])
    async with mcp.Client(server) as client:
        tools = (await client.list_tools()).tools
    return {
        path: entry
        for tool in tools
        for path, entry in describe_fields(f"mcp {tool.name}", tool.input_schema).items()
    }


def describe_magics():
    from IPython.core.interactiveshell import InteractiveShell

    import langcode

    shell = InteractiveShell()
    langcode.load_ipython_extension(shell)
    return {
        f"%%{name} {flag}": {}
        for name, magic in shell.magics_manager.magics["cell"].items()
        if name in ("ask", "isolated")
        for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", magic.__doc__)
    }


def describe_surface():
    from langcode.frontends._cli import _build_app

    commands = describe_command("$ langcode", typer.main.get_command(_build_app()))
    return describe_python() | commands | describe_routes() | anyio.run(describe_mcp) | describe_magics()


def as_json(surface):
    """One entry on each line, so that a diff is easy to read."""
    entries = (f"{json.dumps(path)}: {json.dumps(entry)}" for path, entry in sorted(surface.items()))
    return "{\n" + ",\n".join(entries) + "\n}"


if __name__ == "__main__":
    print(as_json(describe_surface()))
