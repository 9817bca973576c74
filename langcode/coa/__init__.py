"""Chain-of-Abstraction: plan once, run the tools in parallel, fill in, refine."""

from langcode.coa._agent import CoAAgent
from langcode.coa._parser import Step, parse_plan
from langcode.coa._python import python_tool
from langcode.coa._records import Call, CoAEvent, CoAReply, Repair

__all__ = ["Call", "CoAAgent", "CoAEvent", "CoAReply", "Repair", "Step", "parse_plan", "python_tool"]
