"""Plain jupyter_client with a stock ipykernel, used as its documentation shows."""

import contextlib
import subprocess
import time

from jupyter_client.manager import start_new_kernel


class Baseline:
    def __init__(self):
        self.manager, self.client = start_new_kernel(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def run(self, code, on_text=lambda text: None):
        def hook(message):
            if message["msg_type"] == "stream":
                on_text(message["content"]["text"])

        reply = self.client.execute_interactive(code, output_hook=hook, timeout=300)
        assert reply["content"]["status"] == "ok"

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def stock_start(*codes):
    """Start a stock kernel and run these cells. Return the seconds up to the last one's result."""
    start = time.perf_counter()
    with contextlib.closing(Baseline()) as kernel:
        for code in codes:
            kernel.run(code)
        return time.perf_counter() - start
