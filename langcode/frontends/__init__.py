"""The ways to use langcode other than calling its Python classes. Each is built on the public API alone.

- `_cli/` is the `langcode` command.
- `_notebook/` has the magics `%%ask` and `%%isolated`.
- `_mcp/` is the MCP server, and `web/` is the web app.
- `openai`, `smolagents`, `dspy`, `pydantic_ai` and `deepagents` each let that library's agents run code in a session.

`_code_tool.py` defines the `run_code` tool that the MCP server and the adapters offer to a model. `_steps.py` runs an
adapter's cells, and can undo one that fails. `_saved_state.py` keeps variables in a file between runs.
"""
