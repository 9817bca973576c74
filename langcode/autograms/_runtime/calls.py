"""The call stack: what each of the three scopes sees and leaves behind, and jumps across frames."""

from langcode.autograms._program.nodes import TEMPORARY, Scope
from langcode.autograms._program.program import LinkedNode, Return, reachable
from langcode.autograms._runtime.state import SEES_DEFINITIONS, ConversationState, Frame, Turn, Variables
from langcode.errors import UsageError


def push(state: ConversationState, name: str, scope: Scope, arguments: Variables) -> None:
    config = state.program.config
    caller, entry = state.frames[-1], state.program.functions[name].entry
    if len(state.frames) > config.max_call_depth:
        raise RecursionError(f"calls are nested more than {config.max_call_depth:,} deep (max_call_depth)")
    prompt, user_prompt, first_visible = caller.prompt, caller.user_prompt, caller.first_visible_turn
    if scope == "local_function":
        variables = {
            "__builtins__": state.outer_scope(name if entry.node.def_type == "def" else SEES_DEFINITIONS)
        }
        prompt, user_prompt, first_visible = (
            config.default_prompt,
            config.default_user_prompt,
            len(state.turns),
        )
    elif scope == "global_function":
        variables = caller.variables
        caller.set_aside = _take_temporaries(variables)
    elif caller.variables is state.top:
        variables = {"__builtins__": state.top["__builtins__"]}
    else:
        variables = caller.variables.copy()
    variables.update(arguments)
    state.frames.append(
        Frame(
            variables=variables,
            prompt=prompt,
            user_prompt=user_prompt,
            step=entry,
            function=name,
            scope=scope,
            first_visible_turn=first_visible,
            first_own_turn=len(state.turns),
            pending=caller.pending,
            replies_at_call=state.replies,
        )
    )


def pop(state: ConversationState) -> None:
    frame, caller = state.frames.pop(), state.frames[-1]
    if frame.scope == "global_function":
        _take_temporaries(caller.variables)
        caller.variables.update(caller.set_aside or {})
        caller.set_aside, caller.pending = None, frame.pending
        caller.prompt, caller.user_prompt = frame.prompt, frame.user_prompt
        return
    del state.turns[frame.first_own_turn :]
    # The function's turns are gone, so to its caller the user's replies are still unanswered.
    if state.replies != frame.replies_at_call:
        if caller.pending is not None:
            state.turns.append(Turn(user=caller.pending))
        caller.pending = state.last_user_reply or None


def unwind_to(state: ConversationState, depth: int) -> None:
    while len(state.frames) > depth:
        pop(state)


def open_interjections(state: ConversationState) -> list[LinkedNode]:
    """Those of the top level, and of the functions that are under way."""
    return [step for step in state.program.interjections if _depth_for(state, step)]


def _depth_for(state: ConversationState, step: LinkedNode) -> int:
    """How many frames remain after a jump to the step from anywhere. 0 if it has no frame to run in."""
    frames = state.frames
    if step.owner is not None:
        depths = (depth for depth in range(len(frames), 1, -1) if frames[depth - 1].function == step.owner)
        return next(depths, 0)
    # A node that no function leads to, but which returns, is for whichever function is under way.
    returns = any(isinstance(target, Return) for each in reachable(step) for target in each.targets)
    return (len(frames) if len(frames) > 1 else 0) if returns else 1


def divert(state: ConversationState, step: LinkedNode) -> None:
    depth = _depth_for(state, step)
    if not depth or step.node.block.count("/") > bool(step.owner):
        raise UsageError(
            f"Cannot go to {step.node.place}: it is in a loop, or a function that is not running."
        )
    unwind_to(state, depth)
    state.frames[-1].step = step


def _take_temporaries(variables: Variables) -> Variables:
    return {name: variables.pop(name) for name in list(filter(TEMPORARY.fullmatch, variables))}
