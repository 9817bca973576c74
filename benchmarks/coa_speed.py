"""How close a Chain-of-Abstraction run comes to its critical path, and how parsing grows with a plan.

    python benchmarks/coa_speed.py

The model is scripted and instant, and the tools sleep, so all that is measured is the agent.
"""

import random
import statistics
import time

import anyio

from langcode.coa import CoAAgent
from langcode.coa._arguments import read_arguments
from langcode.coa._parser import Scanner
from langcode.models import ScriptedModel


def sleep(seconds: float, inputs: list):
    time.sleep(seconds)


async def asleep(seconds: float, inputs: list):
    await anyio.sleep(seconds)


def lines(tool, graph):
    """A graph is a list of (seconds, indexes of inputs)."""
    return [
        f"Then [FUNC {tool}({seconds}, [{', '.join(f'y{i}' for i in inputs)}]) = y{n}].\n"
        for n, (seconds, inputs) in enumerate(graph)
    ]


def wall_time(plan, **options):
    agent = CoAAgent(ScriptedModel(["".join(plan)]), [sleep, asleep], refine=False, **options)
    started = time.perf_counter()
    reply = agent.run("Go.")
    assert reply.success, reply.problems
    return time.perf_counter() - started


def critical_path(graph):
    ends = []
    for seconds, inputs in graph:
        ends.append(seconds + max((ends[i] for i in inputs), default=0))
    return max(ends)


def random_graph(rng, size):
    return [
        (rng.choice([0.02, 0.05, 0.1, 0.3]), rng.sample(range(n), min(n, rng.randint(0, 3))))
        for n in range(size)
    ]


def parse_time(size):
    """CPU time to read a plan that arrives four characters at a time, arguments included."""
    plan = "".join(lines("sleep", [(0.1, range(max(0, n - 2), n)) for n in range(size)]))
    started = time.process_time()
    scanner = Scanner()
    for start in range(0, len(plan), 4):
        for step in scanner.feed(plan[start : start + 4]):
            read_arguments(step.arguments, ())
    return time.process_time() - started


def main():
    rng = random.Random(0)
    wall_time(lines("sleep", [(0, [])]))  # Start the loop thread.
    for tool in ("sleep", "asleep"):
        one, ten = (
            statistics.median(wall_time(lines(tool, [(0.3, [])] * n)) for _ in range(3)) for n in (1, 10)
        )
        print(f"{tool}: ten independent 300 ms calls / one call: {ten / one:.3f} (target 1.2)")
        graphs = {
            "random graphs of 5 to 40 calls": [random_graph(rng, size) for size in (5, 10, 20, 30, 40, 40)],
            "a chain of 100 calls of 20 ms": [[(0.02, range(max(0, n - 1), n)) for n in range(100)]],
            "100 calls of 300 ms into one": [[(0.3, [])] * 100 + [(0.3, range(100))]],
        }
        for name, group in graphs.items():
            ratios = []
            for graph in group:
                plan = rng.sample(lines(tool, graph), len(graph))
                ratios.append(wall_time(plan, max_concurrency=max(16, len(graph))) / critical_path(graph))
            print(f"{tool}: {name}, worst time / critical path: {max(ratios):.3f} (target 1.2)")
    small, large = (min(parse_time(size) for _ in range(7)) / size for size in (100, 1000))
    print(f"parsing, time a call at 1,000 calls / at 100: {large / small:.2f} ({large * 1e6:.0f} µs a call)")


if __name__ == "__main__":
    main()
