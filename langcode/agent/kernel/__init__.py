"""Code that is sent to the kernel as source. It may use only the standard library.

Each module has a function `main(user_ns, ...)`, whose value travels back as JSON.
"""
