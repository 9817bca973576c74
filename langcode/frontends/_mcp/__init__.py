"""The server behind `langcode mcp`."""
