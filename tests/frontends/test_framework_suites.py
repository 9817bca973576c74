"""pydantic-ai's and LangChain's own conformance suites, against our adapters, in a sandbox."""

import contextlib

import pytest
from langchain_tests.integration_tests.sandboxes import SandboxIntegrationTests
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from langcode.frontends.deepagents import SandboxBackend
from langcode.frontends.pydantic_ai import WorkspaceBackend
from langcode.jupyter import Jupyter, Sandbox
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
        return lambda backend: sessions[backend.ref.id].as_async().aclose()


# In deepagents 0.7, `BaseSandbox.glob` gives the absolute paths of files and `write` overwrites, as its protocol
# says. langchain-tests 1.1 still expects what earlier versions did.
OUTDATED = {
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_with_directories",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
}


@pytest.fixture(autouse=True)
def outdated_cases(request):
    if request.node.originalname in OUTDATED:
        request.applymarker(pytest.mark.xfail(reason="It contradicts deepagents 0.7.", raises=AssertionError))


@pytest.mark.anyio
@pytest.mark.filterwarnings("ignore::pytest.PytestDeprecationWarning")  # About the suite's own fixtures.
class TestSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, sandboxed):
        return SandboxBackend(sandboxed)
