"""The kernel's side of running on Windows and macOS."""
