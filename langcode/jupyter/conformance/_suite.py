"""The class that a user's tests derive from."""

from collections.abc import Collection
from typing import ClassVar

import pytest

from langcode.jupyter._adapter import ExecutorAdapter
from langcode.jupyter._executor import Executor
from langcode.jupyter.conformance._capabilities import CAPABILITIES, METHODS
from langcode.jupyter.conformance._cells import CellCases
from langcode.jupyter.conformance._output import OutputCases
from langcode.jupyter.conformance._protocols import ProtocolCases


@pytest.mark.anyio
class ExecutorSuite(CellCases, OutputCases, ProtocolCases):
    """Derive a class whose name starts with `Test`, and write a fixture called `executor` beside it.

    The fixture may be sync or async, and of any scope: cases can share one executor. They reach it just as
    agents do. The kernel needs Python 3.9 or later, and no packages but those of its capabilities.

    Attributes:
        capabilities: What the executor promises, as names from `CAPABILITIES`. Cases that need more are skipped.
    """

    capabilities: ClassVar[Collection[str]] = ()

    @pytest.fixture(scope="session")
    @staticmethod
    def anyio_backend() -> str:
        """Return the event loop that cases and async fixtures run on. Override this fixture for trio."""
        return "asyncio"

    @pytest.fixture(autouse=True)
    def skip_if_incapable(self, request: pytest.FixtureRequest) -> None:
        """Skip a case that needs an undeclared capability, and fail if a declared one is misspelt."""
        tagged = {name for member in dir(self) for name in getattr(getattr(self, member), "needs", ())}
        if unknown := sorted(set(self.capabilities) - tagged):
            pytest.fail(f"No case needs {unknown}. The capabilities are: {', '.join(CAPABILITIES)}.")
        for name in sorted(set(getattr(request.function, "needs", ())) - {*self.capabilities, *METHODS}):
            pytest.skip(f"needs the capability {name!r}")

    @pytest.fixture
    async def kernel(self, executor: Executor, request: pytest.FixtureRequest) -> ExecutorAdapter:
        """Return the executor as agents see it, with the modules imported that cases use."""
        kernel = ExecutorAdapter(executor)
        for name in getattr(request.function, "needs", ()):
            if name in METHODS and not kernel.has(name):
                pytest.skip(f"needs the method {name}()")
        result = await kernel.run_cell("import asyncio, os, subprocess, sys, time")
        assert not result.error, result.text
        return kernel
