"""Saves and loads a conversation as JSON, and undoes a turn that failed.

- `json_format.py` writes and reads the whole record, and checks that the program has not changed.
- `value_encoding.py` converts the variables' values to and from JSON, without pickle.
- `undo.py` records the same kinds of value before a turn, and puts them back if the turn fails.
"""
