"""The objects that users hold: sessions, cell streams, checkpoints, previews and pools.

They run in the caller's thread or task, check arguments, and hand the work to `_session/` on the core loop. Start
with `sessions.py`, which has `Jupyter` and `AsyncJupyter`.
"""
