"""The base of the events that need pydantic's validation and schemas.

It is apart from `events.py` because pydantic is slow to import, and running cells does not need it.
"""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_serializer

from langcode._support.records import Event, now


class EventModel(Event, BaseModel):
    """An event of an agent or of the web app. A subclass adds a literal `type`."""

    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)

    version: Literal[1] = 1
    time: datetime = Field(default_factory=now, repr=False)

    @field_serializer("time")
    def _time_as_text(self, time: datetime) -> str:
        """Make `model_dump` give the time as text, so that its result can go to `json.dumps`."""
        return time.isoformat()

    def __eq__(self, other: object) -> bool:
        """Events that differ only in their time are equal."""
        return type(other) is type(self) and vars(self) | {"time": None} == vars(other) | {"time": None}

    def __hash__(self) -> int:
        return hash(tuple(value for name, value in vars(self).items() if name != "time"))
