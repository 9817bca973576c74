"""Talks to a kernel as a notebook does, through plain jupyter_client."""

import dataclasses
import os
import re
import sys

from jupyter_client import KernelManager

SECONDS = 60
PORTABLE = (
    "import langcode.jupyter._backends.local.systems as systems; systems._has_linux_calls = lambda: False; "
    "from langcode.frontends._cli import main; main()"
)
"""Starts the kernel as on macOS and Windows, where checkpoints are copies."""


@dataclasses.dataclass
class Ran:
    reply: dict
    messages: list

    def of(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    @property
    def ok(self):
        return self.reply["status"] == "ok"

    @property
    def text(self):
        """All that the cell shows, as plain text."""
        parts = []
        for content in (message["content"] for message in self.messages):
            if "text" in content:
                parts.append(content["text"])
            elif "text/plain" in content.get("data", {}):
                parts.append(content["data"]["text/plain"] + "\n")
            elif "traceback" in content:
                parts.append("\n".join(content["traceback"]) + "\n")
        return re.sub(r"\x1b\[[\d;]*m", "", "".join(parts)).strip()


class NotebookClient:
    def __init__(self, folder, *flags, kernel_name="langcode", portable=False, **environ):
        self.folder, self.manager = folder, KernelManager(kernel_name=kernel_name)
        self.is_portable = portable
        argv = self.manager.kernel_spec.argv
        argv += flags
        if portable:
            argv[:4] = [sys.executable, "-P", "-c", PORTABLE]
        environ = {"IPYTHONDIR": f"{folder}-ipython", **environ}
        self.manager.start_kernel(cwd=folder, env=os.environ | environ)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(SECONDS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel()

    def run(self, code, **options):
        return self.finish(self.client.execute(code, **options))

    def value(self, expression):
        ran = self.run(expression)
        assert ran.ok, ran.text
        return ran.text

    def until(self, is_wanted):
        """Read iopub up to the first message that is wanted, and return that message."""
        while not is_wanted(message := self.client.get_iopub_msg(timeout=SECONDS)):
            pass
        return message

    def until_printed(self, text):
        return self.until(lambda message: text in message["content"].get("text", ""))

    def until_idle(self, request_id):
        """Return the request's remaining iopub messages."""
        messages = []
        while True:
            messages.append(self.until(lambda message: message["parent_header"].get("msg_id") == request_id))
            if messages[-1]["content"].get("execution_state") == "idle":
                return messages

    def finish(self, request_id):
        messages = self.until_idle(request_id)
        while (reply := self.client.get_shell_msg(timeout=SECONDS))["parent_header"]["msg_id"] != request_id:
            pass
        return Ran(reply["content"], messages)

    def send(self, kind, content, buffers=None):
        """Send any shell message, and return its id."""
        message = self.client.session.send(self.client.shell_channel.socket, kind, content, buffers=buffers)
        return message["header"]["msg_id"]

    def press_stop(self):
        self.manager.interrupt_kernel()
