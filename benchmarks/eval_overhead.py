"""What an evaluation costs beside its model: time for each item, and memory as the items go by.

python benchmarks/eval_overhead.py [ITEMS]
"""

import sys
import time

import psutil

from langcode.evals import evaluate


def main(items: int) -> None:
    host = psutil.Process()
    resident = []

    async def model(messages):
        if (
            len(resident) < 2
            and f"Item {items // 10 if not resident else items - 1}." in messages[-1]["content"]
        ):
            family = [host, *host.children(recursive=True)]
            resident.append((host.memory_info().rss, len(family), host.num_fds()))
        return "```python\ndef double(x):\n    return 2 * x\n```"

    tests = {"tests": "assert double(1) == 2", "hidden_tests": "assert double(4) == 8"}
    questions = [{"question": f"Item {number}. Write double.", **tests} for number in range(items)]
    started = time.perf_counter()
    results = evaluate(questions, model, strategies=["full"], concurrency=1)
    seconds = time.perf_counter() - started
    assert results.summary().loc["hidden_tests", "full"]["count"] == items

    print(f"{items} items on one worker: {seconds / items:.3f} s each")
    for label, (memory, processes, files) in zip(("a tenth", "the end"), resident, strict=True):
        print(f"at {label}: {memory / 2**20:.1f} MiB, {processes} processes, {files} open files")
    print(f"memory at the end / at a tenth: {resident[1][0] / resident[0][0]:.3f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
