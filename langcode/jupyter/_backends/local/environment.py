"""Finds the interpreter for a local kernel, and chooses the environment variables that the kernel gets."""

import os
import re
import shutil
import sys
from collections.abc import Mapping

from langcode.errors import KernelError, UsageError

_HARMLESS_VARIABLES = re.compile(
    r"""
    PATH | (DY)?LD_LIBRARY_PATH | TMPDIR | XDG_(CACHE|CONFIG|DATA|STATE)_HOME | JAVA_HOME
    | HOME | USER | LOGNAME | SHELL
    | LANG | LANGUAGE | LC_[A-Z]+ | TZ | TZDIR
    | SSL_CERT_(FILE|DIR) | (REQUESTS|CURL)_CA_BUNDLE | PIP_CERT | NODE_EXTRA_CA_CERTS
    | (?i: (https?|ftp|all|no)_proxy )
    | PYTHON(?!STARTUP|INSPECT)[A-Z0-9]+ | VIRTUAL_ENV | CONDA_PREFIX | PYENV_(ROOT|VERSION) | MPLCONFIGDIR
    | CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|HOME|PATH|MODULE_LOADING) | (NVIDIA|HIP|ROCR)_VISIBLE_DEVICES
    | [A-Z]+_(NUM|MAX|MAXIMUM)_THREADS | OMP_(PLACES|PROC_BIND|WAIT_POLICY) | OPENBLAS_(CORETYPE|L2_SIZE)
    | DYLD_FALLBACK_LIBRARY_PATH | DEVELOPER_DIR | SDKROOT
    | SYSTEM(ROOT|DRIVE) | WINDIR | COMSPEC | PATHEXT | TE?MP | OS | COMPUTERNAME | PSMODULEPATH
    | USER(NAME|DOMAIN|PROFILE) | HOME(DRIVE|PATH) | (LOCAL)?APPDATA | ALLUSERSPROFILE | PUBLIC
    | (COMMON)?PROGRAM(DATA|FILES|FILES\(X86\)|W6432) | NUMBER_OF_PROCESSORS | PROCESSOR_(ARCHITECTURE|IDENTIFIER)
    """,
    re.VERBOSE,
)
"""The host's variables that a kernel gets by default. Any other variable may hold a secret."""
_PYTHON_PATHS = (r"Scripts\python.exe", "python.exe") if sys.platform == "win32" else ("bin/python",)
"""Where to look for the interpreter inside a virtual environment. On Windows, conda puts it at the top."""
_CREDENTIALS = re.compile(r"^(\w+://)?.*@")
"""The start of a proxy's URL, up to the end of its user name and password."""


def find_python(env: str | os.PathLike[str] | None) -> str:
    """Return the path of the interpreter that `env` names. Raises `KernelError` if there is none.

    Symbolic links are not resolved. A virtual environment's Python is a link to the system's, and running the
    link's target would lose the environment's packages.
    """
    if env is None:
        return sys.executable
    if not isinstance(env, str | os.PathLike):
        raise UsageError(
            f"env is a Python executable or a virtual environment's folder, not {type(env).__name__}. "
            "Environment variables go in environ=."
        )
    path = os.path.expanduser(env)
    if os.path.isdir(path):
        for relative_path in _PYTHON_PATHS:
            if found := shutil.which(os.path.join(path, relative_path)):
                return os.path.abspath(found)
        raise KernelError(f"{path} is not a virtual environment: it has no {_PYTHON_PATHS[0]}.")
    if found := shutil.which(path) or shutil.which(f"{path}.exe"):
        return os.path.abspath(found)
    problem = "is not executable" if os.path.exists(path) else "does not exist"
    raise KernelError(f"{path!r} {problem}. env is a Python executable or a virtual environment's folder.")


def kernel_environment(python: str | None, environ: Mapping[str, str], *, inherit: bool) -> dict[str, str]:
    """Return all of a kernel's environment variables.

    Args:
        python: An interpreter to put first on PATH, so that `!python` and `!pip` use the kernel's environment.
        environ: The user's variables, which override all others.
        inherit: Whether to pass on all of the host's variables, and not only the harmless ones.
    """
    environment = {
        name: value for name, value in os.environ.items() if inherit or _HARMLESS_VARIABLES.fullmatch(name)
    }
    for name, value in environment.items():
        if not inherit and name.lower().endswith("_proxy"):
            environment[name] = _CREDENTIALS.sub(r"\1", value)
    # With this variable set, ipykernel does not capture the output of subprocesses.
    environment.pop("PYTEST_CURRENT_TEST", None)
    # If the host itself runs in a notebook, this names the host's parent, and not the kernel's.
    environment.pop("JPY_PARENT_PID", None)
    # Output from C code in the kernel, and from Python subprocesses, then appears at once.
    environment["PYTHONUNBUFFERED"] = "1"
    if sys.platform == "win32":
        # `open()` and subprocesses then use UTF-8, as they do on other systems.
        environment.setdefault("PYTHONUTF8", "1")
    if python is not None:
        folder = os.path.dirname(python)
        folders = [folder]
        if sys.platform == "win32":
            folders += filter(os.path.isdir, [rf"{folder}\Scripts", rf"{folder}\Library\bin"])
        environment["PATH"] = os.pathsep.join([*folders, environment.get("PATH", os.defpath)])
        environment.pop("VIRTUAL_ENV", None)
        if os.path.exists(os.path.join(folder, os.pardir, "pyvenv.cfg")):
            environment["VIRTUAL_ENV"] = os.path.dirname(folder)
    environment |= _check_environ(environ)
    if environment.get("PYTHONPATH"):
        # The entries are relative to the host's folder, but a template starts in another folder.
        entries = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries))
    return environment


def _check_environ(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the user's variables as strings, with upper-case names on Windows. Raises `UsageError`."""
    if not isinstance(environ, Mapping):
        raise UsageError(f"environ must be a mapping of names to strings, not {type(environ).__name__}.")
    for name, value in environ.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^=\0]+", name):
            raise UsageError(f"{name!r} cannot be the name of an environment variable.")
        if not isinstance(value, str | os.PathLike) or "\0" in str(value):
            raise UsageError(f"environ[{name!r}] must be a string without NUL characters.")
    fold_case = str.upper if sys.platform == "win32" else str
    return {fold_case(name): os.fspath(value) for name, value in environ.items()}
