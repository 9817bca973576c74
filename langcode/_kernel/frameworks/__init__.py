"""The kernel's side of the adapters for other agent frameworks, which are in `langcode.frontends`.

`steps.py` serves smolagents and DSPy, whose agents call their tools from code. `subprocesses.py` runs commands for
pydantic-ai and deepagents. Their files are handled by `_kernel/transfer/file_access.py`.
"""
