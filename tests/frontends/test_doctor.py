import importlib.metadata
import json
import os
import re
import subprocess
import sys

from langcode.frontends._cli import doctor
from tests.support.processes import make_environment


def run(*arguments, **environment):
    command = [sys.executable, "-m", "langcode", "doctor", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_everything_is_tried_and_a_missing_bubblewrap_gets_its_cure(tmp_path):
    done = run("--json", PATH=str(tmp_path))
    findings = {finding["name"]: finding for finding in map(json.loads, done.stdout.splitlines())}
    assert (done.returncode, done.stderr) == (0, "")
    tried = [
        "local kernels",
        "timeouts",
        "exact checkpoints",
        "checkpoints by copy",
        "no orphans",
        "memory limits",
    ]
    assert [findings[name]["works"] for name in tried] == [True] * 6
    assert findings["sandboxes"]["works"] is False
    assert "install bubblewrap" in findings["sandboxes"]["detail"]


def test_an_interpreter_without_ipykernel_and_a_bad_url_get_their_cures(tmp_path):
    make_environment(tmp_path / "bare", with_packages=False)
    done = run("--env", str(tmp_path / "bare"), "--url", "not a url")
    assert done.returncode == 2
    assert [line[:18] for line in done.stdout.splitlines() if "kernels  " in line] == [
        "NO  local kernels ",
        "NO  remote kernels",
    ]
    assert re.search("pip .*bare.* ipykernel", done.stdout)
    assert "timeouts" not in done.stdout


def test_missing_extras_are_no_fault_but_a_missing_dependency_is(monkeypatch):
    requires = ["anyio>=4", "pytest>=8; extra == 'had'", "not-installed>=1; extra == 'lacked'"]
    requires.append("for-another-system; sys_platform == 'aix'")
    monkeypatch.setattr(importlib.metadata, "requires", lambda name: requires)
    had, lacked = doctor.examine_packages()
    assert (had.works, had.detail) == (True, "had")
    assert (lacked.works, lacked.detail, "[lacked]" in lacked.cure) == (None, "Not installed: lacked.", True)
    requires.append("needed>=1")
    fault = next(doctor.examine_packages())
    assert (fault.works, fault.detail) == (False, "Not installed: needed.")


def test_a_model_is_at_fault_only_if_one_was_asked_for(monkeypatch):
    for name in ("LANGCODE_MODEL", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    assert next(doctor.examine_model()).works is None
    monkeypatch.setenv("LANGCODE_MODEL", "gpt-6-luna")
    assert next(doctor.examine_model()).works is False
