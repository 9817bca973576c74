"""An autogram's graph: the nodes as their author wrote them, and the linked form that runs.

- `nodes.py` has `Node`, and the checks of single nodes and single jumps.
- `templates.py` fills in `$name` in instructions.
- `node_code.py` compiles the Python inside a node.
- `linking.py` has `Program`, which uses those three to turn each `Node` into a `LinkedNode`, and checks the
  graph as a whole.
"""
