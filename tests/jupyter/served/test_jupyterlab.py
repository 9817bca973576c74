"""The langcode kernel in real JupyterLab and Notebook. LANGCODE_PICTURES names a folder for pictures."""

import os

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser  # noqa: F401
from tests.support.jupyterlab import Lab, serve

pytestmark = pytest.mark.slow


@pytest.fixture
def page(browser, request):  # noqa: F811
    with browser.new_context(viewport={"width": 1100, "height": 1000}) as context:
        yield (page := context.new_page())
        picture(page, request.node.name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def url(folder):
    with serve(folder) as address:
        yield address


def picture(page, name):
    if place := os.environ.get("LANGCODE_PICTURES"):
        page.screenshot(path=os.path.join(place, f"{name}.png"))


def test_input_stop_and_a_crash(page, url, folder):
    codes = [
        "name = input('Your name: ')",
        "import time\nprint('sleeping')\ntime.sleep(600)",
        "name = None\nimport ctypes\nctypes.string_at(0)",
        "name = None\nprint('summing')\nsum(range(10**13))",
        "name",
    ]
    lab = Lab(page, url, folder / "work" / "ordinary.ipynb", codes)
    lab.start(0)
    page.locator(".jp-Stdin-input").fill("typed")
    page.keyboard.press("Enter")
    lab.start(1)
    expect(lab.output(1)).to_contain_text("sleeping")
    lab.press_stop()
    expect(lab.output(1)).to_contain_text("KeyboardInterrupt")
    expect(lab.run(2)).to_contain_text("SIGSEGV")
    lab.start(3)
    expect(lab.output(3)).to_contain_text("summing")
    lab.press_stop()
    expect(lab.output(3)).to_contain_text("did not end when it was stopped")
    expect(lab.run(4)).to_contain_text("'typed'")
    picture(page, "crash")


def test_a_widget_is_live_and_goes_back_with_an_undo(page, url, folder):
    codes = [
        "from ipywidgets import interact\nshown = interact(lambda n=3: print('square', n * n))",
        "shown.widget.children[0].value = 5",
        "%undo",
    ]
    lab = Lab(page, url, folder / "work" / "widgets.ipynb", codes)
    expect(lab.run(0)).to_contain_text("square 9")
    lab.output(0).locator(".noUi-handle").press("ArrowRight")
    expect(lab.output(0)).to_contain_text("square 16")
    lab.run(1)
    expect(lab.output(0)).to_contain_text("square 25")
    lab.run(2)
    expect(lab.output(0).locator(".widget-readout")).to_have_text("4")
    expect(lab.output(0)).to_contain_text("square 16")
    lab.output(0).locator(".noUi-handle").press("ArrowLeft")
    expect(lab.output(0)).to_contain_text("square 9")
    expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_attached()
    picture(page, "widgets")


def test_undo_takes_back_variables_and_files_but_not_the_notebook(page, url, folder):
    sales, path = folder / "work" / "sales.csv", folder / "work" / "sales.ipynb"
    sales.write_text(original := "region,units,price\nnorth,12,9.5\nsouth,,4.0\neast,7,12.0\n")
    codes = [
        'import pandas as pd\ndf = pd.read_csv("sales.csv")',
        'del df["price"]\ndf.to_csv("sales.csv", index=False)',
        "%undo",
        "df = None\nimport ctypes; ctypes.string_at(0)",
        "df",
        "%%preview\ndf = df.dropna()",
        "%commit",
        "%undo",
        "%redo",
        "%changes",
    ]
    lab = Lab(page, url, path, codes)
    lab.run(0, 1)
    page.keyboard.press("Control+s")
    expect(page.locator(".lm-DockPanel .lm-TabBar-tab.jp-mod-dirty")).to_have_count(0)
    expect(lab.run(2)).to_contain_text("sales.csv")
    assert sales.read_text() == original and '"execution_count": 2' in path.read_text()
    expect(lab.run(3, 4)).to_contain_text("price")
    page.evaluate("jupyterapp.shell.collapseLeft()")
    picture(page, "undo")
    expect(lab.run(5)).to_contain_text("3 → 2 rows")
    expect(lab.run(6, 7, 8, 9)).to_contain_text("df")
    picture(page, "commands")
    page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
    expect(page.locator("body[data-jp-theme-light=false]")).to_be_attached()
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    picture(page, "commands-dark")


def test_notebook_7(page, tmp_path):
    with serve(tmp_path, "notebook") as url:
        codes = ["n = 1", "n = 2", "%undo", "n"]
        lab = Lab(page, url, tmp_path / "work" / "classic.ipynb", codes, view="notebooks")
        expect(lab.run(0, 1, 2, 3).locator(".jp-OutputArea-output")).to_have_text("1")
