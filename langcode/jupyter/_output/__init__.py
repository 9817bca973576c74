"""Turns a kernel's messages into the events and the result that a caller gets.

Every backend's messages take the same path, on which there is no I/O:

1. `fold.py` is fed one cell's messages in order. It makes an `ExecutionEvent` of each piece of output, and an
   `ExecutionResult` when the cell ends. Both classes are in `events.py`.
2. For a display, `bundles.py` picks the text that a model should read, and `charts.py` reads the data of any
   charts and tables.
3. `visible.py` keeps what a notebook would show at the end, after progress bars, `clear_output` and updates have
   had their effect. That becomes the result's `text` and `images`.
4. `buffer.py` keeps the result's `events` within a budget of memory.

Showing output to a person comes later, and is optional. `inert.py` removes scripts from it, and `events.py`
lays it out as a notebook does. `jupyter/display.py` is the public module for both.
"""
