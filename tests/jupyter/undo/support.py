import os
import stat
import sys
from pathlib import Path

import pytest

NO_FORK = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="It uses a POSIX shell, modes or links.")


def run(jupyter, code):
    result = jupyter.run_cell(code, timeout=60_000)
    assert not result.error, result.text
    return result.text.strip()


def listing(folder):
    """All that there is to know of a folder, found without langcode."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            mode = path.lstat().st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
            found[path.relative_to(folder).as_posix()] = (mode, content)
    return found


def meanwhile(jupyter, action):
    """Cells can call `meanwhile()`, and the host does something before they go on."""
    jupyter.expose(lambda: action() and None, "meanwhile", read_only=True)
