"""Language models: the `Model` protocol, a client for OpenAI's API, and a scripted model for tests.

`as_model` turns whatever an agent is given as its model (a name, a function or an object) into a `Model`.
"""

from langcode.models._openai import OpenAIModel
from langcode.models._protocol import (
    ForcedTool,
    Message,
    Model,
    ModelReply,
    ModelRequest,
    OnText,
    ToolRefusedError,
    Usage,
)
from langcode.models._resolve import ModelLike, ScriptedModel, as_model

__all__ = [
    "ForcedTool",
    "Message",
    "Model",
    "ModelLike",
    "ModelReply",
    "ModelRequest",
    "OnText",
    "OpenAIModel",
    "ScriptedModel",
    "ToolRefusedError",
    "Usage",
    "as_model",
]
