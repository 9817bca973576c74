"""The interpreter. It is plain blocking code, and all that it must remember between turns is in `ConversationState`."""

from __future__ import annotations

import builtins
import contextlib
import threading
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, cast
from weakref import WeakValueDictionary

from langcode.autograms._program.code import Code, Compiled
from langcode.autograms._program.nodes import CHATS, RETURN, SCOPES, Scope, check_entry, check_exit, suggest
from langcode.autograms._program.program import LinkedNode, Named, Quit, Return, Target, Wildcard
from langcode.autograms._runtime.actions import Actions, Environment
from langcode.autograms._runtime.calls import divert, open_interjections, pop, push, unwind_to
from langcode.autograms._runtime.state import ConversationState, Frame, Variables, mark_definition
from langcode.errors import AutogramError, LangcodeError, UsageError

_UNSUITED = -10_000
_CALLERS_SHOWN = 3


class Halt(BaseException):
    """Ends the turn. It is no `Exception`, so that the program cannot catch it."""


class _EndOfPreparation(Halt):
    pass


class NodeRunner:
    """Runs the nodes of one turn of one conversation."""

    def __init__(
        self, state: ConversationState, environment: Environment, names: Mapping[str, object]
    ) -> None:
        self.state = state
        self.names = names
        self.caught: BaseException | None = None
        self._count = 0
        self._halted: Halt | None = None
        self._program = state.program
        self._limit = state.program.config.max_steps
        self.actions = Actions(state, environment, self._halt)
        self._thread = threading.get_ident()
        self._is_preparing = False
        self._stacks: WeakValueDictionary[int, contextlib.ExitStack] = WeakValueDictionary()
        self._failure: tuple[BaseException, str] | None = None

    def is_on_this_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def cancel(self) -> None:
        """From any thread. The interpreter stops before its next step."""
        self._halted, self._limit = Halt("The turn was cancelled."), 0

    def check_not_halted(self) -> None:
        """Plain Python may have swallowed the halt with a bare `except`."""
        if self._halted is not None:
            raise self._halted

    def reply(self, user_reply: str, set_state: str | None) -> str | None:
        """Run up to the next chat node and give its text, or to the end and give `None`."""
        state, frame = self.state, self.state.frames[-1]
        resumes = state.status == "waiting"
        if set_state is not None and set_state not in self._program.steps:
            raise UsageError(f"There is no node {set_state!r}.{suggest(set_state, self._program.steps)}")
        if set_state is None and state.status == "finished":
            return None
        if resumes or user_reply:
            state.replies += 1
            state.last_user_reply, frame.pending = user_reply, user_reply or None
        if resumes:
            self._store(frame, cast(LinkedNode, frame.step), state.output)
        if set_state is not None:
            divert(state, self._program.steps[set_state])
        elif not resumes:
            if self._program.start is None:
                raise UsageError("This autogram only defines functions. Call one with apply_fn.")
            frame.step = self._program.start
        self._run(0, after_reply=resumes and set_state is None)
        state.drop_spent_temporaries()
        return state.output if state.status == "waiting" else None

    def prepare(self) -> None:
        """Run the top level as an import would, as far as its first node that needs a model or a kernel."""
        state = self.state
        state.module_name, state.frames[0].step = "langcode.autograms", self._program.start
        self._is_preparing = True
        try:
            self._run(0)
        except _EndOfPreparation:
            unwind_to(self.state, 1)
        self._is_preparing, state.frames[0].step = False, None

    def call(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], scope: Scope | None = None
    ) -> Any:
        """Run a function to its end, for a caller in plain Python."""
        state = self.state
        declared = self._program.functions[name].entry.node.def_type
        arguments = state.binder(name)(*args, **kwargs)
        floor, output, last_state = len(state.frames), state.output, state.last_state
        push(
            state, name, scope or cast(Scope, declared if declared in SCOPES else "local_function"), arguments
        )
        try:
            return self._run(floor)
        finally:
            unwind_to(self.state, floor)
            state.output, state.last_state = output, last_state

    def debug(self) -> None:
        variables = self.state.frames[-1].variables
        extra = {"memory_object": self.names["memory_object"], "breakpoint": builtins.breakpoint}
        exec(
            compile("breakpoint()\npass", "<debug_checkpoint>", "exec"), variables, ChainMap(variables, extra)
        )

    def open_stack(self) -> contextlib.ExitStack:
        """Start the stack of context managers for a `with` statement."""
        stack = self._stacks[self._count] = contextlib.ExitStack()
        return stack

    def _leave_with_statements(self, error: BaseException) -> None:
        """A halted turn runs no more nodes, but what it has locked or opened must be let go."""
        for stack in reversed(list(self._stacks.values())):
            with contextlib.suppress(Exception):  # The turn's own error is the one to report.
                stack.__exit__(type(error), error, error.__traceback__)

    def explain(self, error: BaseException) -> BaseException:
        """What the caller of the turn gets in place of an exception that the program did not catch."""
        if isinstance(error, Halt):
            return AutogramError(str(error))
        place = self._failure[1] if self._failure and self._failure[0] is error else None
        if isinstance(error, KeyboardInterrupt) or (place is None and isinstance(error, LangcodeError)):
            return error
        if isinstance(error, LangcodeError) and not isinstance(error, AutogramError):
            error.add_note(f"The autogram was at {place}.")
            return error
        what = str(error) if isinstance(error, AutogramError) else f"{type(error).__name__}: {error}"
        explained = AutogramError(f"{place}: {what}" if place else what)
        explained.__cause__ = error
        return explained

    def _place(self) -> str:
        steps = [frame.step for frame in reversed(self.state.frames[-1 - _CALLERS_SHOWN :]) if frame.step]
        lines = ", ".join(f"line {step.node.lineno}" for step in steps[1:])
        here = steps[0].node.place if steps else "before the first node"
        return self._program.origin + here + (lines and f" (called from {lines})")

    def _halt(self, reason: str) -> Halt:
        self._halted, self._limit = self._halted or Halt(f"{self._place()}: {reason}"), 0
        return self._halted

    def _run(self, floor: int, after_reply: bool = False) -> Any:
        """Run until a chat node, the end, or the return of the frame above `floor` frames."""
        while True:
            try:
                return self._steps(floor, after_reply)
            except Halt as halt:
                self._leave_with_statements(halt)
                raise
            except BaseException as error:
                if not self._catch(error, floor):
                    raise
                after_reply = False

    def _steps(self, floor: int, is_done: bool) -> Any:
        """`is_done` says that the current step's action has run, and its transition is next."""
        state = self.state
        frames, visits = state.frames, state.visits
        if is_done and (interjection := self.actions.interjection(open_interjections(state))):
            divert(state, interjection)
            is_done = False
        frame = frames[-1]
        step = cast(LinkedNode, frame.step)
        while True:
            if not is_done:
                self._count += 1
                if self._count > self._limit:
                    limit = self._program.config.max_steps
                    raise self._halt(f"the turn passed its limit of {limit:,} steps (max_steps).")
                visits[step.key] += 1
                action = step.node.action
                if action == "python_function":
                    self._python(frame, step)
                elif action in SCOPES:
                    if self._enter(frame, step):
                        frame = frames[-1]
                        step = cast(LinkedNode, frame.step)
                        continue
                elif action in CHATS:
                    return self._chat(step, floor)
                elif action == "transition":
                    has_turns = len(state.turns) > frame.first_visible_turn
                    self._store(frame, step, (state.turns[-1].agent or "") if has_turns else "")
                elif self._is_preparing and not action.endswith("_prompt"):
                    raise _EndOfPreparation
                else:
                    self._store(frame, step, self.actions.perform(step))
            target = step.targets[self.actions.choose(step) if len(step.targets) > 1 else 0]
            if type(target) is not LinkedNode:
                target = self._resolve(frame, step, target)
            if type(target) is LinkedNode:
                frame.step = step = target
                is_done = False
            elif isinstance(target, Quit):
                return self._quit(floor)
            else:
                value = cast(Return, target).value
                output = state.output if value is None else self._evaluate(frame, step, self._compiled(value))
                if len(frames) == 1:
                    raise AutogramError("'return' is outside a function. To end the program, use 'quit'.")
                pop(state)
                if len(frames) == floor:
                    return output
                frame = frames[-1]
                step = cast(LinkedNode, frame.step)
                self._store_call(frame, step, output)
                is_done = True

    def _chat(self, step: LinkedNode, floor: int) -> None:
        if self._is_preparing:
            raise _EndOfPreparation
        if floor:
            raise self._halt(
                "a chat node waits for the user, which a function cannot do when it is called by apply_fn "
                "or from plain Python. Call the function by its name, from the autogram."
            )
        self.state.output, self.state.last_state = self.actions.perform(step), step.key
        self.state.status = "waiting"

    def _quit(self, floor: int) -> None:
        if floor:
            raise self._halt("a function that is called by apply_fn or from plain Python cannot quit.")
        unwind_to(self.state, 1)
        self.state.status, self.state.frames[0].step = "finished", None
        self.state.output = None

    def _store(self, frame: Frame, step: LinkedNode, output: object) -> None:
        self.state.output, self.state.last_state = output, step.key
        if step.variable is not None:
            frame.variables[step.variable] = output

    def _compiled(self, code: Code | None) -> Compiled:
        assert code is not None
        return code.fixed or code.compile(self.state.lookup)

    def _evaluate(self, frame: Frame, step: LinkedNode, compiled: Compiled) -> Any:
        main = compiled.main
        for name in step.handling:
            if isinstance(error := frame.variables.get(name), BaseException):
                # Being in a real handler gives `raise`, `__context__` and `sys.exc_info()` their meaning.
                traceback = error.__traceback__
                try:
                    raise error
                except BaseException:
                    error.__traceback__ = traceback
                    return eval(main, frame.variables)
        return eval(main, frame.variables)

    def _python(self, frame: Frame, step: LinkedNode) -> None:
        state, variables = self.state, frame.variables
        compiled = self._compiled(step.code)
        try:
            output = None
            if compiled.is_definition:
                self._define(frame, step, compiled)
            else:
                output = self._evaluate(frame, step, compiled)
            if compiled.variable is not None:
                variables[compiled.variable] = output
            state.output = variables.get(compiled.shown) if compiled.shown else output
            state.last_state = step.key
        finally:
            for name in compiled.exports:
                if name in variables:
                    state.top[name] = variables.pop(name)

    def _define(self, frame: Frame, step: LinkedNode, compiled: Compiled) -> None:
        """Run an import or a definition, and note how a saved memory can get its result again."""
        variables = frame.variables
        if compiled.is_import and step.code and step.code.fixed:
            self.state.imported[step.key] = run_import(compiled)
            variables.update(self.state.imported[step.key])
            return
        outer = {name: self.state.top[name] for name in compiled.reads_at_once if name in self.state.top}
        inputs = outer | {name: variables[name] for name in compiled.reads_at_once if name in variables}
        self._evaluate(frame, step, compiled)
        if compiled.defines and step.code and step.code.fixed:
            mark_definition(step, variables, compiled.defines, inputs)

    def _enter(self, frame: Frame, step: LinkedNode) -> bool:
        """Start a call, unless `required_revisit` skips it."""
        state = self.state
        if required := step.node.required_revisit:
            counts = [state.visits[key] for key in required]
            before = state.visits_at_call.get(step.key, [0] * len(counts))
            if any(now == then for now, then in zip(counts, before, strict=True)):
                self._store_call(frame, step, None)
                return False
            state.visits_at_call[step.key] = counts
        compiled = self._compiled(step.code)
        push(state, compiled.callee, cast(Scope, step.node.action), self._evaluate(frame, step, compiled))
        return True

    def _store_call(self, frame: Frame, step: LinkedNode, output: object) -> None:
        self._store(frame, step, output)
        compiled = self._compiled(step.code)
        if compiled.variable is not None:
            frame.variables[compiled.variable] = output
        elif compiled.unpack is not None:
            eval(compiled.unpack, frame.variables)

    def _catch(self, error: BaseException, floor: int) -> bool:
        """Go to the nearest node that handles errors, if there is one above `floor` frames."""
        if self._failure is None or self._failure[0] is not error:
            self._failure = error, self._place()
        frames = self.state.frames
        for depth in range(len(frames), floor, -1):
            frame = frames[depth - 1]
            if frame.step and frame.step.on_error:
                unwind_to(self.state, depth)
                frame.step, self.caught = frame.step.on_error, error
                return True
        return False

    def _resolve(self, frame: Frame, step: LinkedNode, target: Target) -> Target:
        if isinstance(target, Named):
            target = self._named(step, target.variable)
        if not isinstance(target, Wildcard):
            return target
        visits, steps = self.state.visits, target.steps
        if target.in_turn:
            return next((each for each in steps if not visits[each.key]), steps[-1])
        if steps[0].condition is None:
            return max(steps, key=self._score)
        for each in steps[:-1]:
            frame.step = each  # If the condition fails, it is this node's line and handler that count.
            if self._evaluate(frame, each, self._compiled(each.condition)):
                return each
        return steps[-1]

    def _score(self, step: LinkedNode) -> int:
        node, visits = step.node, self.state.visits
        lacks = bool(node.prerequisite_states) and not any(visits[key] for key in node.prerequisite_states)
        blocked = any(visits[key] for key in node.blocking_states)
        up, down = (
            sum(visits[key] for key in keys) for keys in (node.up_weight_states, node.down_weight_states)
        )
        return _UNSUITED * (lacks + blocked) + up - down

    def _named(self, step: LinkedNode, variable: str) -> Target:
        named = self.state.lookup(variable)
        # The text may be a model's or a user's, so it chooses among nodes and is never run as Python.
        if not isinstance(named, str) or named[:1] == "$" or (named != "return" and RETURN.fullmatch(named)):
            raise AutogramError(f"the transition ${variable} needs a node's name, and found {named!r}.")
        self._program.link()
        try:
            target = self._program.resolve(step.node, named)
            for each in target.steps if isinstance(target, Wildcard) else [target]:
                if isinstance(each, LinkedNode):
                    check_entry(step.node, each.node)
                check_exit(step.node, each.node.block if isinstance(each, LinkedNode) else "")
        except AutogramError as error:
            raise AutogramError(f"${variable}: {str(error).removeprefix(step.node.place + ': ')}") from None
        return target


def run_import(compiled: Compiled) -> Variables:
    """What an import statement binds."""
    names: Variables = {}
    exec(compiled.main, names)
    del names["__builtins__"]
    return names
