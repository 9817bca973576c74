"""A session on the core loop: its queue, its cells, and what carries over from one kernel to the next."""
