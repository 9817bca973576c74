"""A real PostgreSQL server for a test."""

import contextlib
import glob
import os
import pathlib
import shutil
import socket
import subprocess
import tempfile

import pytest


@contextlib.contextmanager
def postgresql_server():
    """Gives the port of a new server on loopback. Its superuser `test` needs no password, and other users do."""
    programs = sorted(glob.glob("/usr/lib/postgresql/*/bin/pg_ctl")) or [shutil.which("pg_ctl")]
    if programs[-1] is None:
        pytest.skip("PostgreSQL is not installed")
    user = "nobody" if os.getuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def control(*arguments):
            command = [programs[-1], "-s", "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder)

        control("init", "-o", "-A trust -U test -E UTF8 --no-sync")
        rules = "host all test 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        pathlib.Path(folder, "data", "pg_hba.conf").write_text(rules)
        control("start", "-l", f"{folder}/log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        try:
            yield port
        finally:
            control("stop", "-m", "immediate")
