"""Many sessions printing at once: through `langcode serve`, and through `stream_cell` in this process.

Each line holds its number and the clock at the moment of its `print`. The ways take turns, round by round.
The target is a median delay within 3 times that of `stream_cell`.
"""

import argparse
import asyncio
import contextlib
import json
import os
import secrets
import statistics
import subprocess
import sys
import time

import httpx2

from langcode.jupyter import KernelPool

CELL = """
import time
for number in range({lines}):
    time.sleep(max(0, {start} + number * {interval} - time.monotonic()))
    print(number, time.monotonic(), flush={flush})
"""


class Listener:
    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.delays: list[float] = []
        self._partial = ""

    def hear(self, text: str) -> None:
        now = time.monotonic()
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            number, printed_at = line.split()
            self.numbers.append(int(number))
            self.delays.append(now - float(printed_at))

    def hear_sse(self, line: str) -> None:
        if line.startswith("data: ") and (event := json.loads(line[6:]))["type"] == "execution_event":
            self.hear(event["content"])


async def direct(jupyter, code: str, listener: Listener) -> None:
    async with jupyter.stream_cell(code) as stream:
        async for event in stream:
            listener.hear(event.content)


async def served(session, code: str, listener: Listener) -> None:
    client, session_id = session
    async with client.stream("POST", f"/sessions/{session_id}/cells", json={"code": code}) as response:
        async for line in response.raise_for_status().aiter_lines():
            listener.hear_sse(line)


async def served_plainly(session, code: str, listener: Listener) -> None:
    """Over a bare socket, so that the delay is the server's and not an HTTP library's."""
    client, session_id = session
    reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    body = json.dumps({"code": code})
    writer.write(
        f"POST /sessions/{session_id}/cells HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Authorization: {client.headers['Authorization']}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    async for line in reader:  # The server never ends an HTTP chunk in mid-line.
        listener.hear_sse(line.decode())
    writer.close()


WAYS = {direct: "stream_cell", served_plainly: "SSE, bare socket", served: "SSE, httpx2"}


async def one_round(run, sessions, options: argparse.Namespace) -> list[Listener]:
    interval, start = 1 / options.rate, time.monotonic() + 1
    listeners = [Listener() for _ in sessions]
    async with asyncio.TaskGroup() as group:
        for place, (session, listener) in enumerate(zip(sessions, listeners, strict=True)):
            code = CELL.format(
                lines=options.lines,
                start=start + interval * place / len(sessions),
                interval=interval,
                flush=options.flush,
            )
            group.create_task(run(session, code, listener))
    return listeners


async def measure(url: str, token: str, options: argparse.Namespace) -> bool:
    async with contextlib.AsyncExitStack() as stack:
        pool = await stack.enter_async_context(KernelPool(size=0))
        sessions = {direct: [], served: []}
        for _ in range(options.sessions):
            sessions[direct].append(await stack.enter_async_context(pool.acquire()))
            headers = {"Authorization": f"Bearer {token}"}
            client = httpx2.AsyncClient(base_url=url, headers=headers, timeout=120, trust_env=False)
            await stack.enter_async_context(client)
            sessions[served].append(
                (client, (await client.post("/sessions")).raise_for_status().json()["id"])
            )
        sessions[served_plainly] = sessions[served]
        heard = {run: [] for run in WAYS}
        for _ in range(options.rounds):
            for run, listeners in heard.items():
                listeners += await one_round(run, sessions[run], options)

    medians, faults = {}, 0
    for run, name in WAYS.items():
        delays = [delay * 1000 for listener in heard[run] for delay in listener.delays]
        wrong = sum(listener.numbers != list(range(options.lines)) for listener in heard[run])
        medians[run], faults = statistics.median(delays), faults + wrong
        print(
            f"{name:17} {len(delays):,} lines, {wrong} streams with any lost or misordered; "
            f"median {medians[run]:.2f} ms ({medians[run] / medians[direct]:.2f} times stream_cell's), "
            f"99th percentile {statistics.quantiles(delays, n=100)[-1]:.1f} ms"
        )
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=50)
    parser.add_argument("--rate", type=float, default=10, help="lines a second, for each session")
    parser.add_argument("--lines", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flush", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    command = [sys.executable, "-m", "langcode", "serve", "--port=0", f"--max-sessions={options.sessions}"]
    token = secrets.token_urlsafe()
    environ = os.environ | {"LANGCODE_TOKEN": token}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environ) as server:
        try:
            is_intact = asyncio.run(measure(server.stdout.readline().strip(), token, options))
        finally:
            server.terminate()
    sys.exit(0 if is_intact else 1)


if __name__ == "__main__":
    main()
