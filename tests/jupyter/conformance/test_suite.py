import sys

import pytest

from langcode.jupyter.conformance import CAPABILITIES, ExecutorSuite


@pytest.fixture
def executor(jupyter, backend, request):
    if (sys.platform, backend) == ("win32", "remote") and request.node.name.endswith(
        ("subprocess]", "os.system]")
    ):
        pytest.skip("a kernel that shares its server's console cannot send Ctrl-C to a subprocess")
    return jupyter


class TestSessions(ExecutorSuite):
    capabilities = CAPABILITIES
