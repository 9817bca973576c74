"""Finds the interpreter for a local kernel, and chooses the environment variables that the kernel gets."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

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
_ACTIVATION_VARIABLES = re.compile(
    r"""
    CONDA_(PREFIX(_[0-9]+)?|STACKED_[0-9]+|SHLVL|DEFAULT_ENV|PROMPT_MODIFIER|BACKUP_.*) | __CONDA_SHLVL_.*
    | VIRTUAL_ENV(_PROMPT)? | _OLD_VIRTUAL_.* | PYTHONHOME
    """,
    re.VERBOSE,
)
"""The variables that say which environment is active, and how to leave it."""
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
        return _find_in_folder(path)
    if found := shutil.which(path) or shutil.which(f"{path}.exe"):
        return os.path.abspath(found)
    problem = "is not executable" if os.path.exists(path) else "does not exist"
    raise KernelError(f"{path!r} {problem}. env is a Python executable or a virtual environment's folder.")


def _find_in_folder(folder: str) -> str:
    """Return the interpreter of an environment, or of a project that keeps its environment in `.venv`, as uv does."""
    own = [shutil.which(os.path.join(folder, path)) for path in _PYTHON_PATHS]
    in_project = shutil.which(os.path.join(folder, ".venv", _PYTHON_PATHS[0]))
    found = [path for path in (next(filter(None, own), None), in_project) if path]
    if len(found) > 1:  # A sandboxed cell that can write the folder may have made either of them.
        raise KernelError(
            f"{folder} has two interpreters, {found[0]} and {found[1]}. Pass one of them as env."
        )
    if not found:
        is_uv_project = os.path.exists(os.path.join(folder, "uv.lock"))
        cure = " To make this project's environment, run `uv sync` there." if is_uv_project else ""
        raise KernelError(f"{folder} is not a virtual environment: it has no {_PYTHON_PATHS[0]}.{cure}")
    return os.path.abspath(found[0])


def kernel_environment(python: str, environ: Mapping[str, str], *, inherit: bool) -> dict[str, str]:
    """Return all of a kernel's environment variables.

    Args:
        python: An interpreter to put first on PATH, so that `!python` and `!pip` use the kernel's environment.
        environ: The user's variables, which override all others.
        inherit: Whether to pass on all of the host's variables, and not only the harmless ones.
    """
    environment = {
        name: os.environ[name] for name in os.environ if inherit or _HARMLESS_VARIABLES.fullmatch(name)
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
    if python != sys.executable:
        _leave_host_environments(environment, conda_prefix(python))
    _enter_environment(environment, python)
    return _with_absolute_import_path(environment) | check_environ(environ)


def conda_prefix(python: str) -> str | None:
    """Return the folder of the conda environment that the interpreter belongs to, or None."""
    # A virtual environment is never one, even if its Python is a link into one. Nor do conda's files make it one: if
    # it is in a sandbox's working folder, a cell may have put them there.
    if _venv_prefix(python):
        return None
    for path in (python, os.path.realpath(python)) if os.path.islink(python) else (python,):
        folder = os.path.dirname(path)
        prefix = os.path.dirname(folder) if os.path.basename(folder) == "bin" else folder
        if os.path.isdir(os.path.join(prefix, "conda-meta")):
            return prefix
    return None


def _venv_prefix(python: str) -> str | None:
    prefix = os.path.dirname(os.path.dirname(python))
    return prefix if os.path.exists(os.path.join(prefix, "pyvenv.cfg")) else None


def _leave_host_environments(environment: dict[str, str], new_conda: str | None) -> None:
    """Take out what the host's own virtual environment and conda environment have put in.

    As in a shell, the programs of the host's conda environment stay on PATH unless another conda environment,
    `new_conda`, takes its place.
    """
    venv, conda = environment.get("VIRTUAL_ENV"), environment.get("CONDA_PREFIX")
    for name in list(filter(_ACTIVATION_VARIABLES.fullmatch, environment)):
        del environment[name]
    if venv and "PATH" in environment:
        programs = os.path.join(venv, os.path.dirname(_PYTHON_PATHS[0]))
        _remove_entries(environment, "PATH", lambda entry: Path(entry) == Path(programs))
    if conda and new_conda and Path(conda) != Path(new_conda):
        # The base environment's folder also holds the other environments, and conda's own program.
        kept = (os.path.join(conda, "envs"), os.path.join(conda, "condabin"))

        def is_the_hosts(entry: str) -> bool:
            return Path(entry).is_relative_to(conda) and not any(map(Path(entry).is_relative_to, kept))

        for name in environment.keys() - {"CONDA_EXE", "CONDA_PYTHON_EXE"}:
            _remove_entries(environment, name, is_the_hosts)


def _remove_entries(environment: dict[str, str], name: str, is_unwanted: Callable[[str], bool]) -> None:
    """Remove paths from a variable that lists them as PATH does. Remove the variable if none is left."""
    if kept := [entry for entry in environment[name].split(os.pathsep) if not is_unwanted(entry)]:
        environment[name] = os.pathsep.join(kept)
    else:
        del environment[name]


def _enter_environment(environment: dict[str, str], python: str) -> None:
    """Set PATH, and the variables that name the interpreter's virtual environment or conda environment."""
    folders = [os.path.dirname(python)]
    environment.pop("VIRTUAL_ENV", None)
    if prefix := conda_prefix(python):
        if os.path.basename(os.path.dirname(prefix)) == "envs":
            name = os.path.basename(prefix)
        else:
            name = "base" if os.path.isdir(os.path.join(prefix, "condabin")) else prefix
        environment.update(
            CONDA_PREFIX=prefix, CONDA_DEFAULT_ENV=name, CONDA_SHLVL="1", CONDA_PROMPT_MODIFIER=f"({name}) "
        )
        folders = _conda_program_folders(prefix)
    elif prefix := _venv_prefix(python):
        environment["VIRTUAL_ENV"] = prefix
    elif sys.platform == "win32":
        folders += filter(os.path.isdir, [os.path.join(folders[0], "Scripts")])
    environment["PATH"] = os.pathsep.join([*folders, environment.get("PATH", os.defpath)])


def _conda_program_folders(prefix: str) -> list[str]:
    """Return the folders that conda puts on PATH. Windows also finds the environment's DLLs there."""
    if not os.path.exists(os.path.join(prefix, "python.exe")):
        return [os.path.join(prefix, "bin")]
    library = Path(prefix, "Library")
    msys2 = [name for name in ("ucrt64", "clang64", "mingw64", "clangarm64") if (library / name).is_dir()]
    in_library = [str(library / name / "bin") for name in (*msys2[:1], "mingw-w64", "usr", "")]
    return [prefix, *in_library, os.path.join(prefix, "Scripts"), os.path.join(prefix, "bin")]


def _with_absolute_import_path(variables: dict[str, str]) -> dict[str, str]:
    """The entries of PYTHONPATH are relative to the host's folder, but a template starts in another folder."""
    if not variables.get("PYTHONPATH"):
        return variables
    entries = variables["PYTHONPATH"].split(os.pathsep)
    return variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, entries))}


def check_environ(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the user's variables as a kernel gets them, with upper-case names on Windows. Raises `UsageError`."""
    if not isinstance(environ, Mapping):
        raise UsageError(f"environ must be a mapping of names to strings, not {type(environ).__name__}.")
    for name, value in environ.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^=\0]+", name):
            raise UsageError(f"{name!r} cannot be the name of an environment variable.")
        if not isinstance(value, str | os.PathLike) or "\0" in str(value):
            raise UsageError(f"environ[{name!r}] must be a string without NUL characters.")
    fold_case = str.upper if sys.platform == "win32" else str
    return _with_absolute_import_path({fold_case(name): os.fspath(value) for name, value in environ.items()})
