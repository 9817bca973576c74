"""Many conversations at once, streaming, and cancellation."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anyio
import pytest

from langcode.autograms import AutogramConfig, read_autogram
from langcode.errors import AutogramError, UsageError
from langcode.models import ModelReply
from tests.autograms.support import FIBONACCI, compiled, say, talk

ECHO = f"""
class Log:
    lines = []
while True:
    {say("$Log")}
    Log.lines.append(_last_user_reply)
    exec_node(action="thought", instruction="x")
    lines = Log.lines
    {say("$lines")}
"""
CHAT = f"seen = []\nwhile True:\n {say('first')}\n seen.append(1)\n exec_node(action='chat', instruction='x')"


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


class Pieces:
    """Writes its pieces, then waits for ever if `hangs`."""

    def __init__(self, pieces, hangs=False):
        self.pieces, self.hangs = pieces, hangs

    async def generate(self, request, on_text=None):
        for piece in self.pieces if on_text else ():
            await on_text(piece)
        if self.hangs:
            await anyio.sleep_forever()
        return ModelReply("".join(self.pieces))


def test_threads_share_nothing():
    together = threading.Barrier(8, timeout=60)
    autogram = read_autogram(ECHO, lambda messages: str(together.wait()))
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda n: talk(autogram, str(n))[0][-1], range(8)))
    assert texts == [f"['{n}']" for n in range(8)]


@pytest.mark.anyio
async def test_tasks_share_nothing():
    count, arrived, everyone, texts = 60, [], anyio.Event(), {}

    async def model(messages):
        arrived.append(1)
        if len(arrived) == count:
            everyone.set()
        await everyone.wait()
        return "ok"

    async def converse(n):
        _, memory = await autogram.areply()
        texts[n], _ = await autogram.areply(str(n), memory)

    autogram = read_autogram(ECHO, model)
    async with anyio.create_task_group() as group:
        for n in range(count):
            group.start_soon(converse, n)
    assert texts == {n: f"['{n}']" for n in range(count)}


@pytest.mark.anyio
async def test_the_other_async_forms():
    assert await compiled(FIBONACCI)[0].aapply_fn("fibonacci", [7]) == 8
    autogram, _ = compiled(say("Tea?"), ["Please."])
    assert await autogram.asimulate_user((await autogram.areply())[1]) == ("Please.", "quit", True)
    with pytest.raises(AutogramError, match="ZeroDivisionError"):
        await compiled("1 / 0")[0].areply()


def test_a_sync_turn_runs_python_on_the_callers_thread():
    with closing(sqlite3.connect(":memory:")) as db:
        autogram, _ = compiled(
            f"n = db.execute('select 7').fetchone()\n{say('$n')}", python_modules={"db": db}
        )
        assert autogram.reply()[0] == "(7,)"


@pytest.mark.parametrize(
    ("pieces", "streamed"),
    [
        ([" Ag", "ent", ": ", "Hel", "lo ", "there", "\n"], ["Hel", "lo", " there"]),
        (["Ag", "ain", " now"], ["Again", " now"]),
        (["Age"], ["Age"]),
    ],
)
def test_a_stream_adds_up_to_the_reply_and_has_no_thoughts(pieces, streamed):
    source = "exec_node(action='thought', instruction='x')\nexec_node(action='chat', instruction='x')"
    with read_autogram(source, Pieces(pieces)).stream() as stream:
        assert list(stream) == streamed
    assert stream.result[0] == "".join(streamed)


def test_closing_a_stream_undoes_its_turn():
    autogram = read_autogram(CHAT, Pieces(["Hello"], hangs=True))
    _, memory = autogram.reply()
    before = memory.to_json()
    with autogram.stream("hi", memory) as stream:
        assert next(stream) == "Hello"
        with pytest.raises(UsageError, match="middle of a turn"):
            autogram.reply("too soon", memory)
    assert memory.to_json() == before


@pytest.mark.anyio
async def test_leaving_an_async_stream_undoes_its_turn():
    autogram = read_autogram(CHAT, Pieces(["Hello"], hangs=True))
    async with autogram.astream() as stream:
        assert [piece async for piece in stream] == ["first"]
    memory = stream.result[1]
    before = memory.to_json()
    async with autogram.astream("hi", memory) as stream:
        assert await anext(stream) == "Hello"
    assert memory.to_json() == before


def test_cancelling_a_task_stops_a_busy_loop():
    started = threading.Event()
    config = AutogramConfig(python_modules={"started": started}, max_steps=10**12)
    autogram = read_autogram(
        f"n = 0\n{say('x')}\nwhile True:\n n += 1\n started.set()", autogram_config=config
    )
    _, memory = autogram.reply()

    async def cancel():
        task = asyncio.create_task(autogram.areply("", memory))
        await asyncio.to_thread(started.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    assert memory.get_variable_dict() == {"n": 0}
