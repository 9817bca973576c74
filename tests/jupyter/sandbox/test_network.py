"""`Sandbox(network=[...])`. Every connection is to a server that the test has started on loopback."""

import ssl
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
import trustme

from langcode.errors import UsageError
from langcode.jupyter import Jupyter, Sandbox
from langcode.jupyter._backends.sandbox import proxy
from langcode.jupyter._backends.sandbox.hosts import AllowedHosts, parse_address
from tests.jupyter.sandbox.servers import serving
from tests.support.processes import KERNEL_ENV


@pytest.fixture(scope="module")
def net(bubblewrap, tmp_path_factory):
    """Every name resolves to loopback. `inner.test` is listed on the port of `closed`, but its address is not."""
    folder, authority, tls = (
        tmp_path_factory.mktemp("net"),
        trustme.CA(),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    (folder / "page").write_text("hello")
    authority.issue_cert("api.test").configure_cert(tls)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    looked_up = []

    async def resolve(name, port):
        looked_up.append(name)
        return ["127.0.0.1"]

    with (
        serving(folder) as plain,
        serving(folder, tls) as secure,
        serving(folder) as closed,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(proxy, "resolve", resolve)
        hosts = [f"api.test:{plain}", f"API.test:{secure}", f"*.cdn.test:{plain}", f"inner.test:{closed}"]
        hosts += [f"127.0.0.1:{plain}", f"127.0.0.0/8:{secure}"]
        environ = dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), folder / "ca.pem")
        with Jupyter.local(
            KERNEL_ENV, cwd=folder, sandbox=Sandbox(network=hosts), environ=environ
        ) as jupyter:
            jupyter.run_cell("import socket, urllib.request; import httpx, requests")
            yield SimpleNamespace(
                jupyter=jupyter, plain=plain, secure=secure, closed=closed, looked_up=looked_up
            )


CLIENTS = {
    "urllib": "urllib.request.urlopen({!r}).read().decode()",
    "requests": "(lambda reply: reply.raise_for_status() or reply.text)(requests.get({!r}))",
    "httpx": "httpx.get({!r}).raise_for_status().text",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_listed_hosts_are_reached_and_a_refusal_names_the_host(net, client):
    for origin in (
        f"http://api.test:{net.plain}",
        f"https://api.test:{net.secure}",
        f"http://a.cdn.test:{net.plain}",
    ):
        assert net.jupyter.evaluate(CLIENTS[client].format(f"{origin}/page")) == "hello"
    for scheme, host in (("http", f"other.test:{net.plain}"), ("https", f"other.test:{net.secure}")):
        error = net.jupyter.run_cell(CLIENTS[client].format(f"{scheme}://{host}/page")).exception
        assert f"{host} is not allowed" in error.message
    assert "other.test" not in net.looked_up


def test_other_ports_look_alike_names_and_private_addresses_are_refused_and_logged(net, caplog):
    refused = [f"api.test:{net.closed}", f"127.0.0.1:{net.closed}", f"inner.test:{net.closed}"]
    refused += [
        f"{name}:{net.plain}" for name in ("cdn.test", "acdn.test", "api.test.other.test", "2130706433")
    ]
    for host in refused:
        error = net.jupyter.run_cell(CLIENTS["urllib"].format(f"http://{host}/page")).exception
        assert f"403: {host}" in error.message and host in caplog.text
    assert "private address" in caplog.text


def test_a_kept_connection_carries_large_bodies_and_cannot_name_another_host(net):
    code = f"""
with requests.Session() as session:
    for host in ("api.test", "a.cdn.test"):
        text = session.post(f"http://{{host}}:{net.plain}", b"x" * 3_000_000, headers={{"Host": "other.test"}}).text
        print(text.split(":")[0], text.count("x"))
"""
    assert net.jupyter.run_cell(code).text == "api.test 3000000\na.cdn.test 3000000"


def test_a_listed_port_works_without_the_proxy_and_no_other_does(net):
    exchange = "with socket.create_connection({}) as s: "
    exchange += "s.sendall(b'GET /page HTTP/1.0\\n\\n'); print(s.makefile().read())"
    for host in ("127.0.0.1", "api.test"):
        assert net.jupyter.run_cell(exchange.format((host, net.plain))).text.endswith("hello")
    assert (
        net.jupyter.run_cell(exchange.format(("127.0.0.1", net.closed))).exception.name
        == "ConnectionRefusedError"
    )
    assert "hello" not in net.jupyter.run_cell(exchange.format(("inner.test", net.closed))).stdout
    assert "can reach only api.test" in net.jupyter.run_cell(exchange.format(("other.test", net.plain))).text


def test_pip_and_a_restored_kernel_use_the_proxy(net):
    with net.jupyter.checkpoint(force=True) as point:
        net.jupyter.restore(point)
    command = "!python -m pip download --isolated --disable-pip-version-check --retries 0 --no-index"
    text = net.jupyter.run_cell(f"{command} http://other.test:{net.plain}/a-1-py3-none-any.whl").text
    assert f"other.test:{net.plain} is not allowed" in text
    assert net.jupyter.evaluate(CLIENTS["urllib"].format(f"http://api.test:{net.plain}/page")) == "hello"


@pytest.mark.parametrize(
    "private",
    [
        *("10.1.2.3", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "::1", "fd00::1"),
        *("::ffff:10.1.2.3", "64:ff9b::a01:203", "2002:a01:203::"),
    ],
)
def test_a_listed_name_leads_only_to_public_addresses(private):
    """Only the decision is tested: nothing connects."""
    allowed = AllowedHosts(["api.test"])
    assert not allowed.allows(parse_address(private), 443, "api.test")
    assert allowed.allows(ip_address("1.2.3.4"), 443, "api.test") and not allowed.allows(
        ip_address("1.2.3.4"), 443
    )
    assert [allowed.allows_name("api.test", port) for port in (80, 443, 22)] == [True, True, False]


@pytest.mark.parametrize(
    "entry", ["https://api.test", "api.test/v1", "*", "a.*.test", "api.test:0", "", "a b", 80, "1.2.3"]
)
def test_an_entry_that_is_no_host_is_refused(entry):
    with pytest.raises(UsageError, match="not a host"):
        Sandbox(network=[entry])
