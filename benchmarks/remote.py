"""A remote cell's round trip, against a bare WebSocket client's on the same server.

    python benchmarks/remote.py

The bare client sends a request and reads until the reply and `idle`. It runs twice: as anyone would write it,
and with the prompt TCP acknowledgements that langcode uses. All take turns, so that load falls on each alike.
"""

import json
import socket
import statistics
import time
import uuid
from contextlib import ExitStack

import httpx2
from websockets.sync.client import connect

from langcode.jupyter import Jupyter, JupyterServer

CELLS = ["pass", "print(6 * 7)"]
ROUNDS = 200


def bare_client(stack, server, kernel_id, acknowledge):
    session = uuid.uuid4().hex
    url = f"ws{server.url[4:]}/api/kernels/{kernel_id}/channels?session_id={session}&token={server.token}"
    link = stack.enter_context(connect(url, proxy=None, max_queue=None))

    def run(code):
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": session}
        request = {"header": header | {"version": "5.3"}, "parent_header": {}, "metadata": {}}
        link.send(json.dumps(request | {"channel": "shell", "content": {"code": code, "silent": False}}))
        due = {"execute_reply", "idle"}
        while due:
            message = json.loads(link.recv())
            if acknowledge:
                link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            if message["parent_header"].get("msg_id") == header["msg_id"]:
                due.discard(message["content"].get("execution_state", message["msg_type"]))

    return run


def main():
    with ExitStack() as stack:
        server = stack.enter_context(JupyterServer.launch())

        def new_kernel():
            headers = {"Authorization": f"token {server.token}"}
            return httpx2.post(f"{server.url}/api/kernels", headers=headers, trust_env=False).json()["id"]

        def session(**options):
            return stack.enter_context(Jupyter.remote(server.url, server.token, **options)).run_cell

        clients = {
            "bare": bare_client(stack, server, new_kernel(), acknowledge=False),
            "bare, acknowledging": bare_client(stack, server, new_kernel(), acknowledge=True),
            "langcode": session(),
            "langcode, attached": session(kernel_id=new_kernel()),
        }
        for code in CELLS:
            times = {name: [] for name in clients}
            for _ in range(ROUNDS // 20):
                for name, run in clients.items():
                    run(code)
                    for _ in range(20):
                        started = time.perf_counter()
                        run(code)
                        times[name].append(time.perf_counter() - started)
            medians = {name: statistics.median(values) for name, values in times.items()}
            print(f"{code:24} median   / bare   / bare, acknowledging")
            for name, median in medians.items():
                ratios = f"{median / medians['bare']:8.2f} {median / medians['bare, acknowledging']:8.2f}"
                print(f"  {name:20}{median * 1000:6.2f} ms {ratios}")


if __name__ == "__main__":
    main()
