"""Language models."""

from langcode.models._openai import OpenAIModel
from langcode.models._protocol import Model, ModelReply, ModelRequest, Usage
from langcode.models._scripted import ScriptedModel

__all__ = ["Model", "ModelReply", "ModelRequest", "OpenAIModel", "ScriptedModel", "Usage"]
