"""Conversational agents as graphs, written as Python, node by node, or in a spreadsheet."""

from langcode.autograms._autogram import Autogram, MemoryObject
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
from langcode.autograms._visualize import visualize_autogram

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
