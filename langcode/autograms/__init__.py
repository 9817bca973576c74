"""Conversational agents as graphs, written as Python, node by node, or in a spreadsheet."""

from langcode.autograms._autogram import Autogram
from langcode.autograms._config import AutogramConfig
from langcode.autograms._memory import MemoryObject
from langcode.autograms._picture import visualize_autogram
from langcode.autograms._reading import read_autogram
from langcode.autograms._vocabulary import (
    debug_checkpoint,
    exec_node,
    function,
    global_function,
    local_function,
)

__all__ = [
    "Autogram",
    "AutogramConfig",
    "MemoryObject",
    "debug_checkpoint",
    "exec_node",
    "function",
    "global_function",
    "local_function",
    "read_autogram",
    "visualize_autogram",
]
