"""The inside of a sandbox: entering it, confining its first process, and the packages installed in it."""
