"""Accuracy on GSM8K: Chain-of-Abstraction beside plain step-by-step answers from the same model.

    OPENAI_BASE_URL=... OPENAI_API_KEY=... python benchmarks/coa_gsm8k.py test.jsonl replies.jsonl

Every reply is kept in the second file, so a run resumes where it stopped, and the refined condition
reuses the plans of the unrefined one.
"""

import argparse
import hashlib
import json
import math
import re
import time
from collections import Counter
from pathlib import Path

import anyio

from langcode.coa import CoAAgent
from langcode.models import ModelReply, ModelRequest, as_model

# The same two worked problems as the default plan prompt has.
STEP_BY_STEP = """\
Reason towards the answer step by step, in a few short sentences. End with "The answer is" and a number.

Examples:

Question: A ferry has 4 decks with 35 seats each. 18 seats are empty. A ticket costs $6. \
How much did the passengers pay?
Solution:
The ferry has 4 * 35 = 140 seats.
It carries 140 - 18 = 122 passengers.
They paid 122 * 6 = 732 dollars.
The answer is 732.

Question: Ines picks 54 pears. Her brother picks a third as many. How many do they pick together?
Solution:
Her brother picks 54 / 3 = 18 pears.
Together they pick 54 + 18 = 72 pears.
The answer is 72.

Question: {question}
Solution:"""
NUMBER = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?")


def add(*numbers: float) -> float:
    """The sum of the numbers."""
    return sum(numbers)


def subtract(a: float, b: float) -> float:
    """a minus b."""
    return a - b


def multiply(*numbers: float) -> float:
    """The product of the numbers."""
    return math.prod(numbers)


def divide(a: float, b: float) -> float:
    """a divided by b."""
    return a / b


class Recorded:
    """A model that is asked each thing once, across runs."""

    def __init__(self, model, path, settings):
        self._model, self._path, self._settings = model, path, settings
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        self._records = {record["key"]: record for record in map(json.loads, lines)}

    async def generate(self, request, on_text=None):
        key = hashlib.sha256(json.dumps([self._settings, request.messages]).encode()).hexdigest()
        if key not in self._records:
            started = time.monotonic()
            reply = await self._model.generate(request)
            seconds = round(time.monotonic() - started, 1)
            self._records[key] = {"key": key, "text": reply.text, "finish": reply.finish, "seconds": seconds}
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps(self._records[key]), file=file)
        record = self._records[key]
        return ModelReply(record["text"], finish=record["finish"])


def final_number(text):
    """The first number after the last "answer is", or else the last number."""
    _, marker, rest = text.lower().rpartition("answer is")
    numbers = (NUMBER.findall(rest)[:1] if marker else []) or NUMBER.findall(text)
    return float(numbers[-1].replace(",", "")) if numbers else math.nan


async def solve(condition, model, question, max_repairs):
    """The answer, and how it was reached."""
    if condition == "plain":
        message = {"role": "user", "content": STEP_BY_STEP.format(question=question)}
        reply = await model.generate(ModelRequest([message]))
        return reply.text, "finished" if reply.finish == "stop" else "cut off"
    tools = [add, subtract, multiply, divide]
    reply = await CoAAgent(model, tools, refine=condition == "refined", max_repairs=max_repairs).arun(
        question
    )
    if not reply.success:
        return "", "failed"
    return reply.answer, ("repaired" if reply.repairs else "first plan") + (
        "" if reply.calls else ", no calls"
    )


def wilson(right, total, z=1.96):
    middle, spread = right + z * z / 2, z * math.sqrt(right * (total - right) / total + z * z / 4)
    return (middle - spread) / (total + z * z), (middle + spread) / (total + z * z)


async def main():
    conditions = ["plain", "unrefined", "refined"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K problems, as JSON lines")
    parser.add_argument("replies", type=Path, help="where the model's replies are kept")
    parser.add_argument("--model")
    parser.add_argument("--first", type=int, default=1)
    parser.add_argument("--last", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--max-repairs", type=int, default=1)
    parser.add_argument("--conditions", nargs="+", choices=conditions, default=conditions)
    options = parser.parse_args()
    lines = options.data.read_text(encoding="utf-8").splitlines()[options.first - 1 : options.last]
    live = as_model(options.model, temperature=0, max_tokens=options.max_tokens)
    model = Recorded(live, options.replies, [options.model, options.max_tokens])
    # One condition at a time, because a local server reuses the prompt prefix that it has just seen.
    for condition in options.conditions:
        solved, routes, solved_routes = [], Counter(), Counter()
        for number, problem in enumerate(map(json.loads, lines), options.first):
            answer, route = await solve(condition, model, problem["question"], options.max_repairs)
            routes[route] += 1
            if math.isclose(final_number(answer), final_number(problem["answer"].rpartition("####")[2])):
                solved.append(number)
                solved_routes[route] += 1
        low, high = wilson(len(solved), len(lines))
        print(f"{condition}: {len(solved)}/{len(lines)} (95% interval {low:.0%} to {high:.0%}): {solved}")
        for route, count in routes.most_common():
            print(f"  {route}: {solved_routes[route]} right of {count}", flush=True)


if __name__ == "__main__":
    anyio.run(main)
