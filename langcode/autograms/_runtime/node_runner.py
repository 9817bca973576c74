"""The loop that runs a turn's nodes and follows their transitions.

It is plain blocking code. A new `NodeRunner` is made for each turn, and everything that must last from one
turn to the next is in `ConversationState`.
"""

from __future__ import annotations

import builtins
import contextlib
import threading
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, cast
from weakref import WeakValueDictionary

from langcode.autograms._program.linking import LinkedNode, Quit, Return, Target, VariableTarget, Wildcard
from langcode.autograms._program.node_code import CompiledCode, NodeCode
from langcode.autograms._program.nodes import CHATS, RETURN, SCOPES, Scope, check_entry, check_exit, suggest
from langcode.autograms._runtime.actions import Actions, TurnServices
from langcode.autograms._runtime.conversation_state import (
    ConversationState,
    Frame,
    Variables,
    available_interjections,
    jump_to,
    mark_definition,
    pop_frame,
    push_frame,
    unwind_to,
)
from langcode.errors import AutogramError, LangcodeError, UsageError

_UNSUITED = -10_000
"""Added to the score of a wildcard's target that lacks a prerequisite, and again if it is blocked."""
_CALLERS_SHOWN = 3


class Halt(BaseException):
    """Ends the turn, at a limit or on cancellation. It is not an `Exception`, so the program cannot catch it."""


class _EndOfPreparation(Halt):
    """Stops `NodeRunner.prepare` at the first node that would chat, think or use a kernel."""


class NodeRunner:
    """Runs the nodes of one turn of one conversation.

    Several methods take `floor`, the number of frames that belong to a caller in plain Python. It is 0 for a
    turn. For `call`, the run ends when the stack is back down to `floor` frames.
    """

    def __init__(self, state: ConversationState, services: TurnServices, names: Mapping[str, object]) -> None:
        self.state = state
        self.names = names
        self.caught: BaseException | None = None
        self._nodes_run = 0
        self._halted: Halt | None = None
        self._program = state.program
        self._limit = state.program.config.max_steps
        self.actions = Actions(state, services, self._halt)
        self._thread = threading.get_ident()
        self._is_preparing = False
        self._stacks: WeakValueDictionary[int, contextlib.ExitStack] = WeakValueDictionary()
        self._failure: tuple[BaseException, str] | None = None

    def is_on_this_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def cancel(self) -> None:
        """Stop the turn before its next node. This may be called from any thread."""
        self._halted, self._limit = Halt("The turn was cancelled."), 0

    def check_not_halted(self) -> None:
        """Raise the `Halt` again if there was one. The program may have swallowed it with a bare `except`."""
        if self._halted is not None:
            raise self._halted

    def reply(self, user_reply: str, set_state: str | None) -> str | None:
        """Run up to the next chat node and return its text, or run to the end and return None."""
        state, frame = self.state, self.state.frames[-1]
        resumes = state.status == "waiting"
        if set_state is not None and set_state not in self._program.linked_nodes:
            raise UsageError(
                f"There is no node {set_state!r}.{suggest(set_state, self._program.linked_nodes)}"
            )
        if set_state is None and state.status == "finished":
            return None
        if resumes or user_reply:
            state.replies += 1
            state.last_user_reply, frame.pending = user_reply, user_reply or None
        if resumes:
            self._store(frame, cast(LinkedNode, frame.current), state.output)
        if set_state is not None:
            jump_to(state, self._program.linked_nodes[set_state])
        elif not resumes:
            if self._program.start is None:
                raise UsageError("This autogram only defines functions. Call one with apply_fn.")
            frame.current = self._program.start
        self._run(0, after_reply=resumes and set_state is None)
        state.drop_spent_temporaries()
        return state.output if state.status == "waiting" else None

    def prepare(self) -> None:
        """Run the top level as an import would, up to its first node that chats, thinks or uses a kernel.

        `apply_fn` does this when the function needs the top level's imports or variables.
        """
        state = self.state
        state.module_name, state.frames[0].current = "langcode.autograms", self._program.start
        self._is_preparing = True
        try:
            self._run(0)
        except _EndOfPreparation:
            unwind_to(self.state, 1)
        self._is_preparing, state.frames[0].current = False, None

    def call(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], scope: Scope | None = None
    ) -> Any:
        """Run an autogram function to its end and return its value, for `apply_fn` or a caller in plain Python."""
        state = self.state
        declared = self._program.functions[name].entry.node.def_type
        arguments = state.binder(name)(*args, **kwargs)
        floor, output, last_state = len(state.frames), state.output, state.last_state
        push_frame(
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
        """Return a new `ExitStack` for a `with` statement, and remember it in case the turn is halted."""
        stack = self._stacks[self._nodes_run] = contextlib.ExitStack()
        return stack

    def _leave_with_statements(self, error: BaseException) -> None:
        """Exit the open `with` statements of a halted turn, so that their locks and files are released."""
        for stack in reversed(list(self._stacks.values())):
            with contextlib.suppress(Exception):  # Report the error that halted the turn, and not this one.
                stack.__exit__(type(error), error, error.__traceback__)

    def explain(self, error: BaseException) -> BaseException:
        """Return the exception to raise to the turn's caller for an uncaught `error`, with the node and line."""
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
        linked_nodes = [
            frame.current for frame in reversed(self.state.frames[-1 - _CALLERS_SHOWN :]) if frame.current
        ]
        lines = ", ".join(f"line {linked.node.lineno}" for linked in linked_nodes[1:])
        here = linked_nodes[0].node.place if linked_nodes else "before the first node"
        return self._program.origin + here + (lines and f" (called from {lines})")

    def _halt(self, reason: str) -> Halt:
        """Mark the turn as halted, and return the exception to raise. A limit of 0 stops any further node."""
        self._halted, self._limit = self._halted or Halt(f"{self._place()}: {reason}"), 0
        return self._halted

    def _run(self, floor: int, after_reply: bool = False) -> Any:
        """Run nodes, sending errors to `on_error` nodes, until a chat node, the end, or a return to `floor`."""
        while True:
            try:
                return self._run_nodes(floor, after_reply)
            except Halt as halt:
                self._leave_with_statements(halt)
                raise
            except BaseException as error:
                if not self._catch(error, floor):
                    raise
                after_reply = False

    def _run_nodes(self, floor: int, is_done: bool) -> Any:
        """Run nodes from the current one. If `is_done`, its action has run already, and its transition is next."""
        state = self.state
        frames, visits = state.frames, state.visits
        if is_done and (interjection := self.actions.interjection(available_interjections(state))):
            jump_to(state, interjection)
            is_done = False
        frame = frames[-1]
        linked = cast(LinkedNode, frame.current)
        while True:
            if not is_done:
                self._nodes_run += 1
                if self._nodes_run > self._limit:
                    limit = self._program.config.max_steps
                    raise self._halt(f"the turn passed its limit of {limit:,} steps (max_steps).")
                visits[linked.key] += 1
                action = linked.node.action
                if action == "python_function":
                    self._run_python(frame, linked)
                elif action in SCOPES:
                    if self._start_call(frame, linked):
                        frame = frames[-1]
                        linked = cast(LinkedNode, frame.current)
                        continue
                elif action in CHATS:
                    return self._chat(linked, floor)
                elif action == "transition":
                    has_turns = len(state.turns) > frame.first_visible_turn
                    self._store(frame, linked, (state.turns[-1].agent or "") if has_turns else "")
                elif self._is_preparing and not action.endswith("_prompt"):
                    raise _EndOfPreparation
                else:
                    self._store(frame, linked, self.actions.perform(linked))
            target = linked.targets[self.actions.choose(linked) if len(linked.targets) > 1 else 0]
            if type(target) is not LinkedNode:
                target = self._resolve(frame, linked, target)
            if type(target) is LinkedNode:
                frame.current = linked = target
                is_done = False
            elif isinstance(target, Quit):
                return self._quit(floor)
            else:
                value = cast(Return, target).value
                output = (
                    state.output if value is None else self._evaluate(frame, linked, self._compiled(value))
                )
                if len(frames) == 1:
                    raise AutogramError("'return' is outside a function. To end the program, use 'quit'.")
                pop_frame(state)
                if len(frames) == floor:
                    return output
                frame = frames[-1]
                linked = cast(LinkedNode, frame.current)
                self._store_call(frame, linked, output)
                is_done = True

    def _chat(self, linked: LinkedNode, floor: int) -> None:
        if self._is_preparing:
            raise _EndOfPreparation
        if floor:
            raise self._halt(
                "a chat node waits for the user, which a function cannot do when it is called by apply_fn "
                "or from plain Python. Call the function by its name, from the autogram."
            )
        self.state.output, self.state.last_state = self.actions.perform(linked), linked.key
        self.state.status = "waiting"

    def _quit(self, floor: int) -> None:
        if floor:
            raise self._halt("a function that is called by apply_fn or from plain Python cannot quit.")
        unwind_to(self.state, 1)
        self.state.status, self.state.frames[0].current = "finished", None
        self.state.output = None

    def _store(self, frame: Frame, linked: LinkedNode, output: object) -> None:
        self.state.output, self.state.last_state = output, linked.key
        if linked.variable is not None:
            frame.variables[linked.variable] = output

    def _compiled(self, code: NodeCode | None) -> CompiledCode:
        assert code is not None
        return code.fixed or code.compile(self.state.lookup)

    def _evaluate(self, frame: Frame, linked: LinkedNode, compiled: CompiledCode) -> Any:
        main = compiled.main
        for name in linked.handling:
            if isinstance(error := frame.variables.get(name), BaseException):
                # The node is in an `except` or `finally` block. Run it inside a real handler, so that a bare
                # `raise`, `__context__` and `sys.exc_info()` work as they do in Python.
                traceback = error.__traceback__
                try:
                    raise error
                except BaseException:
                    error.__traceback__ = traceback
                    return eval(main, frame.variables)
        return eval(main, frame.variables)

    def _run_python(self, frame: Frame, linked: LinkedNode) -> None:
        state, variables = self.state, frame.variables
        compiled = self._compiled(linked.code)
        try:
            output = None
            if compiled.is_definition:
                self._define(frame, linked, compiled)
            else:
                output = self._evaluate(frame, linked, compiled)
            if compiled.variable is not None:
                variables[compiled.variable] = output
            state.output = variables.get(compiled.output_variable) if compiled.output_variable else output
            state.last_state = linked.key
        finally:
            for name in compiled.global_names:
                if name in variables:
                    state.top[name] = variables.pop(name)

    def _define(self, frame: Frame, linked: LinkedNode, compiled: CompiledCode) -> None:
        """Run an import or a definition, and record what a saved memory needs in order to repeat it."""
        variables = frame.variables
        if compiled.is_import and linked.code and linked.code.fixed:
            self.state.imported[linked.key] = run_import(compiled)
            variables.update(self.state.imported[linked.key])
            return
        outer = {name: self.state.top[name] for name in compiled.definition_inputs if name in self.state.top}
        inputs = outer | {name: variables[name] for name in compiled.definition_inputs if name in variables}
        self._evaluate(frame, linked, compiled)
        if compiled.defines and linked.code and linked.code.fixed:
            mark_definition(linked, variables, compiled.defines, inputs)

    def _start_call(self, frame: Frame, linked: LinkedNode) -> bool:
        """Start the node's call, and return True. Return False if `required_revisit` skips the call."""
        state = self.state
        if required := linked.node.required_revisit:
            counts = [state.visits[key] for key in required]
            before = state.visits_at_call.get(linked.key, [0] * len(counts))
            if any(now == then for now, then in zip(counts, before, strict=True)):
                self._store_call(frame, linked, None)
                return False
            state.visits_at_call[linked.key] = counts
        compiled = self._compiled(linked.code)
        push_frame(
            state, compiled.callee, cast(Scope, linked.node.action), self._evaluate(frame, linked, compiled)
        )
        return True

    def _store_call(self, frame: Frame, linked: LinkedNode, output: object) -> None:
        self._store(frame, linked, output)
        compiled = self._compiled(linked.code)
        if compiled.variable is not None:
            frame.variables[compiled.variable] = output
        elif compiled.unpack is not None:
            eval(compiled.unpack, frame.variables)

    def _catch(self, error: BaseException, floor: int) -> bool:
        """Go to the `on_error` node of the innermost frame above `floor` that has one. Return whether one had."""
        if self._failure is None or self._failure[0] is not error:
            self._failure = error, self._place()
        frames = self.state.frames
        for depth in range(len(frames), floor, -1):
            frame = frames[depth - 1]
            if frame.current and frame.current.on_error:
                unwind_to(self.state, depth)
                frame.current, self.caught = frame.current.on_error, error
                return True
        return False

    def _resolve(self, frame: Frame, linked: LinkedNode, target: Target) -> Target:
        """Choose the node that a `$variable` or a wildcard leads to. Return any other target unchanged."""
        if isinstance(target, VariableTarget):
            target = self._resolve_variable(linked, target.variable)
        if not isinstance(target, Wildcard):
            return target
        visits, linked_nodes = self.state.visits, target.linked_nodes
        if target.in_turn:
            return next((each for each in linked_nodes if not visits[each.key]), linked_nodes[-1])
        if linked_nodes[0].condition is None:
            return max(linked_nodes, key=self._score)
        for each in linked_nodes[:-1]:
            frame.current = each  # If the condition raises, the error gets this node's line and `on_error`.
            if self._evaluate(frame, each, self._compiled(each.condition)):
                return each
        return linked_nodes[-1]

    def _score(self, linked: LinkedNode) -> int:
        """Score a target of `x.*` that has no condition, from the nodes that the conversation has visited."""
        node, visits = linked.node, self.state.visits
        lacks = bool(node.prerequisite_states) and not any(visits[key] for key in node.prerequisite_states)
        blocked = any(visits[key] for key in node.blocking_states)
        up, down = (
            sum(visits[key] for key in keys) for keys in (node.up_weight_states, node.down_weight_states)
        )
        return _UNSUITED * (lacks + blocked) + up - down

    def _resolve_variable(self, linked: LinkedNode, variable: str) -> Target:
        """Return the target that the transition `$variable` names, after checking that the jump is allowed."""
        named = self.state.lookup(variable)
        # The text may come from a model or a user. It may name a node, but `return EXPRESSION` is refused,
        # because that would run the text as Python.
        if not isinstance(named, str) or named[:1] == "$" or (named != "return" and RETURN.fullmatch(named)):
            raise AutogramError(f"the transition ${variable} needs a node's name, and found {named!r}.")
        self._program.link()
        try:
            target = self._program.resolve(linked.node, named)
            for each in target.linked_nodes if isinstance(target, Wildcard) else [target]:
                if isinstance(each, LinkedNode):
                    check_entry(linked.node, each.node)
                check_exit(linked.node, each.node.block if isinstance(each, LinkedNode) else "")
        except AutogramError as error:
            raise AutogramError(f"${variable}: {str(error).removeprefix(linked.node.place + ': ')}") from None
        return target


def run_import(compiled: CompiledCode) -> Variables:
    """Run an import statement, and return the names that it imports with their values."""
    names: Variables = {}
    exec(compiled.main, names)
    del names["__builtins__"]
    return names
