"""Language models: the `Model` protocol, clients for OpenAI's API and for other providers, and a scripted model.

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
from langcode.models._provider import ProviderModel, PydanticAIModel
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
    "ProviderModel",
    "PydanticAIModel",
    "ScriptedModel",
    "ToolRefusedError",
    "Usage",
    "as_model",
]
