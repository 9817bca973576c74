"""Tools and short cuts that the tests share."""

from langcode.coa import CoAAgent
from langcode.models import ScriptedModel


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def echo(value):
    return value


def collect(*args, **kwargs):
    return args, kwargs


def fail(message="no luck"):
    raise RuntimeError(message)


TOOLS = [add, multiply, echo, collect, fail]


def agent_for(*plans, tools=TOOLS, **options):
    """An agent that has these plans and no others, and does not refine."""
    return CoAAgent(ScriptedModel(plans), tools, **{"refine": False, "max_repairs": len(plans) - 1} | options)


def run(*plans, **options):
    return agent_for(*plans, **options).run("question")


def statuses(reply):
    return {call.placeholder: call.status for call in reply.calls}


def last_prompt(model):
    return model.requests[-1].messages[-1]["content"]
