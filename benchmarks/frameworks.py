"""A step through our smolagents executor beside smolagents' own, the tokens of tools as code, and `langcode run`.

python benchmarks/frameworks.py [--steps 300] [--records 1000] [--starts 7]

No model is called. The token counts are those of the shortest conversation that does the task each way.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from smolagents import FinalAnswerTool, LocalPythonExecutor

from langcode.frontends.smolagents import Executor
from langcode.jupyter import Jupyter
from langcode.tools import Catalog

STEPS = {
    "a print": "total = sum(range(100))\nprint(total)",
    "a value": "total + 1",
    "a final answer": "final_answer(total)",
    "a loop of 2,000": "n = 0\nfor i in range(2000):\n    n += i * i\nprint(n)",
}
PAGE = 100
QUESTION = "What is the total amount of the orders in each region?"
CODE = """
from collections import Counter
from itertools import count, takewhile

def everything(tool):
    return [row for rows in takewhile(bool, (tool(page=n) for n in count())) for row in rows]

region = {each["id"]: each["region"] for each in everything(shop.customers)}
totals = Counter()
for order in everything(shop.orders):
    totals[region[order["customer"]]] += order["amount"]
print(sorted(totals.items()))
"""


def compare_steps(repeats):
    with Jupyter.local() as plain, Jupyter.local() as undoing:
        executors = {
            "smolagents": LocalPythonExecutor([]),
            "ours": Executor(plain),
            "ours, with rollback": Executor(undoing, rollback=True),
        }
        for executor in executors.values():
            executor.send_tools({"final_answer": FinalAnswerTool()})
        print(f"{'Median ms of a step':20}", *(f"{name:>20}" for name in executors), f"{'ours - theirs':>15}")
        for title, code in STEPS.items():
            medians, outcomes = [], []
            for executor in executors.values():
                outcome = executor(code)
                outcomes.append((outcome.logs.strip(), outcome.is_final_answer, outcome.output))
                times = []
                for _ in range(max(3, repeats // 20 if "loop" in title else repeats)):
                    start = time.perf_counter()
                    executor(code)
                    times.append(1000 * (time.perf_counter() - start))
                medians.append(statistics.median(times))
            assert outcomes[0] == outcomes[1] == outcomes[2], outcomes
            print(f"{title:20}", *(f"{each:20.2f}" for each in medians), f"{medians[1] - medians[0]:+15.2f}")


def compare_tokens(records, count_tokens):
    chance = random.Random(0)
    regions = ["east", "north", "south", "west"]
    people = [{"id": n, "region": chance.choice(regions)} for n in range(records // 10)]
    sales = [
        {"id": n, "customer": chance.randrange(len(people)), "amount": chance.randrange(1, 500)}
        for n in range(records - len(people))
    ]
    server = MCPServer("shop", log_level="ERROR")

    @server.tool()
    def customers(page: int) -> list[dict[str, int | str]]:
        """100 customers, each with id and region. Pages count from 0, and are empty after the last."""
        return people[page * PAGE :][:PAGE]

    @server.tool()
    def orders(page: int) -> list[dict[str, int]]:
        """100 orders, each with id, customer and amount. Pages count from 0, and are empty after the last."""
        return sales[page * PAGE :][:PAGE]

    totals = {
        name: sum(s["amount"] for s in sales if people[s["customer"]]["region"] == name) for name in regions
    }
    answer = str(sorted((name, total) for name, total in totals.items() if total))
    with Jupyter.local() as jupyter:
        tools = jupyter.expose_mcp(server)
        printed = jupyter.run_cell(CODE).text.strip()
        assert printed == answer, printed
        # The kindest case for plain calls: all pages are asked for in one turn, and the sums are right.
        calls, results = [], []
        for name, rows in (("customers", people), ("orders", sales)):
            for page in range(-(-len(rows) // PAGE)):
                calls.append(json.dumps({"name": name, "arguments": {"page": page}}))
                results.append(json.dumps(jupyter.evaluate(f"shop.{name}({page})"), separators=(",", ":")))
    prompt = count_tokens(Catalog(tools).describe() + QUESTION)

    def conversation(written, read):
        """Two requests: the second reads the first again, with its reply and the results."""
        return 2 * prompt + 2 * count_tokens(written) + count_tokens(read) + count_tokens(answer)

    as_code, as_calls = conversation(CODE, printed), conversation("".join(calls), "".join(results))
    print(f"\nTokens to join and total {records:,} records: {as_code:,} as code, {as_calls:,} as tool calls")
    print(f"Tool calls take {as_calls / as_code:.1f} times as many.")


def compare_starts(repeats):
    """A stock kernel is timed twice: as a whole process, like ours, and from after its client's imports."""
    stock = (
        "import time; from baseline import Baseline; start = time.perf_counter(); kernel = Baseline(); "
        "kernel.run('print(1)'); print(time.perf_counter() - start); kernel.close()"
    )
    ours, whole, inner = [], [], []
    for _ in range(repeats):
        for times, arguments in ((ours, ["-m", "langcode", "run", "-c", "print(1)"]), (whole, ["-c", stock])):
            start = time.perf_counter()
            printed = subprocess.check_output([sys.executable, *arguments], cwd=Path(__file__).parent)
            times.append(time.perf_counter() - start)
        inner.append(float(printed))
    command, process, kernel = map(statistics.median, (ours, whole, inner))
    print(
        f"\nlangcode run -c 'print(1)': {command:.2f} s. That is {command / kernel:.2f} times a stock kernel's"
    )
    print(
        f"start ({kernel:.2f} s), and {command / process:.2f} times a whole process that uses one ({process:.2f} s)."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--starts", type=int, default=7)
    parser.add_argument("--records", type=int, default=1000)
    parser.add_argument(
        "--tokenizer", default="openai-community/gpt2", help="A model's name, or a tokenizer.json."
    )
    options = parser.parse_args()
    from tokenizers import Tokenizer

    load = Tokenizer.from_file if options.tokenizer.endswith(".json") else Tokenizer.from_pretrained
    tokenizer = load(options.tokenizer).compile()
    compare_steps(options.steps)
    compare_tokens(options.records, lambda text: len(tokenizer.encode(text).ids))
    print(f"The tokenizer is that of {options.tokenizer}.")
    compare_starts(options.starts)


if __name__ == "__main__":
    main()
