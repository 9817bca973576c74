import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import anyio
import httpx2
import pytest
import trustme

from langcode.errors import CheckpointError, KernelError, RemoteError, UsageError
from langcode.jupyter import AsyncJupyter, Jupyter, KernelPool
from langcode.jupyter._backends.remote.address import parse_address
from tests.jupyter.remote.conftest import api, exists, id_of, serving
from tests.jupyter.remote.proxy import Proxy
from tests.support.processes import eventually, run_host


@pytest.mark.parametrize(
    ("form", "token"),
    [
        ("{url}", "{token}"),
        (" {url}/\n", "{token}\n"),
        ("{url}/lab?token={token}", None),
        ("{url}/lab/tree/my%20work/api/a.ipynb?reset&token={token}#cell", None),
        ("{url}/notebooks/a.ipynb?token=stale", "{token}"),
        ("{bare}/tree", "{token}"),
    ],
)
def test_a_prefixed_url_works_as_people_paste_it(stock, on_stock, form, token):
    values = {"url": stock.url, "token": stock.token, "bare": stock.url.removeprefix("http://")}
    url, token = form.format(**values), token and token.format(**values)
    with Jupyter.remote(url, token, kernel_id=id_of(on_stock)) as jupyter:
        assert jupyter.run_cell("6 * 7").text == "42"


@pytest.mark.parametrize(
    "options",
    [
        {"url": ""},
        {"url": None},
        {"url": "ftp://localhost/?token=hunter2"},
        {"url": "hunter2"},
        {"url": "http://localhost:99999/?token=hunter2"},
        {"url": "http://me:hunter2@localhost"},
        {"token": "hunter2\r\nHost: other"},
        {"token": "hunter2…"},
        {"token": b"hunter2"},
        {"token": "hunter2", "headers": {"Authorization": "Basic hunter2"}},
        {"headers": {"X-Key": "hunter2\nHost: other"}},
        {"headers": {"X-Key: hunter2": ""}},
        {"headers": ["X-Key: hunter2"]},
    ],
)
def test_a_bad_address_is_refused_without_repeating_its_secret(options):
    with pytest.raises(UsageError) as caught:
        parse_address(**{"url": "http://localhost", "token": None, "headers": None} | options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("name", ["server", "stock", "gateway"])
def test_a_wrong_or_missing_token_is_named_and_not_echoed(request, name):
    url = request.getfixturevalue(name).url
    with pytest.raises(RemoteError, match="did not accept the token") as caught:
        Jupyter.remote(f"{url}/lab?token=hunter2")
    assert "hunter2" not in str(caught.value)
    with pytest.raises(RemoteError, match="needs a token"):
        Jupyter.remote(url)


@pytest.mark.parametrize(
    ("suffix", "options", "error", "message"),
    [
        ("/elsewhere", {}, RemoteError, "no Jupyter server at .* prefix"),
        ("", {"kernel_name": "cobol"}, RemoteError, "no kernelspec 'cobol'. It has: .*python3"),
        ("", {"kernel_id": "0-0-0-0-0"}, RemoteError, "no kernel 0-0-0-0-0"),
        ("", {"kernel_id": "../contents"}, UsageError, "kernel's id"),
        ("", {"kernel_id": "a", "kernel_name": "b"}, UsageError, "not both"),
    ],
)
def test_what_is_not_there_is_named(server, suffix, options, error, message):
    with pytest.raises(error, match=message):
        Jupyter.remote(server.url + suffix, server.token, **options)


def test_a_redirect_is_reported_and_not_followed():
    asked = []

    class Moved(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302)
            self.send_header("Location", "/hub/login?next=hunter2")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Moved) as mock:
        threading.Thread(target=mock.handle_request).start()
        with pytest.raises(RemoteError, match=r"points to /hub/login\. "):
            Jupyter.remote(f"http://127.0.0.1:{mock.server_port}", "hunter2", startup_timeout=20_000)
    assert asked == ["/api/kernelspecs"]


def test_tls_is_verified_and_headers_go_with_every_request(server, notebook, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    headers = {"X-Team": "blue", "Authorization": f"Bearer {server.token}"}
    with Proxy(httpx2.URL(server.url).port, tls) as proxy:
        with pytest.raises(RemoteError, match="SSL_CERT_FILE"):
            Jupyter.remote(proxy.url, server.token)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        with Jupyter.remote(proxy.url, headers=headers, kernel_id=notebook) as jupyter:
            assert jupyter.run_cell("6 * 7").text == "42"
        assert proxy.heard.count(b"x-team: blue") == proxy.heard.count(b" HTTP/1.1\r\n") >= 3
    with pytest.raises(RemoteError, match="cannot be reached"):
        Jupyter.remote(proxy.url, server.token)


@pytest.mark.slow
def test_a_server_without_a_token(tmp_path):
    flags = ["--allow-root", "--IdentityProvider.token="]
    with serving(tmp_path, "jupyter_server", "", *flags) as server, Jupyter.remote(server.url) as jupyter:
        assert jupyter.run_cell("6 * 7").text == "42"


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_the_async_facade(server, notebook, library):
    async def main():
        async with AsyncJupyter.remote(server.url, server.token, kernel_id=notebook) as jupyter:
            return (await jupyter.run_cell("6 * 7")).text

    assert anyio.run(main, backend=library) == "42"


@pytest.mark.slow
def test_kernel_gateway(gateway):
    with Jupyter.remote(gateway.url, gateway.token) as jupyter:
        with jupyter.stream_cell("import time; kept = 42; print('begun'); time.sleep(600)") as stream:
            next(stream)
        assert stream.result.status == "stopped"
        jupyter.files.write("a.txt", b"there")
        assert jupyter.run_cell("kept, open('a.txt').read()").text == "(42, 'there')"
        kernel_id = id_of(jupyter)
    assert not exists(gateway, kernel_id)


def test_a_kernel_that_cannot_start_is_an_error(gateway):
    with pytest.raises(RemoteError, match="before it was ready"):
        Jupyter.remote(gateway.url, gateway.token, kernel_name="broken")


def test_a_start_that_is_given_up_leaves_no_kernel(server):
    before = api(server, "GET", "kernels").json()
    with pytest.raises(KernelError, match="startup_timeout"):
        Jupyter.remote(server.url, server.token, startup_timeout=100)
    assert len(api(server, "GET", "kernels").json()) == len(before)


def test_a_host_that_exits_without_closing_leaves_no_kernel(server):
    url = server.url.replace("127.0.0.1", "localhost")
    kernel_id = run_host(
        f"j = Jupyter.remote({url!r}, {server.token!r}); print(j._session.kernels.current.id, end='')"
    )
    assert eventually(lambda: not exists(server, kernel_id))


def test_pooled_kernels_are_fresh_and_have_folders_of_their_own(server):
    look = "import os; print('seen' in dir(), os.listdir()); seen = os.mkdir('mine')"
    with KernelPool(1, url=server.url, token=server.token) as pool:
        for _ in range(2):
            with pool.acquire() as jupyter:
                assert jupyter.run_cell(look).text == "False []"
                kernel_id = id_of(jupyter)
            assert not exists(server, kernel_id)


def test_an_exact_checkpoint_points_to_a_copy(proxied):
    for attempt in (proxied.checkpoint, proxied.fork):
        with pytest.raises(CheckpointError, match="exact=False"):
            attempt()


def test_kernels_of_a_lease_share_a_private_folder_that_goes_with_the_last(server):
    with KernelPool(0, url=server.url, token=server.token) as pool, pool.acquire() as jupyter:
        folder = Path(jupyter.evaluate("__import__('os').getcwd()"))
        jupyter.files.write("kept", b"x")
        with jupyter.fork(exact=False) as fork:
            assert fork.files.read("kept") == b"x"
        jupyter.restart()
        assert jupyter.files.read("kept") == b"x"
    assert eventually(lambda: not folder.exists())


def test_a_fork_of_an_attached_session_has_a_kernel_of_its_own(server, notebook):
    with Jupyter.remote(server.url, server.token, kernel_id=notebook) as jupyter:
        jupyter.run_cell("shared = [1]")
        with jupyter.fork(exact=False) as fork:
            assert fork.run_cell("shared.pop()").text == "1"
            fork.restart()
        assert jupyter.get("shared") == [1]
