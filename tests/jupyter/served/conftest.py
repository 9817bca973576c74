import pytest

from tests.support.notebook_client import NotebookClient


@pytest.fixture
def notebook(tmp_path):
    """A langcode kernel of the test's own, which works in `tmp_path`."""
    with NotebookClient(tmp_path) as client:
        yield client


@pytest.fixture(scope="module")
def shared_notebook(tmp_path_factory):
    with NotebookClient(tmp_path_factory.mktemp("notebook")) as client:
        yield client
