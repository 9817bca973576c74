"""Puts a conversation back as it was before a turn that failed.

A turn works on the real objects and not on copies, so identity and sharing behave as in ordinary Python.
Before the turn, we record the contents of each object that a memory could save. If the turn fails, we write
those contents back into the same objects.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import random
from collections import deque
from collections.abc import Iterator
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from langcode.autograms._memory.value_encoding import ATOMS, NamedValues, class_data, may_call
from langcode.autograms._runtime.conversation_state import (
    ConversationState,
    ForLoop,
    Frame,
    OuterScope,
    Turn,
    definition_of,
)

_UNSET = object()
_UNCHANGING = ATOMS | {Turn, OuterScope}
_CONTAINERS = (dict, list, set, deque, bytearray)


class StateBeforeTurn:
    """A record of the contents of every mutable object that the conversation's state can reach."""

    def __init__(self, state: ConversationState) -> None:
        self._named_values = NamedValues(state)
        self._contents: list[tuple[Any, list[Any]]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._classes: list[tuple[type, set[str]]] = []
        self._random_states: list[tuple[random.Random, Any]] = []
        # An iterator cannot be rewound, so `restore` replaces it with a copy that was made before the turn.
        # This holds each iterator and its copy, by the iterator's `id`.
        self._spares: dict[int, tuple[object, object]] = {}
        self._seen: dict[int, object] = {}
        self._waiting: list[Any] = [vars(state)]
        while self._waiting:
            value = self._waiting.pop()
            if type(value) in _UNCHANGING or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if not self._named_values.path(value):
                self._note(value)

    def _note(self, value: Any) -> None:
        """Record one object's contents, and add the objects that it refers to to `_waiting`."""
        if isinstance(value, _CONTAINERS):
            self._contents.append((value, _contents(value)))
            self._waiting += self._contents[-1][1]
        elif isinstance(value, tuple | frozenset):
            self._waiting += value
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._random_states.append((value, value.getstate()))
        elif isinstance(value, MethodType | BuiltinMethodType):
            self._waiting.append(value.__self__)
        elif isinstance(value, FunctionType) and isinstance(
            value.__globals__.get("__builtins__"), OuterScope
        ):
            self._waiting += value.__globals__, value.__closure__, value.__defaults__, value.__kwdefaults__
            self._waiting.append(vars(value))
        elif isinstance(value, CellType):
            self._note_attribute(value, "cell_contents")
        elif isinstance(value, type):
            if definition_of(value):
                self._classes.append((value, set(class_data(value))))
                for name in self._classes[-1][1]:
                    self._note_attribute(value, name)
            return
        elif isinstance(value, ForLoop) and not self._can_rewind(value.iterator):
            # A generator cannot be copied. With `tee`, the items that the turn takes are kept for the spare
            # iterator to give again.
            value.iterator, spare = itertools.tee(value.iterator)
            self._spares[id(value.iterator)] = value.iterator, spare
        elif _is_built_in_iterator(value) and self._can_rewind(value):
            self._spare(value)
        if type(value) not in (dict, list, set, tuple) and self._is_data(type(value)):
            self._note_instance(value)

    def _is_data(self, cls: Any) -> bool:
        """Whether instances of the class are plain data, whose attributes should be put back.

        An unknown class is not. Nor is an imported one with its own `__reduce__`, such as a logger, because
        it may stand for something outside the conversation.
        """
        is_plain = cls.__reduce__ is object.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__
        return cls is Frame or may_call(cls) or (is_plain and self._named_values.knows_class(cls))

    def _note_instance(self, value: Any) -> None:
        self._waiting += getattr(value, "__dict__", None), type(value)
        for cls in type(value).__mro__:
            for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
                if isinstance(member, MemberDescriptorType):
                    self._note_attribute(value, name)

    def _note_attribute(self, owner: object, name: str) -> None:
        self._attributes.append((owner, name, _read(owner, name)))
        self._waiting.append(self._attributes[-1][2])

    def _can_rewind(self, iterator: Any) -> bool:
        """Whether the iterator's position can be put back, by copying it or by restoring its attributes."""
        if not _is_built_in_iterator(iterator):
            return isinstance(type(iterator).__next__, FunctionType) and self._is_data(type(iterator))
        try:
            arguments = iterator.__reduce__()[1]
        except (TypeError, RuntimeError):  # RuntimeError means that its dict has changed size.
            return False
        return all(self._can_rewind(each) for each in arguments if isinstance(each, Iterator))

    def _spare(self, iterator: Any) -> Any:
        """Return a copy of a built-in iterator at its current position, and remember the copy for `restore`."""
        if id(iterator) not in self._spares:
            maker, arguments, *state = iterator.__reduce__()
            self._waiting += arguments
            spare = maker(*(self._spare(each) if _is_built_in_iterator(each) else each for each in arguments))
            if state and state[0] is not None:
                spare.__setstate__(state[0])
            self._spares[id(iterator)] = iterator, spare
        return self._spares[id(iterator)][1]

    def restore(self) -> None:
        """Write the recorded contents back into the objects."""

        def former(value: object) -> object:
            return self._spares[id(value)][1] if id(value) in self._spares else value

        for cls, names in self._classes:
            for name in class_data(cls).keys() - names:
                delattr(cls, name)
        for owner, name, value in self._attributes:
            if _read(owner, name) is not former(value):
                access: Any = type if isinstance(owner, type) else object
                with contextlib.suppress(AttributeError):
                    access.__delattr__(owner, name)
                if value is not _UNSET:
                    access.__setattr__(owner, name, former(value))
        for generator, state in self._random_states:
            generator.setstate(state)
        for container, contents in self._contents:
            _refill(container, [former(each) for each in contents])


def _read(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # An empty closure cell raises ValueError.
        return _UNSET


def _is_built_in_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and type(value).__module__ == "builtins"


def _contents(container: Any) -> list[Any]:
    """Return a container's items as a list. For a dict, keys and values alternate."""
    return list(
        itertools.chain.from_iterable(container.items()) if isinstance(container, dict) else container
    )


def _refill(container: Any, contents: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
