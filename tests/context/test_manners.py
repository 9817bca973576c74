"""What a site asks of a crawler, and pages whose names look like files."""

import email.utils
import time

import pytest

from langcode.context import Docs
from tests.context.test_sites import page, redirect


def plain(text, media_type="text/plain"):
    return 200, {"Content-Type": media_type}, text.encode()


def test_a_busy_site_is_waited_for(site):
    times = []

    def busy_once(_):
        times.append(time.monotonic())
        return (429, {"Retry-After": "0.2"}, b"") if len(times) == 1 else page("patient")

    tomorrow = email.utils.formatdate(time.time() + 86_400, usegmt=True)
    site.routes = {
        "/": page("home", "a", "always", "tomorrow"),
        "/a": busy_once,
        "/always": (429, {"Retry-After": "0"}, b""),
        "/tomorrow": (503, {"Retry-After": tomorrow}, b""),
    }
    docs = Docs.load(f"{site.url}/")
    assert list(docs.pages.values()) == ["home", "patient"] and times[1] - times[0] >= 0.2
    assert (site.requests.count("/always"), site.requests.count("/tomorrow")) == (4, 1)
    assert "429" in docs.failures[f"{site.url}/always"]
    assert "asks for a wait of 86," in docs.failures[f"{site.url}/tomorrow"]


def test_robots_txt_is_obeyed_for_links_and_redirects(site):
    site.routes = {
        "/robots.txt": redirect("/rules.txt"),
        "/rules.txt": plain("\ufeffUser-agent: *\r\nDisallow: /docs/old/\r\nAllow: /docs/old/kept"),
        "/docs/": page("home", "old/a", "old/kept", "moved"),
        "/docs/old/kept": page("kept"),
        "/docs/moved": redirect("old/b"),
    }
    docs = Docs.load(f"{site.url}/docs/")
    assert list(docs.pages.values()) == ["home", "kept"]
    assert site.paths(docs.failures) == ["/docs/moved", "/docs/old/a"]
    assert all("robots.txt" in reason for reason in docs.failures.values())
    assert set(site.requests) == set(site.routes)


@pytest.mark.parametrize(
    ("text", "path", "allowed"),
    [
        ("User-agent: *\nDisallow:", "/a", True),
        ("User-agent: other\nDisallow: /", "/a", True),
        ("User-agent: *\nDisallow: /\n\nUser-agent: LangCode\nDisallow: /b", "/a", True),
        ("User-agent: *\nAllow: /\n\nUser-agent: LangCode/1.0\nDisallow: /a", "/a", False),
        ("User-agent: langcode\nDisallow: /a\n\nUser-agent: langcode/1.0\nDisallow: /b", "/a", False),
        ("User-agent: *\nDisallow: /a\n\nUser-agent: lang\nAllow: /", "/a", False),
        ("user-agent: langcode\nuser-agent: other\ndisallow: /a # No.", "/a/b", False),
        ("User-agent: *\nDisallow: /*.pdf$", "/a/b.pdf", False),
        ("User-agent: *\nDisallow: /*.pdf$", "/a/b.pdf.html", True),
        ("User-agent: *\nDisallow: /*?", "/ab", True),
        ("User-agent: *\nDisallow: /*?", "/a?b", False),
        ("User-agent: *\nDisallow: /é", "/%C3%A9", False),
        ("User-agent: *\nDisallow: /a\nAllow: /a", "/a", True),
        ("<html>Not found</html>", "/a", True),
    ],
)
def test_rules(site, text, path, allowed):
    site.routes = {"/robots.txt": plain(text), "/": page("home", path), path: page("linked")}
    docs = Docs.load(f"{site.url}/")
    assert ("robots.txt" in docs.failures.get(site.url + path, "")) != allowed
    assert (path in site.requests) == allowed


def test_a_crawl_delay_spaces_the_requests(site):
    site.routes = {"/robots.txt": plain("User-agent: *\nCrawl-delay: 0.1"), "/": page("home", *"abc")}
    started = time.monotonic()
    Docs.load(f"{site.url}/")
    assert time.monotonic() - started >= 0.2 and len(site.requests) == 5


def test_the_server_says_whether_a_name_is_a_page_or_a_file(site):
    site.routes = {
        "/": page("home", "numpy.dot", "Response.json", "data.csv", "all.zip"),
        "/numpy.dot": page("dot"),
        "/Response.json": page("json"),
        "/data.csv": plain("a,b", "text/csv"),
        "/all.zip": plain("PK", "application/zip"),
    }
    docs = Docs.load(f"{site.url}/")
    assert (list(docs.pages.values()), docs.failures) == (["home", "json", "dot"], {})
