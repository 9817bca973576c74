"""Which interpreter a local kernel runs on, and what it sees of the host's environment."""

import os
import re
import shutil
import sys
from collections.abc import Mapping

from langcode.errors import KernelError, UsageError

_ALLOWED = re.compile(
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
_PLACES = (r"Scripts\python.exe", "python.exe") if sys.platform == "win32" else ("bin/python",)
"""Where an environment has its interpreter. conda puts it at the top on Windows."""
_CREDENTIALS = re.compile(r"^(\w+://)?.*@")


def find_python(env: str | os.PathLike[str] | None) -> str:
    """Return the path of the interpreter that `env` names. Raises `KernelError` if there is none.

    Links are not followed: a virtual environment's Python is a link to one outside it.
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
        for place in _PLACES:
            if found := shutil.which(os.path.join(path, place)):
                return os.path.abspath(found)
        raise KernelError(f"{path} is not a virtual environment: it has no {_PLACES[0]}.")
    if found := shutil.which(path) or shutil.which(f"{path}.exe"):
        return os.path.abspath(found)
    problem = "is not executable" if os.path.exists(path) else "does not exist"
    raise KernelError(f"{path!r} {problem}. env is a Python executable or a virtual environment's folder.")


def kernel_environment(python: str | None, environ: Mapping[str, str], *, inherit: bool) -> dict[str, str]:
    """Return a kernel's variables: the host's harmless ones, or all with `inherit`, and then `environ`."""
    environment = {name: value for name, value in os.environ.items() if inherit or _ALLOWED.fullmatch(name)}
    for name, value in environment.items():
        if not inherit and name.lower().endswith("_proxy"):
            environment[name] = _CREDENTIALS.sub(r"\1", value)
    environment.pop("PYTEST_CURRENT_TEST", None)  # It makes ipykernel stop capturing subprocesses.
    environment.pop("JPY_PARENT_PID", None)  # A host in a notebook has one, which is not the kernel's parent.
    environment["PYTHONUNBUFFERED"] = "1"  # For C's stdio in the kernel, and for Python subprocesses.
    if sys.platform == "win32":
        environment.setdefault(
            "PYTHONUTF8", "1"
        )  # So that `open()` and subprocesses use UTF-8, as elsewhere.
    if python is not None:  # So that `!python` and `!pip` mean the kernel's own.
        folder = os.path.dirname(python)
        folders = [folder]
        if sys.platform == "win32":
            folders += filter(os.path.isdir, [rf"{folder}\Scripts", rf"{folder}\Library\bin"])
        environment["PATH"] = os.pathsep.join([*folders, environment.get("PATH", os.defpath)])
        environment.pop("VIRTUAL_ENV", None)
        if os.path.exists(os.path.join(folder, os.pardir, "pyvenv.cfg")):
            environment["VIRTUAL_ENV"] = os.path.dirname(folder)
    environment |= _checked(environ)
    if environment.get("PYTHONPATH"):  # A template does not start in the host's folder.
        entries = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries))
    return environment


def _checked(environ: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(environ, Mapping):
        raise UsageError(f"environ must be a mapping of names to strings, not {type(environ).__name__}.")
    for name, value in environ.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^=\0]+", name):
            raise UsageError(f"{name!r} cannot be the name of an environment variable.")
        if not isinstance(value, str | os.PathLike) or "\0" in str(value):
            raise UsageError(f"environ[{name!r}] must be a string without NUL characters.")
    fold_case = str.upper if sys.platform == "win32" else str
    return {fold_case(name): os.fspath(value) for name, value in environ.items()}
