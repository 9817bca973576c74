"""Tests of a solution: reading their source, and running them in the solution's kernel."""

from langcode.agent.testing._running import TestReport, run_tests
from langcode.agent.testing._suite import Suite, parse_tests

__all__ = ["Suite", "TestReport", "parse_tests", "run_tests"]
