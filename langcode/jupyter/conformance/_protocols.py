"""Cases for an executor's optional methods."""

import anyio

from langcode._support.loops import call_user
from langcode.jupyter._adapter import ExecutorAdapter, release
from langcode.jupyter._output.events import ExecutionEvent, ExecutionResult
from langcode.jupyter.conformance._capabilities import needs


class ProtocolCases:
    """A part of `ExecutorSuite`."""

    @needs("stream_cell")
    async def test_output_is_streamed_while_the_cell_runs(self, kernel: ExecutorAdapter) -> None:
        arrivals: list[tuple[str, float]] = []

        async def keep(event: ExecutionEvent) -> None:
            arrivals.append((event.content, anyio.current_time()))

        result = await kernel.run_cell(
            "print('first', flush=True); time.sleep(0.6); print('last')", on_event=keep
        )
        assert "".join(text for text, _ in arrivals).split() == result.text.split() == ["first", "last"]
        assert arrivals[-1][1] - arrivals[0][1] > 0.1

    @needs("stop_execution")
    async def test_a_stop_ends_the_running_cell(self, kernel: ExecutorAdapter) -> None:
        results: list[ExecutionResult] = []

        async def run() -> None:
            results.append(await kernel.run_cell("time.sleep(600)", 60))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
            await anyio.sleep(1)
            while not results:  # A stop that comes before the cell has begun may do nothing.
                await call_user(kernel.executor.stop_execution)  # type: ignore[attr-defined]
                await anyio.sleep(0.3)
        assert (results[0].error, results[0].status != "timeout") == (True, True)
        assert (await kernel.run_cell("print('next')")).text.strip() == "next"

    @needs("checkpoint")
    async def test_a_checkpoint_can_be_restored_again_and_again(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell("rows = [1, 2]; alias = rows\ndef grow(): rows.append(3)")
        point = await kernel.checkpoint()
        for _ in range(2):
            await kernel.run_cell("grow(); del alias; added = 1")
            assert await kernel.evaluate("rows") == [1, 2, 3]
            await kernel.restore(point)
            assert await kernel.evaluate("[rows, alias is rows, 'added' in globals()]") == [
                [1, 2],
                True,
                False,
            ]
        await release(point)

    @needs("variables")
    async def test_variables_are_listed_with_their_types(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell("listed = [1, 2]; unlisted = 1; del unlisted")
        variables = await kernel.invoke("variables")
        assert (variables["listed"].type, "unlisted" in variables) == ("list", False)

    @needs("expose")
    async def test_a_cell_calls_an_exposed_function_on_the_host(self, kernel: ExecutorAdapter) -> None:
        asked: list[str] = []

        def price_of(item: str) -> int:
            """Look up a price."""
            asked.append(item)
            return 4

        await kernel.invoke("expose", price_of)
        assert (await kernel.run_cell("print(price_of(item='tea') + 1)")).text.strip() == "5"
        assert asked == ["tea"]
