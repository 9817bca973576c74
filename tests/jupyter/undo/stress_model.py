"""What `stress.py` knows of a folder without langcode, and what it has cells and an outsider do there."""

import contextlib
import inspect
import os
import sqlite3
import subprocess

FILES = ["a.txt", "b.txt", "dir/c.txt", "dir/deep/d.txt", "other/e.txt"]
GIT = "git -c user.name=- -c user.email=- -c gc.auto=0"


def look():
    """The working folder as plain data. Kernels run this too, so it imports for itself."""
    import contextlib
    import os
    import sqlite3
    import zlib

    found = {}
    for parent, folders, files in os.walk("."):
        folders[:] = [name for name in folders if name not in ("outsider", "objects")]
        for path in (os.path.join(parent, name)[2:] for name in folders + files):
            if os.path.islink(path):
                found[path] = os.readlink(path)
            elif os.path.isdir(path):
                found[path] = "folder"
            elif path == "shop.db":
                with contextlib.closing(sqlite3.connect("file:shop.db?mode=ro", uri=True)) as db:
                    found[path] = str(db.execute("select * from t order by 1").fetchall())
            elif not path.startswith("shop.db-"):
                with open(path, "rb") as file:
                    data = file.read()
                content = data.decode() if path in FILES and len(data) < 99 else zlib.crc32(data)
                found[path] = f"{os.stat(path).st_mode:o} {content}"
    return found


PRELUDE = f"""
import contextlib, ctypes, json, os, shutil, sqlite3, subprocess
FILES = {FILES!r}
{inspect.getsource(look)}
def write(path, text, mode='w'):
    os.makedirs(os.path.dirname(path) or '.', exist_ok=True)
    with open(path, mode) as file: file.write(text)
def sh(command): subprocess.run(command, shell=True, capture_output=True)
def write_in_c(path, text):
    libc = ctypes.CDLL(None)
    descriptor = libc.creat(path.encode(), 0o644)
    libc.write(descriptor, text.encode(), len(text)); libc.close(descriptor)
def sql(statement, *values):
    with contextlib.closing(sqlite3.connect('shop.db')) as other, other: other.execute(statement, values)
def duck(statement):
    import duckdb
    with duckdb.connect('shop.duckdb') as other: other.execute(statement)
"""

ON_FILES = [
    "write({a!r}, {token!r})",
    "write({a!r}, {token!r}, 'a')",
    "write({a!r}, {token!r} * 9000)",
    "os.remove({a!r})",
    "os.replace({a!r}, {b!r})",
    "shutil.copy({a!r}, {b!r})",
    "os.chmod({a!r}, 0o600)",
    "os.truncate({a!r}, 1)",
    "sh('echo {token} > {a}')",
    "sh('sed -i s/e/E/ {a}; mv {b} {a}')",
    "write_in_c({a!r}, {token!r})",
]
ON_FOLDERS = ["shutil.rmtree('dir')", "sh('mv dir/deep other/')", "os.rename('other', 'dir/moved')"]
ELSEWHERE = [
    "write('new/{token}', 'x'); os.symlink('{token}', 'new/link-{token}')",
    "shutil.rmtree('new')",
    "sql('insert into t values (?)', {token!r})",
    "sql('delete from t')",
    "db.execute('insert into t values (?)', [{token!r}]); db.commit()",
    "db.execute('delete from t'); db.commit()",
    "duck('create or replace table t as select random()')",
    f"sh('{GIT} add a.txt; {GIT} commit --allow-empty -m {{token}}')",
    "sh('git branch -D work || git branch work')",
]


def operations(chance, count, token, avoiding=None):
    """Lines of a cell, none of which touches the path that it is `avoiding`."""
    lines, files = [], [path for path in FILES if path != avoiding]
    for number in range(count):
        kinds = chance.choices([ON_FILES, ELSEWHERE, ON_FOLDERS], [6, 3, 0 if avoiding else 1])[0]
        a, b = chance.sample(files, 2)
        line = chance.choice(kinds).format(a=a, b=b, token=f"{token}-{number}")
        lines.append(f"with contextlib.suppress(Exception): {line}")
    return "\n".join(lines)


def prepare():
    for path in FILES:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w") as file:
            file.write(f"the first {path}")
    os.mkdir("outsider")
    for path in ("shop.db", "outsider/own.db"):
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute("create table t (token)")
    subprocess.run(
        f"git init -q --template=; {GIT} add a.txt; {GIT} commit -qm Start", shell=True, check=True
    )


def save(path, text, *, by_renaming):
    """As editors do. Returns whether it worked, which it may not on a full disk or in a folder that has gone."""
    try:
        with open(draft := "outsider/draft" if by_renaming else path, "w") as file:
            file.write(text)
        if by_renaming:
            os.replace(draft, path)
    except OSError:
        return False
    return True
