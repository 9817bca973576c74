"""Builds the chat page, and serves it with langcode's routes under /api."""

import argparse
import contextlib
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from langcode.frontends.web import create_app, drain
from langcode.jupyter import Sandbox

HERE = Path(__file__).parent


def build_page() -> None:
    npm = shutil.which("npm") or sys.exit("This example needs Node.js and npm.")
    if not (HERE / "node_modules").exists():
        subprocess.run([npm, "install", "--no-audit", "--no-fund"], cwd=HERE, stdout=sys.stderr, check=True)
    subprocess.run([npm, "run", "--silent", "build"], cwd=HERE, stdout=sys.stderr, check=True)


def make_app(token: str, sandbox: Sandbox | None) -> FastAPI:
    # The model is the one that OPENAI_BASE_URL and LANGCODE_MODEL name. The chats are kept in `state_dir`.
    api = create_app(token, sandbox=sandbox, state_dir=HERE / ".sessions")

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI):
        yield
        await drain(api, wait=False)  # A mounted app is not told of the shutdown, so save its chats here.

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.mount("/api", api)
    app.mount("/", StaticFiles(directory=HERE / "dist", html=True))
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--no-sandbox", action="store_true", help="run the model's code with your own rights")
    options = parser.parse_args()
    build_page()
    token = secrets.token_urlsafe()
    app = make_app(token, None if options.no_sandbox else Sandbox())
    with (
        socket.create_server(("127.0.0.1", options.port)) as listener,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/#{token}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])
