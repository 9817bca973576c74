"""The protocols of chat pages: the AI SDK's UI message stream (`ai_sdk.py`), and AG-UI (`ag_ui.py`).

`translator.py` follows a question's events, and works out what a page should show: prose, cells and warnings. Each
protocol's module only words that. `outputs.py` keeps a cell's output in the form that a page gets.

The routes (`_api/chats.py`) hand a person's message to `messages.py`, which takes the session back if the message
replaces an earlier one, and starts the question. `turns.py` has what a session remembers of its messages, and
`attendance.py` ties a running answer to the page that reads it and approves its cells.
"""
