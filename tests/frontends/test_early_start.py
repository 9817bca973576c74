"""`langcode run` starts its template before it imports the rest of langcode."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has templates")


@pytest.fixture
def run(tmp_path_factory):
    """Run the command, and afterwards check that it has left no temporary files."""
    temporary = tmp_path_factory.mktemp("t")

    def run(*arguments, **variables):
        command = [sys.executable, "-m", "langcode", "run", *arguments]
        environment = os.environ | {"TMPDIR": str(temporary), **variables}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=110)

    yield run
    assert eventually(lambda: not os.listdir(temporary))


def test_the_session_uses_the_early_template_which_has_none_of_the_hosts_secrets(run):
    # Any other template would be started without JAVA_HOME, since its imports do not read that.
    done = run("-c", "print(open('/proc/self/environ').read())", JAVA_HOME="/java", API_TOKEN="secret")
    assert "JAVA_HOME=/java" in done.stdout and "API_TOKEN" not in done.stdout
    assert (done.returncode, done.stderr) == (0, "")


def test_a_template_that_crashes_is_explained(run, tmp_path):
    (tmp_path / "ipykernel.py").write_text("raise SystemExit('a broken ipykernel')")
    done = run("-c", "1", PYTHONPATH=str(tmp_path))
    assert done.returncode == 2 and "a broken ipykernel" in done.stderr


def test_a_template_that_no_session_takes_goes_with_the_command(run):
    assert run("absent.py").returncode == 2
