import base64
import json
import re
import signal
import socket

import nbformat
import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from langcode.errors import ModelError
from langcode.frontends.web import WebLimits, create_app
from langcode.models import ModelReply, Usage
from tests.frontends.serving import FOREVER, PIXEL, TOKEN, command, connect, fenced, serving
from tests.support.browser import browser, page  # noqa: F401

# ruff: noqa: F811

EDITOR = ".cm-content"
MARKUP = "<img src=x onerror=window.ran=1>"

LIKE_A_BAR = "share: 50%|##  | 1/2 [00:01]"
LIMITS = WebLimits(checkpoints=2, replay_bytes=1 << 20)

expect.set_options(timeout=30_000)


def reply_to(messages):
    if "Explain" in str(messages) and "Keep going" not in str(messages):
        return f"In **short**: {MARKUP}\n\n- $51 and $61\n- $x^2$"
    if "Keep going" in str(messages):
        return fenced(f"print({len(messages)})")
    return fenced("total = 6 * 7\nprint(total)" if "NameError" in messages[-1]["content"] else "nope")


class Model:
    async def generate(self, request, on_text=None):
        messages = request.messages
        if "Break down" not in str(messages):
            await on_text(text := reply_to(messages))
            return ModelReply(text)
        if "second_mistake" in str(messages):
            raise ModelError("The model is overloaded.")
        code = "second_mistake" if "first_mistake" in str(messages) else "first_mistake"
        return ModelReply(fenced(code), usage=Usage(input_tokens=100, output_tokens=20))


@pytest.fixture(scope="module")
def url():
    kernels = create_app(TOKEN, model=Model(), agent_options={"max_cells": 1}, web_limits=LIMITS)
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
    assert [address for address in requested if not address.startswith((url, "data:", "blob:"))] == []


def start(page, text, mode="code"):
    number = page.locator(".card").count()
    expect(page.locator("#run")).to_be_enabled()
    page.check(f"[value={mode}]")
    page.fill(EDITOR, text)
    page.press(EDITOR, "Shift+Enter")
    card = page.locator(".card").nth(number)
    expect(card).to_be_attached()
    return card


def run(page, text, mode="code"):
    card = start(page, text, mode)
    expect(card).not_to_have_attribute("data-state", "running")
    return card


def expect_draft(page, text):
    expect(page.locator(".cm-line")).to_have_text(text.split("\n"))
    assert page.locator(".cm-line").all_text_contents() == text.split("\n")


def preview(page, code):
    """Start a preview, and return its card."""
    number = page.locator(".card").count()
    page.fill(EDITOR, code)
    page.click("#preview")
    expect(card := page.locator(".card").nth(number)).to_be_attached()
    return card


def press(page, name):
    """Press a button when the page is ready for it. In the side panel, buttons show when their row is pointed at."""
    expect(page.locator("#status")).to_have_text("Ready")
    control = page.get_by_role("button", name=name, exact=True)
    control.locator("..").hover()
    control.click()


def upload(page, name, content):
    page.set_input_files("#chooser", {"name": name, "mimeType": "text/csv", "buffer": content})


def downloaded(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def test_progress_is_live_survives_a_reload_and_can_be_stopped(app):
    assert TOKEN not in app.url
    code = "import time, tqdm.auto\nfor n in tqdm.auto.trange(4, mininterval=0): time.sleep(n // 2 * 600)"
    card = app.locator(".card")
    app.fill(EDITOR, code)
    place = app.locator("#run").bounding_box()
    app.click("#run")
    expect(card.locator("progress")).to_have_attribute("value", "50")
    app.mouse.click(place["x"] + 5, place["y"] + 5)  # The second half of a slow double click.
    app.press(EDITOR, "Escape")
    expect(app.locator(EDITOR)).not_to_be_focused()
    app.reload()
    expect(card.locator("progress")).to_have_attribute("value", "50")
    expect(app.locator("#status")).to_have_text("Running")
    app.click("#stop")
    expect(card.locator(".badge")).to_contain_text("Stopped")
    expect(run(app, "n").locator(".value")).to_have_text("2")


@pytest.mark.slow
def test_undo_brings_variables_back_within_the_servers_limit(app):
    for value in (1, 2, 3):
        last = run(app, f"x = {value}")
    app.click("#undo")
    expect(last).to_contain_class("undone")
    expect_draft(app, "x = 3")
    expect(run(app, "x").locator(".value")).to_have_text("2")
    expect(app.locator(".card").first.get_by_text("Undo from here")).to_be_hidden()
    app.click("#restart")
    app.get_by_role("button", name="Cancel").click()
    run(app, "x = 4")
    app.click("#restart")
    app.locator("#confirm").get_by_role("button", name="Restart").click()
    expect(app.locator(".divider")).to_contain_text("Restarted")
    app.click("#undo")
    expect(app.locator(".divider")).to_contain_class("undone")
    expect(run(app, "x").locator(".value")).to_have_text("4")
    app.route("**/checkpoints", lambda route: route.fulfill(status=409, json={"detail": "The disk is full."}))
    run(app, "x = 5")
    expect(app.locator("#feed > .warning")).to_have_text("This step cannot be undone. The disk is full.")
    expect(app.locator("#status")).to_have_text("Ready")
    expect(app.locator("#undo")).to_be_disabled()


def test_a_file_is_dropped_in_changed_previewed_undone_and_taken_away(app):
    drop = app.evaluate_handle(
        "() => { const d = new DataTransfer(); d.items.add(new File(['a\\n'], 'my #1.csv')); return d }"
    )
    app.dispatch_event(EDITOR, "drop", {"dataTransfer": drop})
    file = app.get_by_title("Download my #1.csv")
    expect(file).to_be_visible()
    expect(app.locator("#fate.warning")).to_contain_text("deleted when the server stops, or after 1 hour")
    changed = run(app, "rows = 2; open('my #1.csv', 'a').write('b\\n')")
    expect(changed.locator(".changes summary")).to_contain_text("rows, my #1.csv")
    assert downloaded(app, file) == ("my #1.csv", b"a\nb\n")
    app.click("#undo")
    expect(changed).to_contain_class("undone")
    assert downloaded(app, file) == ("my #1.csv", b"a\n")
    for choice, files in (("Discard", 1), ("Keep", 0)):
        app.fill(EDITOR, "import os; os.remove('my #1.csv')")
        app.click("#preview")
        expect(app.locator(".card:has(.decision) .removed")).to_be_visible()
        expect(app.locator("#run")).to_be_enabled()
        app.get_by_role("button", name=choice, exact=True).click()
        expect(app.locator(".decision")).to_have_count(0)
        expect(file).to_have_count(files)
    notebook = json.loads(downloaded(app, app.locator("#notebook"))[1])
    assert [cell["source"] for cell in notebook["cells"]] == ["import os; os.remove('my #1.csv')"]
    app.click("#undo")
    expect(file).to_be_visible()


def test_a_refused_preview_can_be_forced_and_what_remains_is_never_called_undone(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket; socket.create_connection({listener.getsockname()}).close()"
        app.fill(EDITOR, code)
        app.click("#preview")
        expect(app.locator(".card .badge")).to_have_text("Refused")
        expect(app.locator("#run")).to_be_enabled()
        app.get_by_role("button", name="Run it anyway").click()
        app.click("#confirm [value=yes]")
        forced = app.locator(".card").nth(1)
        expect(forced.locator(".remains")).to_contain_text("127.0.0.1")
        expect(forced).not_to_contain_text("as they were")
        cell = run(app, code)
    expect(forced.locator(".kind")).to_have_text("Forced preview, not fully undone")
    app.click("#undo")
    expect(cell.locator(".undone-mark")).to_have_text("Not fully undone")
    expect(app.locator("#feed > .remains")).to_contain_text("127.0.0.1")


def test_kept_files_are_shown_as_text_and_an_old_event_derives_whether_it_is_complete(app):
    cell = [{"type": "cell_started", "code": "1"}, {"type": "failed", "message": ""}]
    events = [
        *cell,
        {"type": "restored", "checkpoint": 1, "complete": True, "kept": {MARKUP: "/kept/notes"}},
        *cell,
        {"type": "restored", "checkpoint": 1, "missing": {}, "uncopied": {}, "files_left": {"log": "open"}},
    ]
    app.evaluate(
        """async (events) => {
            const { Feed } = await import("./static/feed.js");
            const feed = new Feed(document.getElementById("feed"), {});
            for (const event of events) feed.add(event);
        }""",
        events,
    )
    expect(app.locator(".undone-mark")).to_have_text(["Undone", "Not fully undone"])
    expect(app.locator(".kept li")).to_have_text(f"{MARKUP} → /kept/notes")
    expect(app.locator(".remains li")).to_have_text("log was left as it is: open")


def test_one_edit_among_half_a_million_rows_is_listed(app):
    run(app, "import pandas as pd; df = pd.DataFrame({'a': range(500_000)})")
    expect(run(app, "df.loc[1001, 'a'] = -1").locator(".changes summary")).to_contain_text("df")


@pytest.mark.slow
def test_cells_the_draft_and_the_variables_outlast_a_flood_a_crash_and_the_tab(app):
    run(app, "x = 1; print('first')")
    run(app, "for _ in range(30): print('y' * 100_000, flush=True)")
    expect(run(app, "import os; os._exit(1)")).to_contain_text("as they were before this cell")
    app.fill(EDITOR, "a draft")
    address = app.url
    app.goto("about:blank")
    tab = app.context.new_page()
    tab.goto(address)
    expect(tab.locator(".card")).to_have_count(3)
    expect(tab.locator(".terminal").first).to_have_text("first")
    expect_draft(tab, "a draft")
    expect(run(tab, "x").locator(".value")).to_have_text("1")
    tab.click("#new")
    expect(tab.locator("#welcome")).to_be_visible()
    expect(run(tab, "'x' in dir()").locator(".value")).to_have_text("False")


@pytest.mark.slow
def test_markdown_latex_styled_tables_and_charts_are_drawn(app):
    app.emulate_media(color_scheme="dark")
    markdown = f"# Title\n{MARKUP}<script>window.ran = 1</script>"
    figure = {"data": [{"type": "bar", "x": ["north"], "y": [3]}], "layout": {"title": {"text": "Net"}}}
    card = run(
        app,
        "from IPython.display import HTML, Markdown, Math\n"
        f"display(Markdown({markdown!r}), Math(r'\\frac{{a}}{{b}}'))\n"
        "display(HTML('<table><td style=\"background-color: yellow\">1</table>'))\n"
        f"display({{'application/vnd.plotly.v1+json': {figure}}}, raw=True)",
    )
    expect(card.locator("h1")).to_have_text("Title")
    expect(card.locator("mfrac")).to_have_count(1)
    expect(card.locator(".chart").frame_locator("iframe").locator(".gtitle")).to_have_text("Net")
    cell = card.locator(".framed").first
    cell.scroll_into_view_if_needed()
    expect(cell.frame_locator("iframe").locator("td")).to_have_css("color", "rgb(28, 30, 39)")
    name, content = downloaded(app, card.get_by_text("Save"))
    assert (name, content[:4], app.evaluate("window.ran")) == ("plot.png", b"\x89PNG", None)


@pytest.mark.slow
def test_real_plotly_and_altair_charts_are_drawn_and_saved(app):
    data = (
        "import pandas as pd, altair as alt, plotly.express as px\ndf = pd.DataFrame({'a': ['n'], 'b': [1]})"
    )
    for code, mark in [
        (f"{data}\npx.bar(df, x='a', y='b').show()", ".barlayer .point"),
        ("alt.Chart(df).mark_bar().encode(x='a', y='b')", ".mark-rect path"),
    ]:
        card = run(app, code)
        expect(card.frame_locator("iframe").locator(mark)).to_be_visible()
        assert downloaded(app, card.get_by_text("Save"))[1].startswith(b"\x89PNG")
    notebook = json.loads(downloaded(app, app.locator("#notebook"))[1])
    nbformat.validate(notebook)
    assert notebook["cells"][1]["outputs"][0]["data"]["application/vnd.vegalite.v6+json"]["mark"]


@pytest.mark.slow
def test_an_animated_chart_plays_its_frames(app):
    card = run(
        app,
        "import plotly.express as px\nrows = {'a': ['n', 'n'], 'b': [17, 29], 'year': [1, 2]}\n"
        "px.bar(rows, x='a', y='b', text='b', animation_frame='year', range_y=[0, 30]).show()",
    )
    chart = card.frame_locator("iframe")
    expect(chart.locator(".bartext")).to_have_text("17")
    chart.locator(".updatemenu-button").first.click()
    expect(chart.locator(".bartext")).to_have_text("29")


@pytest.mark.slow
def test_a_lost_server_is_told_of_and_the_page_goes_on_when_it_is_back(page, tmp_path):
    with command("--state-dir", tmp_path) as (server, url):
        page.goto(f"{url}#token={TOKEN}")
        card = start(page, f"open('a', 'w').close()\n{FOREVER}")
        expect(card.locator(".terminal")).to_have_text("begun")
        server.kill()
        expect(page.locator("#loss")).to_contain_text("start it again")
        expect(card.locator(".badge")).to_have_text("Connection lost")
    with command("--state-dir", tmp_path, "--port", url.split(":")[2].strip("/")) as (server, _):
        expect(page.locator(".feed .warning")).to_contain_text("ended without saving")
        expect(card.locator(".badge")).to_have_text("Failed")
        expect(card.locator(".undone-mark")).to_have_text("Variables lost")
        expect(run(page, "import os; os.listdir()").locator(".value")).to_have_text("['a']")
        server.send_signal(signal.SIGTERM)
        expect(page.locator("#loss")).to_contain_text("has saved this session")


def test_output_is_shown_as_a_terminal_and_a_notebook_would(app):
    card = run(
        app,
        "from IPython.display import clear_output\nprint('gone'); clear_output(wait=True)\n"
        f"print('abcdef\\r\\x1b[31mXY\\x1b[0m\\n{MARKUP}\\n{LIKE_A_BAR}')\n"
        "handle = display('old', display_id=True)\n"
        f"display({{'image/png': '{PIXEL}'}}, raw=True)\n"
        "for n in range(1500): print(n)\n"
        f"def fail(n): return fail(n - 1) if n else int('{MARKUP}')\nfail(9)",
    )
    expect(card.locator(".terminal").first.locator("div:not(.omitted)")).to_have_text(
        ["XYcdef", MARKUP, LIKE_A_BAR]
    )
    expect(card.locator("progress")).to_have_count(0)
    expect(card.locator(".ansi1")).to_have_text("XY")
    expect(card.locator("img")).to_have_js_property("naturalWidth", 1)
    expect(card.locator(".omitted").last).to_have_text("501 earlier lines not shown")
    expect(card.locator(".exception .message")).to_contain_text(MARKUP)
    expect(card.locator(".exception .message")).to_be_in_viewport()
    assert downloaded(app, card.get_by_text("Save")) == ("plot.png", base64.b64decode(PIXEL))
    run(app, "handle.update('new')")
    expect(card.locator(".value")).to_have_text("'new'")
    assert app.evaluate("window.ran") is None


@pytest.mark.slow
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
    expect_draft(app, "total = 6 * 7\nprint(total)")
    expect(card.locator(".changes summary")).to_have_text("Changedtotal")
    app.context.grant_permissions(["clipboard-read"])
    card.locator(".solution").last.get_by_text("Copy").click()
    assert app.evaluate("navigator.clipboard.readText()") == "total = 6 * 7\nprint(total)"
    answer = run(app, "Explain.", "chat").locator(".answer")
    expect(answer.locator("li")).to_have_text(["$51 and $61", "x2"])
    expect(app.locator(".chat-card > .warning")).to_contain_text("51, 61")
    expect(answer.locator("p")).to_have_text(f"In short: {MARKUP}")
    expect(run(app, "Keep going.", "chat").locator(".problem")).to_contain_text("did not reach an answer")
    assert app.evaluate("window.ran") is None


def test_the_editor_indents_and_keeps_what_the_server_refuses(app):
    app.locator(EDITOR).press_sequentially("if x:\ny\nz")
    app.press(EDITOR, "Shift+Tab")
    expect_draft(app, "if x:\n    y\nz")
    app.route("**/cells", lambda route: route.fulfill(status=413, body="Content Too Large"))
    app.click("#run")
    expect(app.locator("#problem")).to_contain_text("more than the server takes")
    expect_draft(app, "if x:\n    y\nz")


@pytest.mark.slow
def test_it_asks_for_the_token_and_goes_on_after_its_session_is_closed(page, url):
    page.goto(f"{url}#token=wrong")
    expect(page.get_by_text("The server refused the token")).to_be_visible()
    for pasted in (f" {url}#token={TOKEN} ", TOKEN):
        page.goto(f"{url}#token=wrong")
        page.get_by_label("Token").fill(pasted)
        page.get_by_role("button", name="Connect").click()
        run(page, "x = 1")
        address = page.url
        page.goto("about:blank")
    page.goto(address)
    expect(page.locator(".card")).to_have_count(1)
    with connect(url) as client:
        client.delete(f"/sessions/{address.partition('session=')[2]}")
    expect(page.locator(".divider")).to_contain_text("The session has ended")
    expect(page.locator("#undo")).to_be_disabled()
    expect(run(page, "'x' in dir()").locator(".value")).to_have_text("False")


def test_two_tabs_hold_two_sessions_which_are_listed_renamed_opened_and_deleted(app, url):
    run(app, "tab = 'first'")
    app.fill(EDITOR, "a draft")
    first = app.url
    other = app.context.new_page()
    other.goto(url)
    expect(run(other, "'tab' in dir()").locator(".value")).to_have_text("False")
    assert url != other.url != first
    expect(other.locator("[aria-current] span")).to_have_text("'tab' in dir()")
    press(other, "Rename tab = 'first'")
    other.get_by_label("Title", exact=True).fill(MARKUP)
    other.keyboard.press("Enter")
    other.get_by_role("link", name=MARKUP).click()
    expect(other).to_have_url(first)
    expect(other).to_have_title(f"{MARKUP} · langcode")
    expect(other.locator(".card .listing")).to_have_text("tab = 'first'")
    expect_draft(other, "a draft")
    for title in ("'tab' in dir()", MARKUP):
        press(other, f"Delete {title}")
        other.click("#confirm [value=yes]")
        expect(other.get_by_role("link", name=title)).to_have_count(0)
    expect(other).to_have_url(url)
    expect(app.locator(".divider")).to_contain_text("The session has ended")


@pytest.mark.slow
def test_an_address_without_a_session_says_so_and_a_visit_alone_makes_none(app, url):
    with connect(url) as client:
        before = [each["id"] for each in client.get("/sessions").json()]
        for name in ("0" * 32, "../options"):
            app.goto(f"{url}?session={name}")
            expect(app.locator(".divider")).to_contain_text("no session at this address")
            expect(app).to_have_url(url)
        assert [each["id"] for each in client.get("/sessions").json()] == before


@pytest.mark.slow
def test_a_long_list_of_sessions_comes_in_pages(app):
    rows = [{"id": f"{n:032x}", "title": f"No. {n}", "updated": "2020-01-02T03:04:05Z"} for n in range(130)]
    app.route(
        re.compile(r"/sessions\?"),
        lambda route: route.fulfill(json=rows[int(route.request.url.rpartition("=")[2]) :][:100]),
    )
    app.reload()
    expect(app.locator("#session-list a")).to_have_count(100)
    app.click("#more-sessions")
    expect(app.locator("#session-list a")).to_have_count(130)
    expect(app.locator("#more-sessions")).to_be_hidden()


def test_previews_are_live_and_are_steps_only_if_kept(app):
    first = run(app, "x = 1")
    card = preview(app, FOREVER)
    expect(card.locator(".terminal")).to_have_text("begun")
    app.click("#stop")
    press(app, "Discard")
    card = preview(app, "x = 2")
    expect(card.locator(".decision")).to_be_visible()
    press(app, "Undo")
    expect(card.locator(".kind")).to_have_text("Preview, discarded")
    expect_draft(app, "x = 2")
    expect(first).not_to_contain_class("undone")
    card = preview(app, "import os; os._exit(1)")
    expect(card.locator(".decision button")).to_have_text(["Discard"])
    # The server has room for two checkpoints, so three previews would have pushed out the first cell's.
    press(app, "Discard")
    expect(card.locator(".decision")).to_have_count(0)
    press(app, "Undo")
    expect(first).to_contain_class("undone")


@pytest.mark.slow
def test_undone_steps_do_not_use_up_undo(app):
    first = run(app, "x = 1")
    for value in (2, 3):
        card = run(app, f"x = {value}")
        press(app, "Undo")
        expect(card).to_contain_class("undone")
    press(app, "Undo")
    expect(first).to_contain_class("undone")


def test_the_keyboard_is_never_trapped_and_never_loses_its_place(app):
    card = preview(app, "x = 1")
    keep = card.get_by_role("button", name="Keep")
    expect(keep).to_be_visible()
    expect(app.locator("#status")).to_have_text("Ready")
    app.keyboard.type("y")
    app.keyboard.press("Shift+Tab")
    expect(keep).to_be_focused()
    app.keyboard.press("Enter")
    expect(card.locator(".kind")).to_have_text("Preview, kept")
    expect(app.locator(EDITOR)).to_be_focused()
    app.keyboard.press("End")
    app.keyboard.press("Tab")
    for key in ("Escape", "Shift+Tab", "Shift+Tab"):  # Passing through the editor does not change its text.
        app.keyboard.press(key)
    expect(card.get_by_role("button").or_(card.locator("summary")).last).to_be_focused()
    expect_draft(app, "    y")
    expect(app.locator("#notebook")).to_be_enabled()
    app.focus("#notebook")
    with app.expect_download():
        app.keyboard.press("Enter")
    expect(app.locator("#status")).to_have_text("Ready")
    expect(app.locator("#notebook")).to_be_focused()


@pytest.mark.slow
def test_undo_past_an_upload_or_a_deletion_is_quiet_and_leaves_it(app):
    card = run(app, "print('old', file=open('a.csv', 'w')); print('old', file=open('b.csv', 'w'))")
    expect(app.locator(".file")).to_have_count(2)
    upload(app, "a.csv", b"mine")
    app.click("#confirm [value=yes]")
    expect(app.locator(".divider")).to_contain_text("Added a.csv")
    upload(app, "c.csv", b"new")
    press(app, "Delete b.csv")
    app.click("#confirm [value=yes]")
    expect(app.locator(".divider").last).to_have_text("Deleted b.csv")
    press(app, "Undo")
    expect(card.locator(".undone-mark")).to_have_text("Undone")
    expect(app.locator("#feed .warning")).to_have_count(0)
    expect(app.locator(".file")).to_have_text(["a.csv4 B", "c.csv3 B"])


@pytest.mark.slow
def test_tokens_that_were_spent_before_a_model_error_are_shown(app):
    card = run(app, "Break down.", "run")
    expect(card.locator(".problem")).to_contain_text("overloaded")
    expect(card.locator(".badge")).to_have_text("Failed · 240 tokens")


@pytest.mark.slow
def test_at_phone_width_nothing_overlaps_a_bars_label_and_the_lists_can_be_opened(app):
    app.set_viewport_size({"width": 360, "height": 700})
    card = run(app, "import tqdm\nfor _ in tqdm.trange(3, desc='Loading the orders of every region'): pass")
    expect(card.locator("progress")).to_have_attribute("value", "100")
    overflowing = "(elements) => elements.filter((each) => each.scrollWidth > each.clientWidth).length"
    assert app.locator("html, .bar, .terminal, .meter > *").evaluate_all(overflowing) == 0
    expect(app.locator("[aria-current]")).to_be_hidden()
    app.get_by_role("button", name="Sessions and files").click()
    expect(app.locator("[aria-current]")).to_be_visible()


@pytest.mark.slow
def test_cells_whose_kernel_was_lost_are_marked_until_undo_brings_them_back(page):
    with serving(create_app(TOKEN, recover=False)) as url:
        page.goto(f"{url}#token={TOKEN}")
        first = run(page, "x = 1")
        run(page, "import os; os._exit(1)")
        expect(first.locator(".undone-mark")).to_have_text("Variables lost")
        press(page, "Undo")
        expect(first.locator(".undone-mark")).to_be_hidden()
        expect(run(page, "x").locator(".value")).to_have_text("1")


@pytest.mark.slow
def test_sessions_outlast_a_closed_terminal_and_a_kill_and_are_listed_on_another_port(page, tmp_path):
    def open_from_list(url):
        page.goto(f"{url}#token={TOKEN}")
        page.get_by_role("link", name="x = 1").click()
        expect(page.locator(".divider").last).to_contain_text("Resumed")
        expect(page.locator("#status")).to_have_text("Ready")
        expect(page.locator("#undo")).to_be_disabled()
        expect(page.get_by_title("Download a.csv")).to_be_visible()

    with command(LANGCODE_STATE_DIR=str(tmp_path)) as (server, url):
        page.goto(f"{url}#token={TOKEN}")
        run(page, "x = 1")
        upload(page, "a.csv", b"a")
        expect(page.locator("#fate")).to_have_text("The server keeps these files with the session.")
        expect(page.get_by_title("Download a.csv")).to_be_visible()
        server.send_signal(signal.SIGHUP)
        server.wait()
    with command(LANGCODE_STATE_DIR=str(tmp_path)) as (server, url):
        open_from_list(url)
        run(page, "x += 1")
    with command(LANGCODE_STATE_DIR=str(tmp_path)) as (server, url):
        open_from_list(url)
        expect(page.locator(".card .undone-mark")).to_have_text(["", "Variables lost"])
        expect(run(page, "x").locator(".value")).to_have_text("1")
        cells = json.loads(downloaded(page, page.locator("#notebook"))[1])["cells"]
        assert "variables went back" in cells[2]["source"]
