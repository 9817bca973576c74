"""The web app under load, across a restart, and with many sessions parked. It fails if anything is lost.

streaming  Many sessions print at once, through `langcode serve` and through `stream_cell` in this process.
           Each line holds its number and the clock at its `print`. The target is a median delay within
           3 times that of `stream_cell`.
restart    SIGTERM reaches a server with live sessions, and a new server must have every variable and file.
parking    Parked sessions must hold no process, and cost the server no more memory than 10 live ones.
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
import tempfile
import time

import httpx2
import psutil

from langcode.jupyter import KernelPool

CELL = """
import time
for number in range({lines}):
    time.sleep(max(0, {start} + number * {interval} - time.monotonic()))
    print(number, time.monotonic(), flush={flush})
"""
FILL = "name = {0!r}; rows = list(range(1000)); total = lambda: sum(rows); open('name', 'w').write(name)"
CHECK = "name == open('name').read() == {0!r} and total() == 499500"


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
    interval, start = 1 / options.rate, time.monotonic() + 1 + len(sessions) / 100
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


@contextlib.contextmanager
def server(*flags: str):
    """Gives the process of `langcode serve`, and a function that makes a client for it."""
    token = secrets.token_urlsafe()
    command = [sys.executable, "-m", "langcode", "serve", "--port=0", "--max-sessions=10000", *flags]
    environ = os.environ | {"LANGCODE_TOKEN": token}
    with psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=environ
    ) as process:
        try:
            url, headers = process.stdout.readline().strip(), {"Authorization": f"Bearer {token}"}
            # Without `verify`, each client spends 20 ms on certificates that loopback has no use for.
            yield (
                process,
                lambda: httpx2.AsyncClient(
                    base_url=url, headers=headers, timeout=300, trust_env=False, verify=False
                ),
            )
        finally:
            if process.poll() is None:
                process.terminate()


async def open_session(client) -> str:
    return (await client.post("/sessions")).raise_for_status().json()["id"]


async def value_of(client, session_id: str, code: str) -> str:
    response = await client.post(f"/sessions/{session_id}/cells", json={"code": code})
    return json.loads(response.raise_for_status().text.rpartition("\ndata: ")[2].partition("\n")[0])["text"]


async def each(work, items, at_once: int = 4) -> list:
    places = asyncio.Semaphore(at_once)

    async def in_turn(item):
        async with places:
            return await work(item)

    return await asyncio.gather(*map(in_turn, items))


async def streaming(options: argparse.Namespace) -> bool:
    async with contextlib.AsyncExitStack() as stack:
        _, connect = stack.enter_context(server())
        pool = await stack.enter_async_context(KernelPool(size=0))
        sessions = {direct: [], served: []}
        for _ in range(options.sessions):
            sessions[direct].append(await stack.enter_async_context(pool.acquire()))
            client = await stack.enter_async_context(connect())
            sessions[served].append((client, await open_session(client)))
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


async def restart(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as state_dir:
        with server(f"--state-dir={state_dir}") as (process, connect):
            async with connect() as client:
                ids = await each(lambda _: open_session(client), range(options.live))
                await each(lambda name: value_of(client, name, FILL.format(name)), ids)
            began = time.monotonic()
            process.terminate()
            process.wait()
            seconds = time.monotonic() - began
        with server(f"--state-dir={state_dir}") as (_, connect):
            async with connect() as client:
                found = await each(lambda name: value_of(client, name, CHECK.format(name)), ids)
    intact = found.count("True")
    print(
        f"restart: {intact} of {len(ids)} sessions kept every variable and file; shutting down took {seconds:.1f} s"
    )
    return intact == len(ids)


async def parking(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as state_dir, server(f"--state-dir={state_dir}") as (process, connect):

        async def use(_: object) -> str:
            session_id = await open_session(client)
            await value_of(client, session_id, FILL.format(session_id))
            return session_id

        async def park(session_id: str) -> str:
            (await client.post(f"/sessions/{session_id}/park")).raise_for_status()
            return session_id

        async def use_and_park(_: object) -> str:
            return await park(await use(_))

        async def measure() -> tuple[int, float, float]:
            """How many processes the server has besides itself, its own MiB, and theirs with its own."""
            await asyncio.sleep(1)  # For kernels to exit.
            others = process.children(recursive=True)
            sizes = [each.memory_full_info().pss / 2**20 for each in (process, *others)]
            return len(others), process.memory_full_info().uss / 2**20, sum(sizes)

        async with connect() as client:
            await each(use_and_park, range(4))  # Whatever is loaded at first use is loaded now.
            none = await measure()
            ids = await each(use, range(10))
            live = await measure()
            await each(park, ids)
            ids = await each(use_and_park, range(options.parked))
            parked = await measure()
            is_intact = await value_of(client, ids[0], CHECK.format(ids[0])) == "True"
    for name, (processes, own, total) in {
        "none": none,
        "10 live": live,
        f"{options.parked:,} parked": parked,
    }.items():
        print(
            f"parking: {name:13} {processes} other processes; server {own:.1f} MiB, with them {total:.1f} MiB"
        )
    print(f"parking: parked against live, server {parked[1] / live[1]:.2f}, in all {parked[2] / live[2]:.2f}")
    return is_intact and parked[0] <= none[0]


def main() -> None:
    parts = {part.__name__: part for part in (streaming, restart, parking)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--sessions", type=int, default=200, help="that stream at once")
    parser.add_argument("--rate", type=float, default=2.5, help="lines a second, for each session")
    parser.add_argument("--lines", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--flush", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--live", type=int, default=50, help="sessions at the restart")
    parser.add_argument("--parked", type=int, default=1000)
    options = parser.parse_args()
    intact = [asyncio.run(part(options)) for name, part in parts.items() if options.only in (None, name)]
    sys.exit(0 if all(intact) else 1)


if __name__ == "__main__":
    main()
