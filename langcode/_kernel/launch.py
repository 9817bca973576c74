"""Runs a module of this folder as a program, without langcode: `python launch.py MODULE ARGUMENT...`."""

import os
import sys
from importlib import import_module
from types import ModuleType

if __name__ == "__main__":
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)]
    package = sys.modules["_langcode"] = ModuleType("_langcode")
    package.__path__ = [folder]
    # IPython replaces `__main__`, and a module that is dropped may lose its globals.
    sys.modules["_langcode.launch"] = sys.modules["__main__"]
    import_module(f"_langcode.{sys.argv[1]}").main(*sys.argv[2:])
