"""Tests that any executor can be run through, with pytest. langcode's own backends pass the same ones."""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("_cells", "_output", "_protocols")))

from langcode.jupyter.conformance._capabilities import CAPABILITIES, needs  # noqa: E402
from langcode.jupyter.conformance._suite import ExecutorSuite  # noqa: E402

__all__ = ["CAPABILITIES", "ExecutorSuite", "needs"]
