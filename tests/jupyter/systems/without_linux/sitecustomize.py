"""With this folder on PYTHONPATH, Python starts without the calls that macOS lacks, and langcode without /proc."""

import sys
from importlib import import_module

LINUX_ONLY = {
    "resource": ["prlimit"],
    "os": [
        *("pidfd_open", "memfd_create", "eventfd", "pipe2", "setns", "unshare", "splice", "copy_file_range"),
        *(
            "sched_getaffinity",
            "sched_setaffinity",
            "posix_fadvise",
            "posix_fallocate",
            "fdatasync",
            "waitid",
        ),
        *("O_PATH", "O_NOATIME"),
    ],
    "signal": ["pidfd_send_signal", "sigwaitinfo", "sigtimedwait"],
    "select": ["epoll"],
    "socket": ["TCP_QUICKACK", "SO_PEERCRED"],
    "fcntl": ["F_SETPIPE_SZ", "F_GETPIPE_SZ"],
}


def remove_linux_calls(remove=delattr):
    for module, names in LINUX_ONLY.items():
        for name in names:
            if hasattr(import_module(module), name):
                remove(import_module(module), name)


def refuse_proc(event, arguments):
    """psutil stands in for each system's own way, so it may still read /proc."""
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith("/proc"):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.lstrip("_").startswith("langcode"):
            raise FileNotFoundError(2, "This system has no /proc", arguments[0])


if __name__ == "sitecustomize":
    remove_linux_calls()
    sys.addaudithook(refuse_proc)
