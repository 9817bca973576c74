import asyncio
import threading
from datetime import timedelta

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from langcode.coa import CoAAgent
from langcode.errors import ModelError
from langcode.models import ModelReply
from tests.coa.kit import TOOLS, agent_for, run, statuses


def calls(count, source):
    return " ".join(f"[FUNC {source} = y{n}]" for n in range(1, count + 1))


def chain(length):
    return ["[FUNC add(0, 1) = y1]", *(f"[FUNC add(y{n}, 1) = y{n + 1}]" for n in range(1, length))]


class Writer:
    """A model that is one async function of `on_text`."""

    def __init__(self, write):
        self._write = write

    async def generate(self, request, on_text=None):
        return ModelReply(await self._write(on_text) or "")


def test_independent_sync_calls_run_at_once():
    barrier = threading.Barrier(10, timeout=60)
    reply = run(calls(10, "wait()"), tools=[barrier.wait])
    assert sorted(call.result for call in reply.calls) == list(range(10))


@pytest.mark.anyio
async def test_a_call_waits_for_its_own_inputs_and_not_for_its_level():
    gate = anyio.Event()

    async def slow():
        await gate.wait()

    async def release(after):
        gate.set()

    plan = "[FUNC slow() = y1] [FUNC release(y3) = y2] [FUNC add(1, 2) = y3]"
    assert (await agent_for(plan, tools=[*TOOLS, slow, release]).arun("q")).success


@pytest.mark.anyio
async def test_calls_run_while_the_plan_is_being_written():
    ran = anyio.Event()

    async def mark(value):
        ran.set()
        return value

    async def write(on_text):
        for character in "[FUNC add(1, 2) = y1] [FUNC mark(y1) = y2]":
            await on_text(character)
        await ran.wait()
        await on_text(" so y2")

    assert (await CoAAgent(Writer(write), [*TOOLS, mark], refine=False).arun("q")).answer == "3 3 so 3"


def test_a_model_that_does_not_stream():
    async def write(on_text):
        return "[FUNC add(1, 2) = y1]"

    assert CoAAgent(Writer(write), TOOLS, refine=False).run("q").answer == "3"


@pytest.mark.anyio
async def test_concurrency_is_bounded():
    running, counts = set(), []

    async def work():
        running.add(token := object())
        await anyio.wait_all_tasks_blocked() if not counts else await anyio.lowlevel.checkpoint()
        counts.append(len(running))
        running.remove(token)

    await agent_for(calls(12, "work()"), tools=[work], max_concurrency=3).arun("q")
    assert (len(counts), max(counts)) == (12, 3)


@pytest.mark.anyio
async def test_each_call_has_a_timeout():
    gate = threading.Event()

    async def quick():
        return 1

    plan = "[FUNC wait() = y1] [FUNC sleep_forever() = y2] [FUNC quick() = y3]"
    tools = [gate.wait, anyio.sleep_forever, quick]
    reply = await agent_for(plan, tools=tools, timeout=timedelta(milliseconds=50), max_concurrency=1).arun(
        "q"
    )
    gate.set()
    assert [call.error for call in reply.calls] == ["It did not finish within 50 ms."] * 2 + [None]


def test_a_failure_skips_only_its_dependents():
    reply = run("[FUNC fail() = y1] [FUNC echo(y1) = y2] [FUNC echo([y2]) = y3] [FUNC echo(4) = y4]")
    assert statuses(reply) == {"y1": "failed", "y2": "skipped", "y3": "skipped", "y4": "ok"}
    assert reply.problems == ["[FUNC fail() = y1]: RuntimeError: no luck"]
    assert isinstance(reply.calls[0].exception, RuntimeError)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (SystemExit(3), "SystemExit: 3"),
        (asyncio.CancelledError(), "CancelledError"),
        (TimeoutError("upstream"), "TimeoutError: upstream"),
        (ExceptionGroup("tasks", [KeyError("a")]), "KeyError: 'a'"),
    ],
)
def test_whatever_a_tool_raises_is_a_failed_call(error, message):
    async def throw():
        raise error

    reply = run("[FUNC throw() = y1] [FUNC echo(y1) = y2]", tools=[*TOOLS, throw])
    assert reply.problems == [f"[FUNC throw() = y1]: {message}"]
    assert reply.calls[1].status == "skipped"


@given(st.lists(st.lists(st.integers(0, 7), max_size=3), min_size=1, max_size=7))
def test_any_graph_runs_exactly_the_calls_whose_inputs_can_exist(inputs):
    async def total(values: list[int]):
        return 1 + sum(values)

    expected = {}
    for _ in inputs:
        for n, needs in enumerate(inputs):
            if expected.keys() >= set(needs):
                expected[n] = 1 + sum(expected[need] for need in needs)
    plan = "\n".join(
        f"[FUNC total([{', '.join(f'y{i}' for i in it)}]) = y{n}]" for n, it in enumerate(inputs)
    )
    reply = run(plan, tools=[total])
    assert {n: call.result for n, call in enumerate(reply.calls) if call.status == "ok"} == expected
    assert reply.success == (len(expected) == len(inputs))


def test_the_largest_and_the_deepest_plan_run():
    assert run(calls(1000, "add(1, 2)")).answer.split() == ["3"] * 1000
    assert run("".join(reversed(chain(100)))).calls[0].result == 100


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (calls(1001, "add(1, 2)"), "more than 1,000 calls"),
        ("".join(chain(101)), "chain of more than 100"),
        ("".join(reversed(chain(101))), "chain of more than 100"),
        ("x" * 1_000_001, "longer than 1,000,000"),
    ],
    ids=["calls", "depth", "depth backwards", "characters"],
)
def test_a_plan_past_a_limit_is_refused(plan, message):
    reply = run(plan)
    (problem,) = reply.problems
    assert message in problem
    assert all(call.status == "skipped" for call in reply.calls[1:])


@pytest.mark.anyio
async def test_a_model_that_never_stops_is_stopped():
    async def write(on_text):
        for n in range(10**9):
            await on_text(f"[FUNC add(1, 2) = y{n}]")
            await anyio.lowlevel.checkpoint()

    reply = await CoAAgent(Writer(write), TOOLS, max_calls=5, max_repairs=0).arun("q")
    assert "more than 5 calls" in reply.answer
    assert len(reply.calls) == 5


@pytest.mark.anyio
async def test_a_model_error_comes_out_as_itself_and_cancels_the_calls():
    async def write(on_text):
        await on_text("[FUNC sleep_forever() = y1]")
        raise ModelError("gone")

    with pytest.raises(ModelError, match="gone"):
        await CoAAgent(Writer(write), [anyio.sleep_forever], timeout=None).arun("q")


def test_closing_a_stream_cancels_its_calls():
    started, cancelled = threading.Event(), threading.Event()

    async def hang():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    with agent_for("[FUNC hang() = y1]", tools=[hang], timeout=None).stream("q"):
        assert started.wait(60)
    assert cancelled.wait(60)
