"""The MCP server that `langcode mcp` runs.

`tools.py` has the tools, as methods of `KernelTools`. There is one such object, with one session, for each client.
`running_cells.py` lets a cell go on after its call has answered, since clients give up on slow calls. `server.py` opens
the sessions and registers the tools with the MCP SDK. Over standard input there is one client. `http.py` serves many,
and checks their token and origin.

`descriptions.py` and `answers.py` keep what the server sends within the sizes that clients accept. `config.py` reads
the file of `--expose-config`.
"""
