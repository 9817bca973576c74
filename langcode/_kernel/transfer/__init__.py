"""The kernel's half of the workspace. It travels as source, when a session first needs it."""
