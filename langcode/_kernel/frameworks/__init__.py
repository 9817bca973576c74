"""The kernel's side of the adapters for other agent frameworks, which are in `langcode.frontends`.

`steps.py` serves smolagents and DSPy, whose agents call their tools from code. `system.py` runs shell commands, and
reads and writes files, for pydantic-ai and deepagents.
"""
