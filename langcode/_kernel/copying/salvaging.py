"""Rescues the intact variables from a group's pickle that fails to load.

Without this, one object that cannot be rebuilt would lose every variable of its group. The pickle is read again
by an unpickler that marks each failed object and carries on. Each variable is then checked for marked objects.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from ..introspection import get_shell
from ..time_limits import time_limits
from ..transfer.wire import Refusal
from .connections import DescribedHandle
from .pickling import MAX_SECONDS, VariablePickler, could_not_rebuild
from .rebuilding import UnpicklingContext, reader_of

_MAKING = {
    pickle.REDUCE: 2,
    pickle.NEWOBJ: 2,
    pickle.NEWOBJ_EX: 3,
    pickle.STACK_GLOBAL: 2,
    pickle.GLOBAL: 0,
}
"""Opcodes that create an object, each with the number of items that it takes from the stack."""
_FILLING = {pickle.BUILD: 1, pickle.APPEND: 1, pickle.SETITEM: 2}
"""Opcodes that add to an object on the stack, each with the number of items that it takes from above that object."""
_FILLING_FROM_MARK = (pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS)


class _Lost:
    """A placeholder for an object that could not be created."""

    __slots__ = ()


class _Salvager(pickle._Unpickler):
    """An unpickler that carries on after errors. It extends the pure-Python one, whose opcodes can be overridden.

    Attributes:
        broken: The ids of the objects that could not be created or filled, each with the reason.
    """

    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, pieces: list[bytes], buffers: list[Any], context: UnpicklingContext) -> None:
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
        """Wrap an opcode's handler so that a failure marks the object as broken, and leaves the stack in order."""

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
        """Wrap the handler of POP, to notice a failed call of a helper that sets an object's state.

        The pickle pops the result of such a call, and the object is just below that result on the stack.
        """

        def run(_: Any) -> None:
            if len(self.stack) > 1 and type(self.stack[-1]) is _Lost:
                self._mark(self.stack[-2], self.broken[id(self.stack[-1])])
            step(self)

        return run

    def _mark(self, value: Any, reason: str) -> None:
        self._kept.append(value)  # Keep the object alive, so that no other gets its id.
        self.broken.setdefault(id(value), reason)


def salvage(
    names: list[str], pieces: list[bytes], buffers: list[Any], context: UnpicklingContext
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the variables of a group's pickle that hold nothing broken, and the reason for each of the others."""
    salvager = _Salvager(pieces, buffers, context)
    with time_limits.limit(MAX_SECONDS):
        values = dict(zip(names, salvager.load()))
    pickler, missing = VariablePickler(get_shell().user_ns, context.root), {}
    # A handle that has just been made is not broken, so there is no need to dump its database.
    pickler.describe = lambda handle: DescribedHandle(None, {}, [])
    for name, value in values.items():
        try:
            pickler.dump(value, refused=salvager.broken)
        except Refusal as refusal:
            missing[name] = str(refusal)
    return {name: value for name, value in values.items() if name not in missing}, missing
