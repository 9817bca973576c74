"""Language models."""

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
from langcode.models._resolve import ModelLike, as_model
from langcode.models._scripted import ScriptedModel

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
