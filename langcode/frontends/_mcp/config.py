"""Reads the file of `--expose-config`, which lists MCP servers as a client's configuration does."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from langcode.errors import DataError

_VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}")
_SHORTEST_SECRET = 4
"""Hiding a value such as "1" would only garble a message."""


class ServerKeywords(dict[str, Any]):
    """The keywords of `expose_mcp` for one server.

    Attributes:
        variables: The environment variables whose values are in the keywords. They may be secrets.
    """

    def __init__(self, **keywords: Any) -> None:
        super().__init__(keywords)
        self.variables: dict[str, str] = {}

    def without_secrets(self, message: str) -> str:
        """Put `${NAME}` back wherever a message has a variable's value, even escaped as in a URL or a `repr`."""
        names = {
            form: name
            for name, value in self.variables.items()
            for form in (value.strip(), repr(value.strip())[1:-1], quote(os.fsencode(value.strip())))
            if len(form) >= _SHORTEST_SECRET
        }
        if not names:
            return message
        pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.sub(pattern, lambda found: f"${{{names[found[0]]}}}", message)


def read_config(path: Path) -> dict[str, ServerKeywords]:
    """Return the servers that are not disabled, with `${NAME}` and `${NAME:-default}` filled in from the environment.

    Raises:
        DataError: If the file has another form, or needs a variable that is not set.
    """
    try:
        whole = json.loads(path.read_bytes())
        entries = (whole.get("mcpServers") or whole["servers"]).items()
        return {
            name: _read_server(entry, f"{path}: the server {name!r}")
            for name, entry in entries
            if not entry.get("disabled")
        }
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        # The `repr` of a UnicodeDecodeError would hold the whole file, with its credentials.
        raise DataError(
            f'{path} must be JSON like {{"mcpServers": {{"shop": {{"command": ...}}}}}}. '
            f"({type(error).__name__}: {error})"
        ) from None


def _read_server(entry: Any, place: str) -> ServerKeywords:
    options = ServerKeywords()

    def value_of(found: re.Match[str]) -> str:
        name, default = found["name"], found["default"]
        if default is not None and not os.environ.get(name):
            return default
        if name not in os.environ:
            raise DataError(
                f"{place} needs the environment variable {name}, which is not set. "
                f"Set it for this command, or give a default, as in ${{{name}:-default}}."
            )
        options.variables[name] = os.environ[name]
        return os.environ[name]

    def expanded(text: object, field: str) -> str:
        if not isinstance(text, str):
            raise DataError(f'{place} has a value in "{field}" that is not text. Put it in quotes.')
        return _VARIABLE.sub(value_of, text)

    def expanded_values(field: str) -> dict[str, str] | None:
        return {key: expanded(text, field) for key, text in (entry.get(field) or {}).items()} or None

    if "url" in entry:
        options.update(server=expanded(entry["url"], "url"), headers=expanded_values("headers"))
        if not options["server"].lower().startswith(("http://", "https://")):
            raise DataError(f'{place} has a "url" that does not start with http:// or https://.')
    elif isinstance(arguments := entry.get("args", []), list):
        command = [expanded(entry["command"], "command"), *(expanded(each, "args") for each in arguments)]
        options.update(server=command, environ=expanded_values("env"))
    else:
        raise DataError(f'{place} must have a list as its "args".')
    return options
