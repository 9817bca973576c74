"""Language models."""

from langcode.models._protocol import Model, ModelReply, ModelRequest, Usage
from langcode.models._scripted import ScriptedModel

__all__ = ["Model", "ModelReply", "ModelRequest", "ScriptedModel", "Usage"]
