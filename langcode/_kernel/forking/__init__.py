"""Templates and exact checkpoints: processes that wait, and fork a kernel when asked."""
