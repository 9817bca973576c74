"""Runs an autogram's nodes for one turn of a conversation.

- `node_runner.py` has the main loop, which runs each node and follows its transition.
- `conversation_state.py` has all that lasts between turns: the call stack, the variables and the history.
- `actions.py` performs the actions that use the model or a kernel, or that set a prompt.
- `messages.py` builds the messages that the model is sent, and reads its answers.
"""
