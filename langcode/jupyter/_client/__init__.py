"""What users hold: sessions, pools, cell streams and checkpoints. The logic is in `session/`."""
