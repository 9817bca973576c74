"""The graph's page, in a real browser."""

import itertools
import sys
from pathlib import Path

import pytest

from langcode.autograms import visualize_autogram
from langcode.errors import MissingExtraError, UsageError
from tests.autograms.support import FIBONACCI, built, compiled
from tests.support.browser import browser, page  # noqa: F401

# ruff: noqa: F811

TOPIC = """
def topic_{n}(name):
    for attempt in range(3):
        exec_node(action="chat", name="ask_{n}", instruction="Ask $name about topic {n}.",
                  transitions=["next", "judge_{n}"], transition_question="Did they answer?",
                  transition_choices=["no", "yes"])
    return 0
    score = exec_node(action="thought", name="judge_{n}", instruction="Score the answer.")
    if score.isdigit():
        return int(score)
    return topic_{n}(name)
total += topic_{n}("Ada")
"""
INTERVIEW = "total = 0\n" + "".join(TOPIC.format(n=n) for n in range(5)) + "print(total)"


def show(page, autogram, path, **options):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    written = visualize_autogram(autogram, path, **options)
    page.goto(written.as_uri())
    page.wait_for_selector("#view[transform]")
    assert requests == [written.as_uri()]
    return written


def box(page, name):
    return page.locator(f'[data-name="{name}"] rect').bounding_box()


def dashes(page, kind):
    return page.eval_on_selector_all(
        f".edge.{kind} path", "all => all.map(p => getComputedStyle(p).strokeDasharray)"
    )


def test_fibonacci(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    written = show(page, compiled(FIBONACCI)[0], tmp_path / "new" / "fib")
    assert written == tmp_path / "new" / "fib.html"
    assert list(written.parent.iterdir()) == [written]
    assert dashes(page, "call") == ["7px, 4px"] * 2
    assert set(dashes(page, "transition")) == {"none"}
    assert box(page, "fibonacci()")["y"] < box(page, "_fibonacci_if1.a")["y"] < box(page, "return")["y"]

    page.get_by_text("last = fibonacci(n - 1)").click()
    fields = dict(zip(*(page.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert (fields["action"], fields["lineno"]) == ("local_function", "9")
    page.keyboard.press("Escape")
    assert page.locator("aside").is_hidden()

    before = box(page, "fibonacci()")
    page.mouse.move(20, 100)
    page.mouse.down()
    page.mouse.move(70, 130)
    page.mouse.up()
    moved = box(page, "fibonacci()")
    assert (moved["x"] - before["x"], moved["y"] - before["y"]) == pytest.approx((50, 30), abs=0.1)
    with page.expect_console_message():
        page.evaluate("addEventListener('wheel', () => console.log('wheel'))")
        page.mouse.wheel(0, -300)
    assert box(page, "fibonacci()")["width"] > 1.5 * before["width"]


def test_a_large_program_has_every_node_apart_from_the_others_and_around_its_text(page, tmp_path):
    autogram, _ = compiled(INTERVIEW)
    assert len(autogram.nodes) >= 75
    show(page, autogram, tmp_path / "interview")
    page.click("#fit")
    boxes = "[n, n.firstChild].map(each => each.getBoundingClientRect().toJSON())"
    drawn = page.eval_on_selector_all(".node", f"all => all.map(n => [n.dataset.name, ...{boxes}])")
    assert {name for name, *_ in drawn} == {*autogram.nodes, "return", "quit"}
    for name, whole, rectangle in drawn:
        assert whole["width"] == pytest.approx(rectangle["width"], abs=1), name
        assert 0 <= whole["left"] < whole["right"] <= 1280 and 0 <= whole["top"] < whole["bottom"] <= 800
    for (*_, a), (*_, b) in itertools.combinations(drawn, 2):
        assert (
            a["right"] < b["left"]
            or b["right"] < a["left"]
            or a["bottom"] < b["top"]
            or b["bottom"] < a["top"]
        )
    assert set(page.locator(".edge text").all_text_contents()) == {"no", "yes"}


def test_text_stays_text_also_in_a_notebooks_frame(page, tmp_path):
    markup = '"></script><img src=x> {{data}} &amp; \\N'
    fields = {"transition_question": "?", "transition_choices": ["<b>", "&"]}
    autogram, _ = built([(markup, "chat", markup, [markup, "$v"], fields)])
    for html in (autogram._repr_html_(), visualize_autogram(autogram, tmp_path / "<i>")._repr_html_()):
        page.set_content(html)
        frame = page.frame_locator("iframe")
        frame.locator("#view[transform] .chat").click()
        assert frame.locator("dd").first.inner_text() == markup
        assert frame.locator("img, b, h1 i").count() == 0


def test_a_category_keeps_its_nodes_and_marks_where_they_lead(tmp_path):
    autogram, _ = built(
        [("a", "chat", "SHOWN", "b", {"state_category": "intro"}), ("b", "chat", "HIDDEN", "quit")]
    )
    text = Path(visualize_autogram(autogram, tmp_path / "a.html", "intro")).read_text(encoding="utf-8")
    assert ("SHOWN" in text, 'data-name="b"' in text, "HIDDEN" in text) == (True, True, False)
    with pytest.raises(UsageError, match="Did you mean 'intro'"):
        visualize_autogram(autogram, tmp_path / "a", "intros")


def test_too_many_nodes_are_refused_at_once(tmp_path):
    with pytest.raises(UsageError, match="2,001 nodes"):
        visualize_autogram(compiled("a = 1\n" * 2001)[0], tmp_path / "a")


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    autogram, _ = compiled(FIBONACCI)
    assert autogram._repr_html_() is None
    with pytest.raises(MissingExtraError, match=r"\[graph\]"):
        visualize_autogram(autogram, tmp_path / "fib")


REWRITTEN = """
def ask(a, b):
    return exec_node(action="chat", instruction="Ask for $a times $b.")
def check(path):
    try:
        with open(path) as file:
            if ask(1, 2) == file.read():
                return True
    except OSError as error:
        ask(error, 0)
    finally:
        print("done")
score = sum([ask(a, b) for a, b in [(3, 4), (6, 7)] if a])
score += ask(1, 1)
match check("answers"):
    case True:
        exec_node(action="thought", instruction="Well done.")
"""


def test_the_authors_own_code_is_shown_with_a_legend(page, tmp_path):
    show(page, compiled(REWRITTEN)[0], tmp_path / "a")
    texts = page.locator(".node text").all_text_contents()
    assert [text for text in texts if "__" in text] == []
    assert {
        "ask(a, b)",
        "except OSError",
        "with open(path) as file",
        "case True",
        "if ask(1, 2) == file.read()",
    } <= set(texts)
    keys = page.locator(".key").evaluate_all("all => all.map(key => getComputedStyle(key).backgroundColor)")
    fills = page.locator(".node:not(.end) rect").evaluate_all(
        "all => all.map(it => getComputedStyle(it).fill)"
    )
    assert len(set(fills)) == 5 and set(fills) <= set(keys)


@pytest.mark.slow
def test_without_scripts_the_graph_is_whole_and_says_why(page, tmp_path):
    frame = compiled(INTERVIEW)[0]._repr_html_().replace("allow-scripts", "")
    page.set_content(frame)
    inside = page.frame_locator("iframe")
    assert inside.get_by_text("Scripts are blocked").is_visible() and inside.locator("#fit").is_hidden()
    whole, drawing = inside.locator("svg").bounding_box(), inside.locator("#view").bounding_box()
    assert (
        whole["x"] <= drawing["x"] and drawing["x"] + drawing["width"] <= whole["x"] + whole["width"] <= 1280
    )
    assert drawing["y"] + drawing["height"] <= whole["y"] + whole["height"]


@pytest.mark.slow
def test_the_keyboard_and_a_pinch(page, tmp_path):
    show(page, compiled(INTERVIEW)[0], tmp_path / "a")
    page.locator("#fit").focus()
    frame = page.locator("svg").bounding_box()
    for _ in range(25):
        page.keyboard.press("Tab")
        node = page.locator(".node:focus rect").bounding_box()
        assert 0 <= node["x"] <= 1280 - node["width"] and frame["y"] <= node["y"] <= 800 - node["height"]
    page.keyboard.press("Space")
    assert page.locator("aside").is_visible()

    touch = page.context.new_cdp_session(page)
    for kind, half in [("touchStart", 50), ("touchMove", 100), ("touchEnd", None)]:
        points = [{"x": 400 + side * half, "y": 400, "id": side + 1} for side in (-1, 1) if half]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert page.locator(".node.chosen rect").bounding_box()["width"] == pytest.approx(
        2 * node["width"], rel=0.05
    )


@pytest.mark.slow
def test_a_notebooks_dark_theme_reaches_the_frame(page):
    page.emulate_media(color_scheme="null")
    page.set_content(f'<body data-jp-theme-light="false">{compiled(FIBONACCI)[0]._repr_html_()}')
    body = page.frame_locator("iframe").locator("body")
    paper = "it => getComputedStyle(it).backgroundColor"
    assert body.evaluate(paper) == "rgb(21, 24, 30)"
    body.get_by_label("Other theme").check()
    assert body.evaluate(paper) == "rgb(255, 255, 255)"


def test_in_a_notebook_the_wheel_scrolls_the_page_and_zooms_only_with_ctrl(page):
    page.set_content(f'{compiled(FIBONACCI)[0]._repr_html_()}<div style="height: 3000px"></div>')
    frame = page.frames[1]
    fitted = frame.wait_for_selector("#view[transform]").get_attribute("transform")
    page.mouse.move(300, 300)
    page.mouse.wheel(0, 100)
    page.wait_for_function("scrollY === 100")
    assert frame.get_attribute("#view", "transform") == fitted
    page.keyboard.down("Control")
    page.mouse.wheel(0, 100)
    frame.wait_for_selector(f'#view:not([transform="{fitted}"])')
    assert page.evaluate("scrollY") == 100
