"""The install commands in error messages. Each is run, on a wheel in a local folder."""

import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
import zipfile

import pytest

from langcode._support.install_advice import advise_extra, advise_ipykernel
from tests.support.processes import make_environment

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="The commands are run in a POSIX shell.")


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Run the command in a piece of advice, where the only package to be had is an empty one called ipykernel."""
    wheels, info = tmp_path / "wheels", "ipykernel-1.0.dist-info"
    wheels.mkdir()
    with zipfile.ZipFile(wheels / "ipykernel-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("ipykernel.py", "")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: ipykernel\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    (tmp_path / "uv.toml").write_text(f"no-index = true\nno-cache = true\nfind-links = ['{wheels}']")
    pip = {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": str(wheels)}
    variables = {"PATH": os.environ["PATH"], "UV_CONFIG_FILE": str(tmp_path / "uv.toml"), **pip}

    def follow(advice):
        subprocess.run(advice.partition("run: ")[2], shell=True, check=True, cwd=tmp_path, env=variables)

    return follow


@pytest.mark.parametrize(
    "installer",
    [
        "uv",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("its own pip", "the host's pip", "ensurepip")
        ),
    ],
)
def test_an_environment_is_given_an_installer_that_is_there(installer, follow, tmp_path, monkeypatch):
    site = make_environment(tmp_path / "it's bare", with_packages=False)
    python, own = str(tmp_path / "it's bare/bin/python"), pytest.importorskip("pip").__path__[0]
    uv = pytest.importorskip("uv").find_uv_bin() if installer == "uv" else None
    monkeypatch.setattr("langcode._support.install_advice._find_uv", lambda: uv)
    if installer == "its own pip":
        (site / "pip").symlink_to(own)
    elif installer == "ensurepip":
        pytest.importorskip("ensurepip")
        monkeypatch.setitem(sys.modules, "pip", None)
    advice = advise_ipykernel(python)
    follow(advice)
    assert (site / "ipykernel.py").exists()
    assert (
        (site / "pip").exists() == (f"{shlex.quote(python)} -m pip" in advice) == (installer == "its own pip")
    )


def test_a_uv_project_keeps_the_package_at_its_next_sync(follow, tmp_path):
    sync = f"run: {shlex.quote(pytest.importorskip('uv').find_uv_bin())} sync --project project"
    site = make_environment(tmp_path / "project/.venv", with_packages=False)
    (tmp_path / "project/pyproject.toml").write_text("[project]\nname = 'project'\nversion = '1'")
    follow(sync)
    follow(advise_ipykernel(str(tmp_path / "project/.venv/bin/python")))
    follow(sync)
    assert (site / "ipykernel.py").exists()


def test_a_system_python_is_given_a_virtual_environment(follow, tmp_path):
    (tmp_path / "system/lib/python3").mkdir(parents=True)
    (tmp_path / "system/lib/python3/EXTERNALLY-MANAGED").touch()
    (python := tmp_path / "system/bin/python3").parent.mkdir()
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"')
    python.chmod(0o755)
    follow(advise_ipykernel(str(python)))
    assert list(tmp_path.glob("langcode-env/lib/*/site-packages/ipykernel.py"))


@pytest.mark.parametrize(
    ("origin", "ending"),
    [
        ({"url": "file:///", "dir_info": {"editable": True}}, " --editable '/[web]'"),
        ({"url": "file:///no/longer/there", "dir_info": {}}, " '.[web]'"),
        (
            {"url": "https://example.com/x", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            " 'langcode[web] @ git+https://example.com/x@abc'",
        ),
    ],
)
def test_an_extra_comes_from_where_langcode_came_from(origin, ending, tmp_path, monkeypatch):
    (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(
        importlib.metadata, "distribution", lambda _: importlib.metadata.Distribution.at(tmp_path)
    )
    assert advise_extra("web").endswith(ending)
