"""Reading a kernel's output pipes when they were filled before the host looked, as happens when the host is busy."""

import json
import os

import anyio
import pytest

from langcode._kernel.shell.output import OutputPipe
from langcode._support.loops import core
from langcode.jupyter._backends.forked import output_pipes


def message(kind, **content):
    return json.dumps({"msg_type": kind, "parent_header": {"msg_id": "cell"}, "content": content}).encode()


def read(write):
    async def scenario():
        delivered, pipe = [], OutputPipe()
        pipes = output_pipes.OutputPipes(delivered.append, 4096)
        pipe.connect(pipes.far_ends[0], pipes.mark)
        write(pipe, pipes.far_ends[1])
        with anyio.fail_after(30):
            while not delivered or delivered[-1]["content"] != {"execution_state": "idle"}:
                await anyio.sleep(0.001)
        pipes.close()
        return [item["content"] for item in delivered if item["parent_header"].get("msg_id") == "cell"][1:-1]

    return core.run(scenario)


def test_raw_stderr_belongs_to_the_cell_however_late_it_is_read():
    def write(pipe, stderr):
        os.write(stderr, b"err")  # First, so that this pipe is the first to be reported as readable.
        pipe.write_message(message("status", execution_state="busy"))
        pipe.write_message(message("status", execution_state="idle"))

    assert read(write) == [{"name": "stderr", "text": "err"}]


@pytest.mark.parametrize("read_bytes", [1, 7, 1 << 16])
def test_frames_and_characters_survive_any_cut(read_bytes, monkeypatch):
    monkeypatch.setattr(output_pipes, "_READ_BYTES", read_bytes)

    def write(pipe, stderr):
        pipe.write_message(message("status", execution_state="busy"))
        pipe.write_stream("stdout", "é".encode() + b"\xff")
        pipe.write_stream("stderr", b"warning")
        pipe.write_message(message("display_data", data="x" * 9000))
        pipe.write_message(message("status", execution_state="idle"))

    *texts, display = read(write)
    assert "".join(piece["text"] for piece in texts) == "é\ufffdwarning"
    assert (texts[-1]["name"], display) == ("stderr", {"data": "x" * 9000})
