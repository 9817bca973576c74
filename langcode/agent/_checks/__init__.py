"""The checks: everything that decides whether a program has failed, or whether its result is doubtful.

`checklist.py` turns the caller's `checks=` into a list, and runs that list on an attempt. The checks reach the
kernel through `context.py`, and never run the program on the host.

- `doubts.py` has the checks that only warn, such as the one for lost data.
- `returns.py` reads and validates the value that `returns=` asks for.
- `suite.py` splits the source of `tests=` into single tests, and `running_tests.py` runs them.
- `grading.py` offers the same checks for code that no model wrote.
"""
