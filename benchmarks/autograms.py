"""The autogram interpreter beside CPython on the same source, in CPU time.

python benchmarks/autograms.py
"""

import time
import tracemalloc

from langcode.autograms import AutogramConfig, MemoryObject, read_autogram

SOURCE = """
def loop(n):
    total = 0
    for i in range(n):
        if i % 3:
            total += i
    return total

def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
"""
CHAT = "while True: exec_node(action='chat_exact', instruction='Go on.')"


def best_seconds(function, *args, repeats=3):
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        function(*args)
        seconds.append(time.process_time() - start)
    return min(seconds)


def main():
    autogram = read_autogram(SOURCE + CHAT, autogram_config=AutogramConfig(max_steps=10**9))
    native = {}
    exec(SOURCE, native)

    print(f"{'':22}      nodes    nodes/s  of them Python  x CPython  ns/node  peak KiB")
    for name, n in [("loop", 10_000), ("loop", 100_000), ("loop", 1_000_000), ("fibonacci", 22)]:
        _, memory = autogram.reply()
        tracemalloc.start()
        value = autogram.apply_fn(name, [n], memory)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert value == native[name](n)
        visits = memory._conversation.state.visits
        nodes = visits.total()
        python = sum(
            count for key, count in visits.items() if autogram.nodes[key].action == "python_function"
        )
        ours, theirs = best_seconds(autogram.apply_fn, name, [n]), best_seconds(native[name], n)
        print(
            f"{f'{name}({n:,})':22}{nodes:>11,}{nodes / ours:>11,.0f}{python / ours:>16,.0f}"
            f"{ours / theirs:>11.0f}{ours / nodes * 1e9:>9.0f}{peak / 1024:>10.0f}"
        )

    memory = None
    for turns in range(1, 1001):
        _, memory = autogram.reply("Some words from the user.", memory)
        if turns in (10, 1000):
            saved = memory.to_json()
            turn = best_seconds(autogram.reply, "More.", MemoryObject.from_json(saved, autogram), repeats=20)
            save, load = best_seconds(memory.to_json), best_seconds(MemoryObject.from_json, saved, autogram)
            print(
                f"After {turns:,} turns: a turn {turn * 1e3:.2f} ms, "
                f"saving {save * 1e3:.1f} ms, loading {load * 1e3:.1f} ms"
            )


if __name__ == "__main__":
    main()
