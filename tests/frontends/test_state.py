"""`--state` loses no variable: not to a missing module, and not to another command."""

import subprocess

from tests.frontends.test_run import COMMAND, run  # noqa: F401

# ruff: noqa: F811


def test_a_variable_whose_module_is_missing_for_one_run_is_kept(run, tmp_path):
    (module := tmp_path / "shapes.py").write_text("class Square:\n    side = 3")
    first = "import shapes; square = shapes.Square(); lazy = (n for n in [])"
    assert run("--state", "s.state", "-c", first).returncode == 0
    module.rename(tmp_path / "away")
    second = run("--state", "s.state", "-c", "later = 1; lazy = (n for n in [])")
    assert "square could not be loaded" in second.stderr and "kept as s.kept-1.state" in second.stderr
    (tmp_path / "away").rename(module)
    assert run("--state", "s.kept-1.state", "-c", "square.side").stdout == "3\n"
    # A variable that was never in the file is no reason for another copy.
    assert run("--state", "s.state", "-c", "later").stdout == "1\n"
    assert sorted(path.name for path in tmp_path.glob("*.state*")) == ["s.kept-1.state", "s.state"]


def test_a_second_command_waits_for_the_first(run, tmp_path):
    def start(code):
        arguments = [*COMMAND, "--state", "s.state", "-c", code]
        return subprocess.Popen(
            arguments, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    wait = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
    with start(f"first = 1; print('begun', flush=True)\n{wait}") as first:
        first.stdout.readline()
        with start("first + 1") as second:
            said = second.stderr.readline()
            (tmp_path / "go").touch()
            assert "waiting for another command" in said
            assert second.stdout.read() == "2\n"
    assert (first.returncode, second.returncode) == (0, 0)
