"""pytest cases that check whether an executor behaves as langcode expects.

langcode's own backends pass the same cases. See `ExecutorSuite` for how to run them. This module needs the
`testing` extra.
"""

from langcode._support.clear_errors import needs_extra

with needs_extra("testing", "The conformance suite"):
    import pytest

# pytest shows the values in a failed `assert` only for modules that are registered before their import.
pytest.register_assert_rewrite(f"{__name__}._suite")

from langcode.jupyter.conformance._suite import CAPABILITIES, ExecutorSuite, needs  # noqa: E402

__all__ = ["CAPABILITIES", "ExecutorSuite", "needs"]
