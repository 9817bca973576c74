import pytest

from langcode.jupyter.conformance import CAPABILITIES, ExecutorSuite


@pytest.fixture
def executor(jupyter):
    return jupyter


class TestSessions(ExecutorSuite):
    capabilities = CAPABILITIES
