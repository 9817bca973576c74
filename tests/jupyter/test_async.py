import anyio
import pytest

from langcode.errors import CellTimeoutError, KernelError, SessionClosedError
from langcode.jupyter import AsyncJupyter, Jupyter

pytestmark = pytest.mark.anyio

WAITS = "import time; print('begun'); time.sleep(600)"


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def test_cells_streams_and_time_travel(tmp_path):
    seen = []

    async def handler(event):
        seen.append(event.content)

    async with AsyncJupyter.local(event_handler=handler) as jupyter:
        assert (await jupyter.run_cell("x = 1; x")).text == "1"
        point = await jupyter.checkpoint()
        async with jupyter.stream_cell("x = 2; x") as stream:
            assert [event.content async for event in stream] == ["2"]
        async with await jupyter.fork() as branch:
            await jupyter.restore(point)
            assert [(await each.run_cell("x")).text for each in (jupyter, branch)] == ["1", "2"]
        with pytest.raises(CellTimeoutError):
            await jupyter.run_cell("import time; time.sleep(600)", 200)
        assert (await jupyter.to_notebook(tmp_path / "run.ipynb")).exists()
        await jupyter.restart()
        assert (await jupyter.run_cell("x")).error
    assert seen[:4] == ["1", "2", "1", "2"]


async def test_cancelling_stops_that_cell_alone():
    async with AsyncJupyter.local() as jupyter:
        with anyio.CancelScope() as scope:
            jupyter.event_handler = lambda event: scope.cancel()
            await jupyter.run_cell(f"x = 1; {WAITS}")
        jupyter.event_handler = None
        assert scope.cancelled_caught
        assert (await jupyter.run_cell("x")).text == "1"


async def test_a_session_outlives_the_task_that_opened_it():
    sessions = []

    async def open_one():
        sessions.append(await AsyncJupyter.local())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(open_one)
    assert (await sessions[0].run_cell("1")).text == "1"
    await sessions[0].aclose()
    with pytest.raises(SessionClosedError):
        await sessions[0].run_cell("1")


async def test_a_hold_goes_ahead_of_other_callers():
    with Jupyter.local() as blocking:
        async with blocking.as_async().hold() as held:
            await held.run_cell("order = []")
            outsider = blocking.stream_cell("order + ['outsider']")
            blocking.stop_execution()
            await held.run_cell("order.append('held')")
        assert [event.content for event in outsider] == ["['held', 'outsider']"]
        assert (await held.run_cell("1")).text == "1"


async def test_a_query_is_silent_and_can_fail_or_be_cancelled():
    async with AsyncJupyter.local() as jupyter:
        await jupyter.run_cell("x = 'é\\n'")
        assert await jupyter.evaluate("[x, {'a': None}]") == ["é\n", {"a": None}]
        with pytest.raises(KernelError, match="ZeroDivisionError"):
            await jupyter.evaluate("1 / 0")
        with anyio.move_on_after(0.2):
            await jupyter.evaluate("__import__('time').sleep(600)")
        assert (await jupyter.run_cell("len(x), len(In)")).text == "(2, 3)"
