"""Chain-of-Abstraction: a model plans all its tool calls at once, and answers from their results.

A plan is prose with calls in it, such as `It has [FUNC multiply(4, 35) = y1] seats.` The name `y1` is a
*placeholder*, which later calls and sentences use for the result. A question goes through these files:

1. `_agent.py` has `CoAAgent`, which asks for a plan with the prompts in `_prompts.py`.
2. `_plan.py` reads the model's reply as it streams, and `_parser.py` finds each call in it.
3. `_execution.py` starts each call as soon as the results that it needs are there. `_arguments.py` works out
   the call's arguments, without running any of the model's text as Python.
4. If a call failed, the agent asks for a corrected plan, which is called a *repair*.
5. `_placeholders.py` puts the results into the plan's text, and the model *refines* that into an answer.

`_records.py` has the events and the reply that callers get, and `_drawing.py` draws a reply in a notebook.
`_python_tool.py` is an optional tool that runs code in a kernel.
"""

from langcode.coa._agent import CoAAgent
from langcode.coa._parser import Step, parse_plan
from langcode.coa._python_tool import python_tool
from langcode.coa._records import Call, CoAEvent, CoAReply, Repair

__all__ = ["Call", "CoAAgent", "CoAEvent", "CoAReply", "Repair", "Step", "parse_plan", "python_tool"]
