"""Code that runs on the kernel's side: the supervisor, the kernel, and forking.

It runs in the user's interpreter (Python 3.9 or later), where langcode may be absent. So it imports only
the standard library, ipykernel with what that brings, and its own modules, by relative name.
"""
