"""pydantic-ai's and LangChain's own conformance suites, against our adapters, in a sandbox."""

import contextlib

import pytest
from langchain_tests.integration_tests.sandboxes import SandboxIntegrationTests
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from langcode.frontends.deepagents import SandboxBackend
from langcode.frontends.pydantic_ai import WorkspaceBackend
from langcode.jupyter import Jupyter, Sandbox
from langcode.jupyter.client import as_async
from tests.frontends.serving import needs_sandbox

pytestmark = [needs_sandbox, pytest.mark.slow]


@pytest.fixture(scope="module")
def sandboxed():
    with Jupyter.local(sandbox=Sandbox()) as jupyter:
        yield jupyter


class TestWorkspace(WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, sandboxed):
        return WorkspaceBackend(sandboxed)

    @pytest.fixture
    def sessions(self, sandboxed):
        return {sandboxed.id: sandboxed}

    @pytest.fixture
    def fresh_backend(self, sessions):
        with contextlib.ExitStack() as stack:

            def make():
                jupyter = stack.enter_context(Jupyter.local(sandbox=Sandbox()))
                sessions[jupyter.id] = jupyter
                return WorkspaceBackend(jupyter)

            yield make

    @pytest.fixture
    def attach_backend(self, sessions):
        return lambda ref: WorkspaceBackend(sessions[ref.id], ref)

    @pytest.fixture
    def destroy_environment(self, sessions):
        return lambda backend: as_async(sessions[backend.ref.id]).aclose()


@pytest.mark.anyio
class TestSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, sandboxed):
        return SandboxBackend(sandboxed)
