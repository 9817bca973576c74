import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def serve():
    """Serve a handler class on loopback, and give its address."""
    servers = []

    def serve(handler):
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        server.handle_error = lambda *_: None  # Clients hang up on purpose.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return f"http://127.0.0.1:{server.server_port}"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


class Site:
    """`routes` holds HTML, or a status with headers and a body, or a function that gives either."""

    def __init__(self, serve):
        self.routes, self.requests, self.headers = {}, [], []
        site = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                site.requests.append(self.path)
                site.headers.append(self.headers)
                answer = site.routes.get(self.path, (404, {}, b""))
                answer = answer(self) if callable(answer) else answer
                if isinstance(answer, str):
                    answer = 200, {"Content-Type": "text/html; charset=utf-8"}, answer.encode()
                self.send_response(answer[0])
                for header in answer[1].items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(answer[2])

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self.url = serve(Handler)

    def paths(self, names):
        return [name.removeprefix(self.url) for name in names]


@pytest.fixture
def site(serve):
    return Site(serve)


@pytest.fixture
def other_site(serve):
    return Site(serve)
