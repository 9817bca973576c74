"""The web app under load, across a restart, and with many sessions stored. It fails if anything is lost.

streaming  Many sessions print at once: through `stream_cell` in this process, and through a server as its own events,
           as the AI SDK's stream and as AG-UI's. Each line holds its number and the clock at its `print`. For the two
           protocols, a model that answers at once writes the cell. The target is a 99th percentile of delay within
           10 times that of `stream_cell`.
neighbour  One user times a short cell, while another floods output and burns a core. The target is a median within
           twice its quiet value.
listing    One user lists 10 sessions, among 100 and among 10,000. The target is under twice the time.
restart    SIGTERM reaches a server with live sessions, and a new server must have every variable and file.
parking    Parked sessions must hold no process, and cost the server no more memory than 10 live ones.
"""

import argparse
import asyncio
import contextlib
import fcntl
import functools
import itertools
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import psutil

from langcode.jupyter import KernelPool

# Every cell waits at a locked file until all have begun. That file then has the time at which to start.
CELL = """\
import fcntl, time
print("ready", flush=True)
with open({gate!r}) as gate:
    fcntl.flock(gate, fcntl.LOCK_SH)
    start = float(gate.read()) + {offset}
for number in range({lines}):
    time.sleep(max(0, start + number * {interval} - time.monotonic()))
    print(number, time.monotonic(), flush={flush})
"""
WAYS = ("events", "ai-sdk", "ag-ui")
QUESTION = "Run this:\n{}# End"
FLOODS = {
    "lines": "while True: print('flood ' * 12)",
    "displays": "while True: display({'text/html': '<b>flood</b>'}, raw=True)",
    "progress bars": "while True: print('\\r\\x1b[32mflood\\x1b[0m' * 100, end='')",
}
BURN = "print('begun', flush=True)\nwhile True: pass"
FILL = "name = {0!r}; rows = list(range(1000)); total = lambda: sum(rows); open('name', 'w').write(name)"
CHECK = "name == open('name').read() == {0!r} and total() == 499500"


class Listener:
    """Collects the numbers and the delays of one session's lines."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.delays: list[float] = []
        self.is_ready = asyncio.Event()
        self._partial, self._seen = "", set()

    def hear(self, text: str) -> None:
        now = time.monotonic()
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            if line == "ready":
                self.is_ready.set()
            else:
                number, printed_at = line.split()
                self.numbers.append(int(number))
                self.delays.append(now - float(printed_at))

    def hear_again(self, cell: dict) -> None:
        """Hear the new lines in a protocol's update of a cell, which repeats some earlier ones."""
        text = "".join(output["text"] for output in cell["outputs"])
        lines = [
            line for line in text.splitlines(keepends=True) if line.endswith("\n") and line not in self._seen
        ]
        self._seen.update(lines)
        self.hear("".join(lines))


async def post(client, path: str, body: dict):
    """Yield the events of a response. This uses a bare socket, so that the delay is not an HTTP library's."""
    reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port, limit=1 << 24)
    content = json.dumps(body)
    headers = {"host": "localhost", "content-type": "application/json", "content-length": len(content)}
    headers |= {name: value for name, value in client.headers.items() if name in ("authorization", "x-user")}
    lines = [f"POST {path} HTTP/1.0", *(f"{name}: {value}" for name, value in headers.items()), "", content]
    with contextlib.closing(writer):
        writer.write("\r\n".join(lines).encode())
        if b" 200 " not in await reader.readline():
            raise RuntimeError(await reader.read())
        async for line in reader:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])


async def direct(jupyter, code: str, listener: Listener) -> None:
    async with jupyter.stream_cell(code) as stream:
        async for event in stream:
            listener.hear(event.content)


def request_for(way: str, session_id: str, code: str) -> tuple[str, dict]:
    """Return the path and the body of the request that runs a cell in this way."""
    question, name = QUESTION.format(code), secrets.token_hex()
    if way == "ai-sdk":
        message = {"id": name, "role": "user", "parts": [{"type": "text", "text": question}]}
        return "/ai-sdk", {"id": session_id, "messages": [message]}
    if way == "ag-ui":
        message = {"id": name, "role": "user", "content": question}
        return "/ag-ui", {"threadId": session_id, "runId": name, "messages": [message]}
    return f"/sessions/{session_id}/cells", {"code": code}


async def served(way: str, client, session_id: str, code: str, listener: Listener) -> None:
    async for event in post(client, *request_for(way, session_id, code)):
        match event:
            case {"type": "execution_event", "content": text}:
                listener.hear(text)
            case {"type": "tool-output-available", "output": cell} | {
                "activityType": "cell",
                "content": cell,
            }:
                listener.hear_again(cell)


async def one_round(run, sessions, options: argparse.Namespace) -> list[Listener]:
    interval, listeners = 1 / options.rate, [Listener() for _ in sessions]
    with tempfile.NamedTemporaryFile("w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        async with asyncio.TaskGroup() as group:
            for place, (session, listener) in enumerate(zip(sessions, listeners, strict=True)):
                offset = interval * place / len(sessions)
                code = CELL.format(gate=gate.name, offset=offset, interval=interval, **vars(options))
                group.create_task(run(session, code, listener))
            for listener in listeners:
                await listener.is_ready.wait()
            print(time.monotonic() + 0.3, file=gate, flush=True)
            fcntl.flock(gate, fcntl.LOCK_UN)
    return listeners


async def echo(messages: list[dict]) -> str:
    """A model whose first reply is the code that the question holds, and whose second is an answer."""
    _, mark, code = messages[-1]["content"].partition("Run this:\n")
    return f"```python\n{code.partition('# End')[0]}```" if mark else "It has run."


def serve(state_dir: str) -> None:
    """Serve as a product would: with its own model and its own way of knowing users, under uvicorn."""
    import uvicorn

    from langcode.frontends._cli.servers import listen
    from langcode.frontends.web import WebLimits, create_app

    async def user_of(request):
        return request.headers.get("x-user")

    app = create_app(
        os.environ["LANGCODE_TOKEN"],
        model=echo,
        state_dir=state_dir,
        web_limits=WebLimits(sessions=10_000),
        authenticate=user_of if os.environ.get("WITH_USERS") else None,
    )
    listener, address = listen("127.0.0.1", 0)
    print(address, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).run([listener])


@contextlib.contextmanager
def server(state_dir: str, *, users: bool = False):
    """Gives a server's process, and a function that makes a client for the operator or for a user."""
    token = secrets.token_urlsafe()
    environ = os.environ | {"LANGCODE_TOKEN": token, "WITH_USERS": "1" if users else ""}
    command = [sys.executable, __file__, f"--serve={state_dir}"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environ) as process:
        url = process.stdout.readline().strip()

        def connect(user: str | None = None) -> httpx2.AsyncClient:
            headers = {"x-user": user} if user else {"Authorization": f"Bearer {token}"}
            # Without `verify`, each client spends 20 ms on certificates that loopback has no use for.
            return httpx2.AsyncClient(
                base_url=url, headers=headers, timeout=300, trust_env=False, verify=False
            )

        try:
            yield process, connect
        finally:
            if process.poll() is None:
                process.kill()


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
        state_dir = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        _, connect = stack.enter_context(server(state_dir))
        pool = await stack.enter_async_context(KernelPool(size=0))
        client = await stack.enter_async_context(connect())
        kernels, ids = await asyncio.gather(
            each(lambda _: stack.enter_async_context(pool.acquire()), range(options.sessions)),
            each(lambda _: open_session(client), range(options.sessions)),
        )
        ways = {"stream_cell": direct}
        ways |= {way: functools.partial(served, way, client) for way in options.way or WAYS}
        heard = {name: [] for name in ways}
        for _ in range(options.rounds):
            for name, run in ways.items():
                heard[name] += await one_round(run, kernels if run is direct else ids, options)
        return report_delays(heard, options.lines)


def report_delays(heard: dict[str, list[Listener]], lines: int) -> bool:
    """Print each way's figures, and return whether every line came.

    All the cells end within one interval, while the others print their last line. So that line also shows what it
    costs to finish so many cells or questions at once, and the 99th percentile is given without it too.
    """
    figures, faults = {}, 0
    for name, listeners in heard.items():
        delays = [delay * 1000 for listener in listeners for delay in listener.delays]
        earlier = [delay * 1000 for listener in listeners for delay in listener.delays[:-1]]
        wrong = sum(listener.numbers != list(range(lines)) for listener in listeners)
        faults += wrong
        figures[name] = {
            "median": statistics.median(delays),
            "99th percentile": statistics.quantiles(delays, n=100)[-1],
            "without the last lines": statistics.quantiles(earlier, n=100)[-1],
        }
        ratios = [
            f"{figure} {value:.2f} ms ({value / figures['stream_cell'][figure]:.1f} times)"
            for figure, value in figures[name].items()
        ]
        print(
            f"streaming: {name:12} {len(delays):,} lines, {wrong} streams with any lost or misordered;",
            ", ".join(ratios),
            flush=True,
        )
    return not faults


async def neighbour(options: argparse.Namespace) -> bool:
    async def time_cells() -> list[float]:
        seconds = []
        for _ in range(40):
            began = time.perf_counter()
            events = [
                event async for event in post(client, f"/sessions/{own}/cells", {"code": "print(6 * 7)"})
            ]
            seconds.append(time.perf_counter() - began)
            assert events[-1]["text"] == "42"
            await asyncio.sleep(0.02)
        return seconds

    async def make_noise(way: str, session_id: str, code: str, begun: asyncio.Event) -> None:
        path, body = request_for(way, session_id, code)
        async with noisy.stream("POST", path, json=body) as response:
            async for chunk in response.raise_for_status().aiter_raw():
                if b"execution_event" in chunk or b'"running"' in chunk:
                    begun.set()

    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as state_dir,
        server(state_dir, users=True) as (_, connect),
    ):
        async with connect("quiet") as client, connect("noisy") as noisy:
            own, flooding, burning = (
                await open_session(client),
                await open_session(noisy),
                await open_session(noisy),
            )
            await time_cells()  # Whatever is loaded at first use is loaded now.
            for way, (kind, flood) in itertools.product(options.way or WAYS, FLOODS.items()):
                quiet, beside = [], []
                for _ in range(options.rounds + 1):
                    quiet += await time_cells()
                    async with asyncio.TaskGroup() as group:
                        for session_id, code in ((burning, BURN), (flooding, flood)):
                            group.create_task(make_noise(way, session_id, code, begun := asyncio.Event()))
                            await begun.wait()
                        beside += await time_cells()
                        for session_id in (burning, flooding):
                            await noisy.post(f"/sessions/{session_id}/stop")
                usual, slowed = statistics.median(quiet) * 1000, statistics.median(beside) * 1000
                print(
                    f"neighbour: {way:6} a flood of {kind:13} median {slowed:.1f} ms, "
                    f"against {usual:.1f} ms when quiet ({slowed / usual:.2f} times)"
                )
    return True


def store_sessions(state_dir: str, count: int) -> None:
    """Write parked sessions without starting their kernels: 10 for each of the users "0", "1" and so on."""
    from langcode.frontends.web._session_folder import (
        SessionFolder,
        SessionManifest,
        new_session_id,
        user_folder,
    )

    for number in range(count):
        user = str(number // 10)
        session_id = new_session_id(user)
        folder = SessionFolder(user_folder(Path(state_dir), user) / session_id, session_id)
        folder.write_manifest(SessionManifest({}, user, title=f"Session {number}", parked_at=0))


async def listing(_: argparse.Namespace) -> bool:
    async with contextlib.AsyncExitStack() as stack:
        clients = {}
        for count in (100, 10_000):
            state_dir = stack.enter_context(tempfile.TemporaryDirectory())
            store_sessions(state_dir, count)
            _, connect = stack.enter_context(server(state_dir, users=True))
            clients[count] = await stack.enter_async_context(connect("7"))
        seconds, is_whole = {count: [] for count in clients}, True
        for _ in range(200):
            for count, client in clients.items():
                began = time.perf_counter()
                response = await client.get("/sessions")
                seconds[count].append(time.perf_counter() - began)
                is_whole &= response.text.count('"Session 7') == response.text.count('"Session ') == 10
    few, many = (statistics.median(each) * 1000 for each in seconds.values())
    print(f"listing: {many:.2f} ms among 10,000, against {few:.2f} ms among 100 ({many / few:.2f} times)")
    return is_whole


async def restart(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as state_dir:
        with server(state_dir) as (process, connect):
            async with connect() as client:
                ids = await each(lambda _: open_session(client), range(options.live))
                await each(lambda name: value_of(client, name, FILL.format(name)), ids)
            began = time.monotonic()
            process.terminate()
            process.wait()
            seconds = time.monotonic() - began
        with server(state_dir) as (_, connect):
            async with connect() as client:
                found = await each(lambda name: value_of(client, name, CHECK.format(name)), ids)
    intact = found.count("True")
    print(
        f"restart: {intact} of {len(ids)} sessions kept every variable and file; shutting down took {seconds:.1f} s"
    )
    return intact == len(ids)


async def parking(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as state_dir, server(state_dir) as (process, connect):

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
            await each(use_and_park, range(12))  # Whatever is loaded at first use is loaded now.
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
    parts = {part.__name__: part for part in (streaming, neighbour, listing, restart, parking)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=parts, action="append", help="run this part, and not all")
    parser.add_argument(
        "--way", choices=WAYS, action="append", help="stream and flood in this way, and not in all"
    )
    parser.add_argument("--sessions", type=int, default=200, help="that stream at once")
    parser.add_argument("--rate", type=float, default=2.5, help="lines a second, for each session")
    parser.add_argument("--lines", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--flush", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--live", type=int, default=50, help="sessions at the restart")
    parser.add_argument("--parked", type=int, default=1000)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
        return
    intact = [asyncio.run(part(options)) for name, part in parts.items() if name in (options.only or parts)]
    sys.exit(0 if all(intact) else 1)


if __name__ == "__main__":
    main()
