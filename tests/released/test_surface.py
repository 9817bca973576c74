"""Every name, argument, flag, route and MCP tool of each release is still there, and is called in the same way."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def broken_parameters(released, current):
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(current)}
    for place, (name, kind, default) in enumerate(released):
        if name not in now:
            yield f"lost the parameter {name}"
        elif kind in BY_POSITION and now[name][:2] != (place, kind):
            yield f"moved the parameter {name}"
        elif default is not None and now[name][2] != default:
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
    assert list(breaks(json.loads(release.read_text()), current)) == []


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
