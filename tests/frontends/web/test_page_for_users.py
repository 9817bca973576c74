"""The page in a browser, on a server whose users sign in with a cookie."""

import httpx2
import pytest
from playwright.sync_api import expect

from langcode.frontends.web import create_app
from tests.frontends.serving import SHOW_PIXEL, TOKEN, fenced, needs_sandbox, serving
from tests.frontends.web.chatting import Director, Page
from tests.frontends.web.test_page import downloaded, press, run, upload
from tests.support.browser import browser, page  # noqa: F401

# ruff: noqa: F811

pytestmark = [pytest.mark.slow, needs_sandbox]
model = Director()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    options = {"model": model, "state_dir": tmp_path_factory.mktemp("state")}
    with serving(
        create_app(TOKEN, authenticate=lambda request: request.cookies.get("user"), **options)
    ) as url:
        yield url


def sign_in(page, url, user):
    page.context.add_cookies([{"name": "user", "value": user, "url": url}])


def test_a_user_works_without_the_token_and_the_next_sees_nothing_of_it(page, url):
    page.goto(url)
    expect(page.locator("#login")).to_be_visible()
    sign_in(page, url, "alice")
    page.reload()
    expect(page.locator("#status")).to_have_text("Ready")
    upload(page, "a.csv", b"1")
    expect(page.locator(".files")).to_contain_text("a.csv")
    card = run(page, f"open('a.csv', 'w').write('2')\n{SHOW_PIXEL}")
    expect(card.locator("img")).to_be_visible()
    press(page, "Undo")
    expect(card.locator(".undone-mark")).to_have_text("Undone")
    assert downloaded(page, page.locator(".files .entry")) == ("a.csv", b"1")
    expect(page.locator("#session-list li")).to_have_count(1)

    sign_in(page, url, "bob")
    page.reload()
    expect(page.locator("#feed")).to_contain_text("There is no session at this address")
    expect(page.locator(".card, #session-list li")).to_have_count(0)


def test_a_chats_pending_approval_is_shown_until_it_is_decided_or_stopped(page, url):
    with httpx2.Client(base_url=url, cookies={"user": "carol"}, timeout=60, trust_env=False) as client:
        chat = Page(client, "/ai-sdk")
        waiting = chat.say(model.ask(fenced("first = 1"), fenced("second = 2")), review=True)
        sign_in(page, url, "carol")
        page.goto(f"{url}?session={chat.session.rpartition('/')[2]}")
        expect(page.locator(".card .badge")).to_have_text("Waiting for approval")
        pending = page.locator("div:has(> .decision) > .changes")
        expect(pending).to_contain_text("first")
        chat.decide(waiting.approval, approved=True)
        expect(pending).to_contain_text("second")
        page.click("#stop")
        expect(page.locator(".card .badge")).to_contain_text("Stopped")
        expect(page.locator(".decision")).to_have_count(0)
        expect(page.locator(".attempt").last).to_contain_text("rolled back")
