"""Whatever each release's manual shows is still there, and is called in the same way."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released.manual import Manual

FOLDER = Path(__file__).parent
CHANGELOG = (FOLDER.parents[1] / "CHANGELOG.md").read_text("utf-8")
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def is_announced(name, default):
    """A default may change if the changelog gives the upgrade step."""
    return f"`{name}` now defaults to `{default}`" in CHANGELOG


def broken_parameters(released, current):
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(current)}
    for place, (name, kind, default) in enumerate(released):
        if name not in now:
            yield f"lost the parameter {name}"
        elif kind in BY_POSITION and now[name][:2] != (place, kind):
            yield f"moved the parameter {name}"
        elif default not in (None, now[name][2]) and not is_announced(name, now[name][2]):
            yield f"changed the default of {name}"
    known = {name for name, _, _ in released}
    for name, kind, default in current:
        if name not in known and default is None and not kind.startswith("VAR_"):
            yield f"requires the new parameter {name}"


def breaks(released, current):
    for path, entry in released.items():
        now = current.get(path)
        if now is None:
            yield f"{path} is gone"
            continue
        if entry.get("async", False) != now.get("async", False):
            yield f"{path} changed between sync and async"
        if now.get("required") and not entry.get("required"):
            yield f"{path} became required"
        for base in set(entry.get("bases", ())) - set(now.get("bases", ())):
            yield f"{path} is no longer a {base}"
        if "parameters" in entry:
            for fault in broken_parameters(entry["parameters"], now.get("parameters", ())):
                yield f"{path} {fault}"
    for path, now in current.items():
        if now.get("required") and path not in released and path.rpartition(" ")[0] in released:
            yield f"{path} is new and required"


@pytest.fixture(scope="module")
def current():
    command = [sys.executable, "-m", "tests.released.surface"]
    return json.loads(
        subprocess.run(command, cwd=FOLDER.parents[1], stdout=subprocess.PIPE, check=True).stdout
    )


@pytest.mark.parametrize("release", sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_programs_written_against_a_release_keep_working(release, current):
    absent = tuple(f"{module}." for module, entry in current.items() if entry.get("not_installed"))
    released = json.loads(release.read_text())
    released = {path: entry for path, entry in released.items() if not path.startswith(absent)}
    assert list(breaks(released, current)) == []


def test_each_kind_of_break_is_noticed():
    def function(*parameters):
        return {"async": False, "parameters": [[name, BY_POSITION[1], value] for name, value in parameters]}

    released = {"f": function(("a", None), ("b", "1"), ("c", "2")), "g": {}, "$ run": {}}
    current = {
        "f": function(("a", None), ("b", "2"), ("d", None)),
        "$ run": {},
        "$ run -x": {"required": True},
    }
    assert list(breaks(released, current)) == [
        "f changed the default of b",
        "f lost the parameter c",
        "f requires the new parameter d",
        "g is gone",
        "$ run -x is new and required",
    ]


def test_a_release_promises_only_what_its_manual_shows():
    constructor = {"async": False, "parameters": []}
    shown = {
        "$ langcode run --json": {},
        "DELETE /sessions/{}/checkpoints/{}": {},
        "mcp run_code code": {"required": True},
        "langcode.jupyter.Limits": constructor,
        "langcode.jupyter.Jupyter.run_cell": {},
    }
    hidden = {"$ langcode run --json-lines": {}, "langcode.agent.ModelText.model_config": {}}
    manual = Manual("Pass `--json` or `Limits()`, or send `DELETE /checkpoints/{n}`. You get an `Attempt`.")
    promised = manual.promises(shown | hidden | {"langcode.agent.Attempt": constructor})
    assert promised == shown | {"langcode.agent.Attempt": {}}
