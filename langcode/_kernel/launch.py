"""Runs a function of this package as a program, in an interpreter that may not have langcode.

    python launch.py forking.boot.main ARGUMENT...

The package is imported under the name `_langcode`, so it cannot clash with a langcode that a cell imports. The host
builds these command lines with `launch_arguments`, in `jupyter/_backends/local/process.py`.
"""

import os
import sys
from importlib import import_module
from types import ModuleType

if __name__ == "__main__":
    folder = os.path.dirname(os.path.abspath(__file__))
    # Python has put this folder on the path, where its modules would hide the user's modules of the same names.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)]
    package = sys.modules["_langcode"] = ModuleType("_langcode")
    package.__path__ = [folder]
    # IPython replaces `__main__`. Without another reference, this module could lose its globals while it runs.
    sys.modules["_langcode.launch"] = sys.modules["__main__"]
    module, _, function = sys.argv[1].rpartition(".")
    getattr(import_module(f"_langcode.{module}"), function)(*sys.argv[2:])
