"""Autograms: conversational agents that are written as Python, as a spreadsheet, or node by node.

An autogram is a graph of *nodes*. Each node has an action, such as chatting with the user or running a line
of Python, and *transitions* to the nodes that can follow it. A *turn* runs nodes up to the next chat node,
and then waits for the user.

From source to a reply:

1. `_reading.py` reads a file. A sheet has one node on each row, and `_compiler/` turns Python into nodes.
2. `_program/` checks the nodes, compiles their code and links their transitions.
3. `_autogram.py` has the public `Autogram` and `MemoryObject`, and `_config.py` has their settings.
4. `_conversation.py` runs each turn so that it either completes or changes nothing. `_runtime/` runs the
   turn's nodes.
5. `_memory/` saves and loads a conversation as JSON, and undoes a turn that failed.

`_graph_page.py` draws the graph as a web page.
"""

from langcode.autograms._autogram import Autogram, MemoryObject, visualize_autogram
from langcode.autograms._compiler.keywords import (
    debug_checkpoint,
    exec_node,
    function,
    global_function,
    local_function,
)
from langcode.autograms._config import AutogramConfig
from langcode.autograms._program.nodes import Node
from langcode.autograms._reading import read_autogram

__all__ = [
    "Autogram",
    "AutogramConfig",
    "MemoryObject",
    "Node",
    "debug_checkpoint",
    "exec_node",
    "function",
    "global_function",
    "local_function",
    "read_autogram",
    "visualize_autogram",
]
