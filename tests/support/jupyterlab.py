"""Real JupyterLab in a browser, for slow tests."""

import contextlib
import json
import os
import subprocess
import sys
import time

import nbformat
from playwright.sync_api import expect

SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}


@contextlib.contextmanager
def serve(folder, program="jupyterlab", **environ):
    """Run JupyterLab, or Notebook, on `folder / "work"`. Yields its address, which ends in a slash."""
    (folder / "work").mkdir(exist_ok=True)
    for plugin, values in SETTINGS.items():
        path = folder / "settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    places = {"JUPYTERLAB_SETTINGS_DIR": "settings", "JUPYTERLAB_WORKSPACES_DIR": "workspaces"}
    places |= {"JUPYTER_RUNTIME_DIR": "runtime", "JUPYTER_DATA_DIR": "data", "IPYTHONDIR": "ipython"}
    environ = os.environ | {name: str(folder / place) for name, place in places.items()} | environ
    flags = ["--port=0", "--ip=127.0.0.1", "--no-browser", "--allow-root", "--IdentityProvider.token=secret"]
    flags += ["--LabApp.extension_manager=readonly", "--LabApp.expose_app_in_browser=True"]
    flags += ["--JupyterNotebookApp.expose_app_in_browser=True"]
    with (
        open(folder / "server.log", "w") as log,
        subprocess.Popen(
            [sys.executable, "-m", program, *flags], cwd=folder / "work", env=environ, stderr=log
        ) as server,
    ):
        try:
            while "is running at" not in (folder / "server.log").read_text():
                assert server.poll() is None, (folder / "server.log").read_text()
                time.sleep(0.1)
            yield json.loads(next(folder.glob("runtime/jpserver-*.json")).read_text())["url"]
        finally:
            server.terminate()


class Lab:
    """One notebook with these cells, open in the page."""

    def __init__(self, page, url, path, codes, kernel_name="langcode", view="lab/tree"):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in codes])
        notebook.metadata.kernelspec = {
            "name": kernel_name,
            "display_name": kernel_name,
            "language": "python",
        }
        nbformat.write(notebook, path)
        self.page = page
        expect.set_options(timeout=60_000)
        page.goto(f"{url}{view}/{path.name}?token=secret&reset")
        page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.isReady")
        expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_attached()

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-Cell-outputArea")

    def start(self, index):
        self.cell(index).locator(".cm-content").first.click()
        self.page.keyboard.press("Control+Enter")

    def run(self, *indexes):
        for index in indexes:
            prompt = self.cell(index).locator(".jp-InputPrompt")
            before = prompt.inner_text()
            self.start(index)
            expect(prompt).not_to_have_text(before)
            expect(prompt).not_to_contain_text("*")
        return self.output(index)

    def press_stop(self):
        self.page.locator("[data-command='notebook:interrupt-kernel']").click()
