import base64
import functools
import gzip
import threading
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from langcode.context import Docs, Source
from langcode.errors import DocsError

PYTHON_DOCS = Path("/usr/share/doc/python3/html")


def page(text, *links):
    return f"<p>{text}</p>" + "".join(f'<a href="{link}"></a>' for link in links)


def redirect(target):
    return 302, {"Location": target}, b""


@pytest.fixture
def chain(site):
    site.routes = {f"/docs/{n}.html": page(f"page {n}", f"{n + 1}.html", "0.html#top") for n in range(5)}
    site.routes["/docs/5.html"] = page("the end")
    return site


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_depth_counts_links(chain, depth):
    docs = Docs.load(f"{chain.url}/docs/0.html", depth=depth)
    assert list(docs.pages.values()) == [f"page {n}" for n in range(depth + 1)]
    assert len(set(chain.requests) - {"/robots.txt"}) == depth + 1


def test_each_source_has_its_own_depth_and_extractor(chain, other_site):
    other_site.routes = {"/": "<h1>Title</h1><div id=api>Only this</div>" + page("", "more")}
    docs = Docs.load(
        Source(f"{chain.url}/docs/0.html", depth=1, extractor=str.upper),
        Source(other_site.url, extractor="#api"),
        depth=0,
    )
    texts = sorted(text[:13] for text in docs.pages.values())
    assert texts == ["<P>PAGE 0</P>", "<P>PAGE 1</P>", "Only this"]


def test_neither_links_nor_redirects_leave_the_prefix(site, other_site):
    outside = ["../blog/", "/docs-old/", "%2e%2e/blog/", f"{other_site.url}/docs/", "mailto:a", "http://[x"]
    site.routes = {
        "/docs/": page("home", *outside, "logo.png", "away", "abroad", "refresh", "moved", "loop"),
        "/docs/away": redirect("/blog/"),
        "/docs/abroad": redirect(f"{other_site.url}/docs/"),
        "/docs/refresh": '<meta http-equiv="refresh" content="0; url=/blog/">',
        "/docs/moved": redirect("new/place"),
        "/docs/loop": redirect("loop"),
        "/docs/new/place": page("moved", "sibling", "../index.html"),
        "/docs/new/sibling": page("sibling"),
    }
    docs = Docs.load(f"{site.url}/docs/")
    assert site.paths(docs.pages) == ["/docs/", "/docs/new/place", "/docs/new/sibling"]
    assert site.paths(docs.failures) == ["/docs/abroad", "/docs/away", "/docs/loop", "/docs/refresh"]
    assert "outside" in docs.failures[f"{site.url}/docs/away"]
    assert set(site.requests) == {*site.routes, "/robots.txt"}
    assert other_site.requests == []


def test_the_first_address_may_lead_elsewhere_on_its_own_site_only(site, other_site):
    site.routes = {
        "/latest": redirect("/3.11"),
        "/3.11": redirect("/3.11/"),
        "/3.11/": page("home", "api", "/3.10/"),
        "/3.11/api": page("api"),
        "/gone": redirect(other_site.url),
    }
    assert site.paths(Docs.load(f"{site.url}/latest").pages) == ["/3.11/", "/3.11/api"]
    with pytest.raises(DocsError, match=f"redirects to {other_site.url}"):
        Docs.load(f"{site.url}/gone")
    assert other_site.requests == []


def test_pages_that_fail_are_listed(site, caplog):
    site.routes = {
        "/": page("home", "missing", "broken", "bad.pdf", "binary", "notes.md", "latin"),
        "/broken": (500, {}, b""),
        "/bad.pdf": (200, {"Content-Type": "application/pdf"}, b"not a PDF"),
        "/binary": (200, {"Content-Type": "image/png"}, b"\x89PNG"),
        "/notes.md": (200, {"Content-Type": "text/plain"}, b"a <b> c"),
        "/latin": (200, {"Content-Type": "text/html; charset=iso-8859-1"}, b"Gr\xfc\xdfe"),
    }
    docs = Docs.load(site.url + "/")
    assert list(docs.pages.values()) == ["home", "Grüße", "a <b> c"]
    assert site.paths(docs.failures) == ["/bad.pdf", "/binary", "/broken", "/missing"]
    assert "HTTP 404" in caplog.text


def test_the_page_limit_ends_a_crawl(chain):
    docs = Docs.load(f"{chain.url}/docs/0.html", max_pages=2)
    assert len(docs.pages) == 2 and chain.requests == ["/docs/0.html", "/robots.txt", "/docs/1.html"]
    assert "max_pages=2" in docs.failures[f"{chain.url}/docs/0.html"]


def test_the_byte_limit_counts_unpacked_bytes(site):
    headers = {"Content-Type": "text/html", "Content-Encoding": "gzip"}
    site.routes = {"/": page("home", "big"), "/big": (200, headers, gzip.compress(b"a" * 100_000))}
    docs = Docs.load(site.url + "/", max_bytes=10_000)
    assert list(docs.pages.values()) == ["home"]
    assert "max_bytes=10000" in docs.failures[f"{site.url}/big"]


def test_the_time_limit_keeps_what_was_read(site):
    released = threading.Event()
    site.routes = {"/": page("home", "slow"), "/slow": lambda _: released.wait(60) and "late"}
    Docs.load(site.url, depth=0)  # Imports are not to count against the limit.
    try:
        docs = Docs.load(site.url, timeout=2000)
    finally:
        released.set()
    assert list(docs.pages.values()) == ["home"]
    assert "2 s" in docs.failures[site.url]


def test_a_password_goes_to_the_site_and_not_to_the_model(chain):
    docs = Docs.load(chain.url.replace("//", "//me:secret@") + "/docs/4.html", depth=1)
    assert {each["Authorization"] for each in chain.headers} == {
        f"Basic {base64.b64encode(b'me:secret').decode()}"
    }
    assert "secret" not in docs.text


def test_progress_is_shown_when_asked_for(chain, capsys):
    Docs.load(f"{chain.url}/docs/0.html")
    assert capsys.readouterr().err == ""
    Docs.load(f"{chain.url}/docs/0.html", progress=True)
    assert "6/6" in capsys.readouterr().err


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_site_loads_in_either_event_loop(chain):
    docs = await Docs.aload(f"{chain.url}/docs/0.html", max_chars=60)
    assert (await docs.acontext("end")).endswith("the end")


@pytest.mark.skipif(not PYTHON_DOCS.exists(), reason="needs Debian's python3-doc")
def test_a_real_sphinx_site(serve):
    url = serve(functools.partial(SimpleHTTPRequestHandler, directory=PYTHON_DOCS))
    docs = Docs.load(f"{url}/tutorial/", Source(f"{url}/library/bisect.html", depth=0), max_chars=5000)
    assert docs.failures == {}
    assert len(docs.pages) == len(list(PYTHON_DOCS.glob("tutorial/*.html"))) + 1
    assert "...     a, b = 0, 1\n...     while a < n:\n" in docs.pages[f"{url}/tutorial/controlflow.html"]
    assert "Previous topic" not in docs.text
    assert "¶" not in docs.text
    assert "bisect.insort_left(a, x, lo=0" in docs.context("insort_left")
    assert "errors.html" in docs.search("define my own exception class")[0].source
