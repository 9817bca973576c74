"""What a user is told when the machine forbids user namespaces."""

import pytest

from langcode.jupyter._backends.sandbox import advice
from tests.support.processes import run_host

UBUNTU = {"sys/kernel/apparmor_restrict_unprivileged_userns": "1", "self/attr/current": "unconfined"}
DOCKER = {"self/status": "NoNewPrivs:\t0\nSeccomp:\t2\n", "self/attr/current": "docker-default (enforce)"}
CURES = ("/etc/apparmor.d/bwrap", "Run the container with", "max_user_namespaces=10000")


@pytest.mark.parametrize(
    ("files", "cures"),
    [
        (UBUNTU, CURES[:1]),
        (DOCKER, CURES[1:2]),
        (UBUNTU | DOCKER, CURES[:2]),
        ({"sys/user/max_user_namespaces": "0", "self/status": "Seccomp:\t0"}, CURES[2:]),
    ],
)
def test_every_restriction_that_holds_gets_its_cure(files, cures, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(advice, "PROC", tmp_path)
    text = advice.advice_after_failure("/usr/bin/bwrap")
    assert tuple(cure for cure in CURES if cure in text) == cures


def test_a_filter_like_dockers_is_named(bubblewrap):
    output = run_host("""
        import errno, pyseccomp as s, langcode.errors
        rules, new_user = s.SyscallFilter(s.ALLOW), 0x10000000
        rules.add_rule(s.ERRNO(errno.EPERM), "clone", s.Arg(0, s.MASKED_EQ, new_user, new_user))
        rules.add_rule(s.ERRNO(errno.ENOSYS), "clone3")
        rules.load()
        try:
            Jupyter.local(sandbox=Sandbox())
        except langcode.errors.SandboxError as error:
            print(error)
    """)
    assert "runs under a seccomp filter" in output and "--security-opt seccomp=unconfined" in output
