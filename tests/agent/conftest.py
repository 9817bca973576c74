import pytest

from langcode.agent import CodeAgent
from langcode.models import ScriptedModel


def py(source):
    return f"```python\n{source}\n```"


def told(model, request=-1):
    """All the text of one of the model's requests."""
    return "\n".join(message["content"] for message in model.requests[request].messages)


@pytest.fixture
def agent_of(jupyter):
    """Makes an agent whose model gives these replies, and returns both."""

    def make(*replies, **options):
        model = ScriptedModel(replies)
        return CodeAgent(model, jupyter, **options), model

    return make
