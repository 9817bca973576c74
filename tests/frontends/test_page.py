import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from langcode.frontends.web import WebLimits, create_app
from tests.frontends.serving import PIXEL, TOKEN, connect, fenced, serving
from tests.support.browser import browser, page  # noqa: F401

# ruff: noqa: F811

MARKUP = "<img src=x onerror=window.ran=1>"

expect.set_options(timeout=30_000)


def model(messages):
    if "Explain" in messages[-1]["content"]:
        return f"In **short**: {MARKUP}"
    return fenced("total = 6 * 7\nprint(total)" if "NameError" in messages[-1]["content"] else "nope")


@pytest.fixture(scope="module")
def url():
    kernels = create_app(TOKEN, model=model, web_limits=WebLimits(checkpoints=2))
    outer = FastAPI(lifespan=kernels.router.lifespan_context)
    outer.mount("/kernels", kernels)
    with serving(outer) as address:
        yield f"{address}/kernels/"


@pytest.fixture
def app(page, url):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{url}#token={TOKEN}")
    expect(page.locator("#status")).to_have_text("Ready")
    yield page
    assert [address for address in requested if not address.startswith((url, "data:"))] == []


def start(page, text, mode="code"):
    number = page.locator(".card").count()
    expect(page.locator("#run")).to_be_enabled()
    page.check(f"[value={mode}]")
    page.fill("textarea", text)
    page.press("textarea", "Shift+Enter")
    card = page.locator(".card").nth(number)
    expect(card).to_be_attached()
    return card


def run(page, text, mode="code"):
    card = start(page, text, mode)
    expect(card).not_to_have_attribute("data-state", "running")
    return card


def test_progress_is_live_survives_a_reload_and_can_be_stopped(app):
    assert TOKEN not in app.url
    code = "import time, tqdm\nfor n in tqdm.trange(4, mininterval=0, desc='work'):\n    time.sleep(n // 2 * 600)"
    card = start(app, code)
    expect(card.locator("progress")).to_have_attribute("value", "50")
    app.reload()
    expect(card.locator("progress")).to_have_attribute("value", "50")
    app.click("#stop")
    expect(card.locator(".badge")).to_contain_text("Stopped")
    expect(run(app, "n").locator(".value")).to_have_text("2")


def test_undo_brings_variables_back_within_the_servers_limit(app):
    for value in (1, 2, 3):
        last = run(app, f"x = {value}")
    app.click("#undo")
    expect(last).to_contain_class("undone")
    expect(app.locator("textarea")).to_have_value("x = 3")
    expect(run(app, "x").locator(".value")).to_have_text("2")
    expect(app.locator(".card").first.get_by_text("Undo from here")).to_be_hidden()


def test_output_is_shown_as_a_terminal_and_a_notebook_would(app):
    card = run(
        app,
        "from IPython.display import clear_output\nprint('gone'); clear_output(wait=True)\n"
        f"print('abcdef\\r\\x1b[31mXY\\x1b[0m\\n{MARKUP}')\n"
        "handle = display('old', display_id=True)\n"
        f"display({{'image/png': '{PIXEL}'}}, raw=True)\n"
        "for n in range(1500): print(n)\n"
        f"raise ValueError('{MARKUP}')",
    )
    expect(card.locator(".terminal").first.locator("div:not(.omitted)")).to_have_text(["XYcdef", MARKUP])
    expect(card.locator(".ansi1")).to_have_text("XY")
    expect(card.locator("img")).to_have_js_property("naturalWidth", 1)
    expect(card.locator(".omitted").last).to_have_text("501 earlier lines not shown")
    expect(card.locator(".traceback")).to_contain_text(f"ValueError: {MARKUP}")
    run(app, "handle.update('new')")
    expect(card.locator(".value")).to_have_text("'new'")
    assert app.evaluate("window.ran") is None


def test_a_flood_of_html_gets_frames_only_where_it_is_in_sight(app):
    card = run(app, "for n in range(300): display({'text/html': f'<p style=height:200px>{n}'}, raw=True)")
    expect(card.locator(".block").last.frame_locator("iframe").locator("p")).to_have_text("299")
    expect(card.locator(".omitted")).to_contain_text("earlier outputs not shown")
    assert card.locator("iframe").count() < 100


def test_a_kernels_html_and_scripts_run_only_in_a_frame_without_origin_or_network(app):
    probe = """
        const outcome = (work) => { try { work(); return "reached"; } catch { return "refused"; } };
        const found = [outcome(() => parent.document.title), outcome(() => sessionStorage.length)];
        fetch("../openapi.json", {mode: "no-cors"}).then(() => "reached", () => "refused")
            .then((network) => { document.getElementById("output").append([...found, network].join()); });
    """
    svg = '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="window.ran=1"/>'
    card = run(
        app,
        "from IPython.display import HTML, SVG, Javascript\n"
        f"display(HTML('<table><tr><td>cell</table><script>' + {probe!r} + '</script>'))\n"
        f"display(Javascript({probe!r}), SVG({svg!r}))",
    )
    for frame in (card.locator("iframe").nth(0), card.locator("iframe").nth(1)):
        expect(frame.content_frame.locator("#output")).to_contain_text("refused,refused,refused")
        expect(frame).to_be_visible()
    expect(card.locator("iframe").first.content_frame.locator("td")).to_have_text("cell")
    expect(card.locator("img")).to_have_js_property("naturalWidth", 9)
    assert app.locator("td").count() == 0
    assert app.evaluate("window.ran") is None


def test_the_agents_attempts_and_answers(app):
    card = run(app, "Multiply.", "run")
    expect(card.locator(".badge")).to_have_text("Passed · 2 attempts")
    expect(card.locator("summary").first).to_contain_text("rolled back")
    expect(card.locator("summary").first).to_contain_text("NameError")
    expect(card.locator(".terminal")).to_have_text("42")
    card.get_by_text("Edit as code").last.click()
    expect(app.locator("textarea")).to_have_value("total = 6 * 7\nprint(total)")
    expect(run(app, "Explain.", "chat").locator(".answer")).to_have_text(f"In short: {MARKUP}")
    assert app.evaluate("window.ran") is None


def test_the_editor_indents_and_keeps_what_the_server_refuses(app):
    app.locator("textarea").press_sequentially("if x:\ny\nz")
    app.press("textarea", "Shift+Tab")
    expect(app.locator("textarea")).to_have_value("if x:\n    y\nz")
    app.route("**/cells", lambda route: route.fulfill(status=413, body="Content Too Large"))
    app.click("#run")
    expect(app.locator("#problem")).to_contain_text("more than the server takes")
    expect(app.locator("textarea")).to_have_value("if x:\n    y\nz")


def test_it_asks_for_the_token_and_goes_on_after_its_session_is_closed(page, url):
    page.goto(f"{url}#token=wrong")
    page.get_by_label("Token").fill(TOKEN)
    with page.expect_response("**/sessions") as created:
        page.get_by_text("Connect").click()
    run(page, "x = 1")
    with connect(url) as client:
        client.delete(f"/sessions/{created.value.json()['id']}")
    expect(page.locator(".divider")).to_contain_text("The session has ended")
    expect(page.locator("#undo")).to_be_disabled()
    expect(run(page, "'x' in dir()").locator(".value")).to_have_text("False")
