"""Compiles an autogram's Python source into a list of nodes.

A conversation can pause at any chat node and be saved there, which a running Python function cannot. So
loops, branches and calls become nodes and transitions, and Python itself runs only the pieces between them.

- `statements.py` is the entry point. It compiles functions, branches, loops, `try`, `with` and `match`.
- `expressions.py` splits an expression that contains an `exec_node` or a call of an autogram function.
- `builder.py` collects the nodes from both, names them and joins their transitions.
- `keywords.py` has stubs of `exec_node` and the decorators, for editors to import.

Saved memories hold the names and hashes of compiled nodes. If the compiler's output for a program changes,
that program's saved memories no longer load.
"""
