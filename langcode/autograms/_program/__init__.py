"""The graph of nodes: what an author writes, and its checked and linked form."""
