import io
import threading

import anyio
import pytest

from langcode.jupyter import AsyncJupyter

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])]


async def test_every_call(tmp_path):
    async with AsyncJupyter.local(cwd=tmp_path) as jupyter:
        before = await jupyter.files.list()
        await jupyter.set("x", [1])
        await jupyter.files.write("a", "text")
        assert (await jupyter.get("x"), list(await jupyter.variables())) == ([1], ["x"])
        assert [file.path for file in await jupyter.files.changed(before)] == ["a"]
        assert await jupyter.files.read("a") == b"text"
        assert (await jupyter.files.download("a", tmp_path / "b")).read_text() == "text"


async def test_a_cancelled_write_leaves_no_trace(tmp_path):
    begun = threading.Event()

    class Endless(io.RawIOBase):
        def read(self, size):
            if any(tmp_path.iterdir()):
                begun.set()
            return b"x"

    async with AsyncJupyter.local(cwd=tmp_path) as jupyter:
        await jupyter.set("kept", 1)
        async with anyio.create_task_group() as group:
            group.start_soon(jupyter.files.write, "a", Endless())
            assert await anyio.to_thread.run_sync(begun.wait, 20)
            group.cancel_scope.cancel()
        assert (await jupyter.files.list(hidden=True), await jupyter.get("kept")) == ([], 1)
