"""A program that finds out which environment variables a conda environment sets when it is activated.

It does what `conda activate` does, since conda itself may not be installed. It also reads the environment's JSON files,
which the host must not do: in an environment that a sandbox can write, they could be links to the host's secrets.
`jupyter/_backends/local/conda.py` is the host's side.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
from typing import Any

_MARK = "[langcode activation]"
"""After each script, the shell prints this and the script's status. At the end, it prints this and the variables."""
_PRINT_VARIABLES = f"import json, os; print({_MARK!r}, json.dumps(dict(os.environ)))"
_SET_BY_THE_SHELL = {"_", "SHLVL", "PWD", "OLDPWD", "PROMPT"}
_UNSET = "***unset***"
"""The value that `conda env config vars unset` leaves behind."""
_LINE_BYTES = 4 << 20
_QUOTED_BYTES = 2000


def main(report_file: str, *paths: str) -> None:
    """Apply the JSON files and the scripts in `paths`, or exit with a message that says why the last one failed.

    Each line of `report_file` is JSON. Before a file is applied, a line names it. The last line then has the variables
    that changed, with null for those that were removed, and says whether any script printed something. A program
    for the shell is written beside that file.
    """
    scripts = [path for path in paths if path.endswith((".sh", ".bat"))]
    settings: dict[str, str] = {}
    for path in paths:
        if path not in scripts:
            _report(report_file, file=path)
            settings.update(_read_variables(path))
    settings.pop("PATH", None)  # conda ignores it too.
    variables = {**os.environ, **{name: value for name, value in settings.items() if value != _UNSET}}
    variables, printed = _run_scripts(scripts, variables, report_file) if scripts else (variables, False)
    names = {*os.environ, *variables} - _SET_BY_THE_SHELL
    changes = {name: variables.get(name) for name in names if variables.get(name) != os.environ.get(name)}
    _report(report_file, changes=changes, printed=printed)


def _report(report_file: str, **fields: Any) -> None:
    with open(report_file, "a", encoding="ascii") as file:
        print(json.dumps(fields), file=file)


def _read_variables(path: str) -> dict[str, str]:
    """Read the variables of `conda env config vars`, or those of a package."""
    try:
        with open(path, "rb") as file:
            content = json.load(file)
        variables = (
            content.get("env_vars", {}) if path.endswith(os.path.join("conda-meta", "state")) else content
        )
        fold_case = str.upper if sys.platform == "win32" else str
        return {fold_case(name): str(value) for name, value in variables.items()}
    except (OSError, ValueError, AttributeError) as error:
        sys.exit(f"It cannot be read as a JSON object of variables: {error}")


def _run_scripts(
    scripts: list[str], variables: dict[str, str], report_file: str
) -> tuple[dict[str, str], bool]:
    """Run the scripts in one shell. Return its variables afterwards, and whether the scripts printed anything."""
    start = _start_cmd if sys.platform == "win32" else _start_bash
    shell, printed = start(scripts, variables, os.path.dirname(report_file)), False
    for script in scripts:
        _report(report_file, file=script)
        output, status = _read_to_mark(shell)
        if status is None:
            sys.exit(f"It ended the shell, with exit code {shell.wait()}.\n{output}")
        # A script whose last line is like `[ -d x ] && export X=x` may end with status 1, and is not at fault.
        if status != "0" and (output or status != "1"):
            sys.exit(f"It ended with status {status}.\n{output}")
        printed = printed or bool(output)
    output, listed = _read_to_mark(shell)
    shell.wait()
    if listed is None:
        sys.exit(f"After it, Python could not be run.\n{output}")
    found = json.loads(listed).items()
    return {name: value for name, value in found if not name.startswith("LANGCODE_ACTIVATING_")}, printed


def _read_to_mark(shell: subprocess.Popen[bytes]) -> tuple[str, str | None]:
    """Return the end of what the shell prints before the next mark, and what follows that mark if there is one."""
    assert shell.stdout is not None
    output = mark = rest = b""
    while not mark and (line := shell.stdout.readline(_LINE_BYTES)):
        text, mark, rest = line.partition(_MARK.encode())
        output = (output + text)[-_QUOTED_BYTES:]
    return output.decode(errors="replace").strip(), rest.decode().strip() if mark else None


def _start_bash(scripts: list[str], variables: dict[str, str], folder: str) -> subprocess.Popen[bytes]:
    # A script's `set -e` must not end the next script, and its `set -x` must not echo the mark.
    reset = "{ langcode_status=$?; set +aeux; } 2>/dev/null"
    lines = [f'. {shlex.quote(script)}; {reset}; echo "{_MARK} $langcode_status"' for script in scripts]
    lines.append(shlex.join(["exec", sys.executable, "-I", "-S", "-c", _PRINT_VARIABLES]))
    # Many packages' scripts need bash, though their names end in ".sh".
    return _start([shutil.which("bash") or "/bin/sh"], "\n".join(lines), f"{folder}/activate.sh", variables)


def _start_cmd(scripts: list[str], variables: dict[str, str], folder: str) -> subprocess.Popen[bytes]:
    # The paths go in variables, since a batch file cannot hold every character that a path can.
    paths = {f"LANGCODE_ACTIVATING_{number}": script for number, script in enumerate(scripts)}
    reset_status = "@cmd /d /c exit 0"
    lines = [f'{reset_status}\n@call "%{name}%"\n@echo off\necho {_MARK} %errorlevel%' for name in paths]
    lines = ["@echo off", *lines, f'"%LANGCODE_ACTIVATING_PYTHON%" -I -S -c "{_PRINT_VARIABLES}"']
    variables = {**variables, **paths, "LANGCODE_ACTIVATING_PYTHON": sys.executable}
    return _start(["cmd.exe", "/d", "/c", "call"], "\n".join(lines), f"{folder}\\activate.bat", variables)


def _start(shell: list[str], program: str, path: str, variables: dict[str, str]) -> subprocess.Popen[bytes]:
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        print(program, file=file)
    return subprocess.Popen(
        [*shell, path],
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
