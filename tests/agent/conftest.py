import pytest

from langcode.agent import CodeAgent
from langcode.jupyter import Jupyter
from langcode.models import ScriptedModel

FORBID_FORKS = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"


def py(source):
    return f"```python\n{source}\n```"


def told(model, request=-1):
    """All the text of one of the model's requests."""
    return "\n".join(message["content"] for message in model.requests[request].messages)


class WithoutCheckpoints:
    """A real kernel, of which an agent sees only `run_cell`."""

    def __init__(self, jupyter):
        self.run_cell = jupyter.run_cell


def agents_on(executor):
    def make(*replies, **options):
        model = ScriptedModel(replies)
        return CodeAgent(model, executor, **options), model

    return make


@pytest.fixture
def agent_of(jupyter):
    """Makes an agent whose model gives these replies, and returns both."""
    return agents_on(jupyter)


@pytest.fixture
def with_pandas(tmp_path):
    """A session that has pandas imported already, which spares each test the time for that."""
    with Jupyter.local(cwd=tmp_path, preload=["pandas"]) as session:
        session.run_cell("import pandas as pd, numpy as np")
        yield session


@pytest.fixture
def analyst_of(with_pandas):
    return agents_on(with_pandas)
