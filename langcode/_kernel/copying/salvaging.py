"""Reading what can be read of a pickle that fails, so that one bad value does not take its group with it."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from ..transfer.wire import Refusal
from .connections import Described
from .pickling import MAX_SECONDS, Pickling, could_not_rebuild
from .rebuilding import Context, reader_of
from .variables import get_shell
from .watchdog import watchdog

_MAKING = {
    pickle.REDUCE: 2,
    pickle.NEWOBJ: 2,
    pickle.NEWOBJ_EX: 3,
    pickle.STACK_GLOBAL: 2,
    pickle.GLOBAL: 0,
}
"""Opcodes that make an object, with how many they take from the stack."""
_FILLING = {pickle.BUILD: 1, pickle.APPEND: 1, pickle.SETITEM: 2}
"""Opcodes that put objects from the stack into the one beneath them."""
_FILLING_FROM_MARK = (pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS)


class _Lost:
    """Stands for an object that could not be made."""

    __slots__ = ()


class _Salvager(pickle._Unpickler):
    """Python's unpickler written in Python, which can go on after an error.

    Attributes:
        broken: By id, the objects that could not be made or filled, each with the reason.
    """

    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, pieces: list[bytes], buffers: list[Any], context: Context) -> None:
        super().__init__(reader_of(pieces), buffers=buffers)
        self._context, self._kept = context, list[Any]()
        self.broken: dict[int, str] = {}
        self.dispatch = steps = dict(self.dispatch)  # type: ignore[misc]
        for opcode in (*_MAKING, *_FILLING, *_FILLING_FROM_MARK):
            steps[opcode[0]] = self._tolerant(opcode, steps[opcode[0]])
        steps[pickle.POP[0]] = self._pop(steps[pickle.POP[0]])

    def find_class(self, module: str, name: str) -> Any:
        return self._context.find(module, name, super().find_class)

    def _tolerant(self, opcode: bytes, step: Callable[[Any], None]) -> Callable[[Any], None]:
        def run(_: Any) -> None:
            from_mark = opcode in _FILLING_FROM_MARK
            stack = self.metastack[-1] if from_mark else self.stack
            depth = len(stack) - _MAKING.get(opcode, _FILLING.get(opcode, 0))
            operands = stack[depth:]
            try:
                step(self)
            except (Exception, SystemExit) as error:
                del stack[depth:]
                if opcode in _MAKING:
                    stack.append(_Lost())
                    if opcode == pickle.REDUCE and type(operands[1]) is tuple:
                        operands += operands[1]
                causes = [self.broken[id(each)] for each in operands if id(each) in self.broken]
                self._mark(stack[-1], causes[0] if causes else could_not_rebuild(error))

        return run

    def _pop(self, step: Callable[[Any], None]) -> Callable[[Any], None]:
        """After a call that sets an object's state, its result is dropped, and the object is on top again."""

        def run(_: Any) -> None:
            if len(self.stack) > 1 and type(self.stack[-1]) is _Lost:
                self._mark(self.stack[-2], self.broken[id(self.stack[-1])])
            step(self)

        return run

    def _mark(self, value: Any, reason: str) -> None:
        self._kept.append(value)  # So that no other object gets its id.
        self.broken.setdefault(id(value), reason)


def salvage(
    names: list[str], pieces: list[bytes], buffers: list[Any], context: Context
) -> tuple[dict[str, Any], dict[str, str]]:
    """The variables of a group's pickle that hold nothing broken, and for each of the others the reason."""
    salvager = _Salvager(pieces, buffers, context)
    with watchdog.limit(MAX_SECONDS):
        values = dict(zip(names, salvager.load()))
    pickling, missing = Pickling(get_shell().user_ns, context.root), {}
    pickling.describe = lambda handle: Described(None, {}, [])  # It has just been made, so it is whole.
    for name, value in values.items():
        try:
            pickling.dump(value, refused=salvager.broken)
        except Refusal as refusal:
            missing[name] = str(refusal)
    return {name: value for name, value in values.items() if name not in missing}, missing
