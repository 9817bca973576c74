"""Running the tests of a program in the kernel. `agent/_checks/running_tests.py` is the host's side.

The host calls the functions in `steps.py`, one for each test, so that each test has its own timeout. The tests
run in a namespace of their own (`scope.py`). Top-level asserts run directly. Test functions and classes run
through pytest if the kernel has it (`pytest_session.py`), and otherwise with the standard library
(`without_pytest.py`). `outcomes.py` turns whatever a test raised into its result.
"""
