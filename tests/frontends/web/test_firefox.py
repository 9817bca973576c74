"""One visit to the page in Firefox, through all that browsers do differently. Playwright cannot drive a stock one."""

import json
import shutil
import subprocess

import pytest

from langcode.frontends.web import create_app
from tests.frontends.serving import FOREVER, TOKEN, fenced, serving
from tests.support.processes import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PROBE = """
const outcome = (work) => { try { work(); return "reached"; } catch { return "refused"; } };
fetch("../openapi.json", {mode: "no-cors"}).then(() => "reached", () => "refused")
    .then((network) => element.append([outcome(() => parent.document.title), network].join()));
"""


@pytest.fixture
def firefox(tmp_path):
    """Headless, kept to loopback, and downloading into `tmp_path`."""
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    if executable is None:
        pytest.skip("There is no firefox on PATH.")
    driver = pytest.importorskip("marionette_driver.marionette")
    preferences = {
        "marionette.port": 0,
        "network.dns.disabled": True,
        "network.proxy.type": 0,
        "network.captive-portal-service.enabled": False,
        "network.connectivity-service.enabled": False,
        "browser.download.folderList": 2,
        "browser.download.dir": str(tmp_path),
        "browser.download.alwaysOpenPanel": False,
    }
    (profile := tmp_path / "profile").mkdir()
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in preferences.items()]
    (profile / "user.js").write_text("\n".join(lines))
    arguments = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port = profile / "MarionetteActivePort"
            assert eventually(lambda: port.exists() and port.read_text(), 120)
            browser = driver.Marionette("127.0.0.1", int(port.read_text()))
            browser.start_session({"strictFileInteractability": False})  # The file chooser is hidden.
            browser.timeout.implicit = 90
            yield browser
            browser.delete_session()
        finally:
            process.terminate()


def test_a_visit(firefox, tmp_path):
    def find(selector):
        return firefox.find_element("css selector", selector)

    def run(text, mode="code", state="passed"):
        number = firefox.execute_script("return document.querySelectorAll('.card').length") + 1
        find("#run:enabled")
        find(f"[value={mode}]").click()
        find(".cm-content").send_keys(text)
        find("#run").click()
        return find(f".card:nth-of-type({number})[data-state={state}]")

    def text_in_frame(card, selector):
        firefox.switch_to_frame(card.find_element("css selector", "iframe"))
        text = find(selector).get_property("textContent")
        firefox.switch_to_frame()
        return text

    def downloaded(control, name):
        control.click()
        path = tmp_path / name
        assert eventually(lambda: path.exists() and path.stat().st_size, 60)
        content = path.read_bytes()
        path.unlink()
        return content

    answers = iter([fenced("print(len(df))"), "- One row, so $x^n$ is the same."])
    (upload := tmp_path / "profile/sales.csv").write_text("region,net\nnorth,3\n")
    with serving(create_app(TOKEN, model=lambda messages: next(answers))) as url:
        firefox.navigate(f"{url}/#token={TOKEN}")
        find("#status[data-state=ready]")
        find("#chooser").send_keys(str(upload))
        find(".file")
        table = run("import pandas as pd; df = pd.read_csv('sales.csv'); df")
        assert text_in_frame(table, "td") == "north"
        script = run(f"display({{'application/javascript': {PROBE!r}}}, raw=True)")
        firefox.switch_to_frame(script.find_element("css selector", "iframe"))
        assert eventually(lambda: "refused,refused" in find("#output").text)
        firefox.switch_to_frame()
        for code, label in [
            ("import plotly.express as px; px.bar(df, x='region', y='net').show()", ".xtick"),
            (
                "import altair as alt; alt.Chart(df).mark_bar().encode(x='region', y='net')",
                ".role-axis-label",
            ),
        ]:
            chart = run(code)
            assert text_in_frame(chart, label) == "north"
            save = chart.find_element("css selector", ".chart button")
            assert downloaded(save, "plot.png").startswith(b"\x89PNG")
        assert run("How many?", "chat").find_element("css selector", ".answer li msup").is_displayed()
        run(f"open('sales.csv', 'w').close()\n{FOREVER}", state="running")
        find(".cm-content").send_keys("a draft")
        firefox.refresh()
        assert find(".card[data-state=running] .terminal span").text == "begun"
        assert find(".cm-content").text == "a draft"
        find("#stop").click()
        firefox.find_element("xpath", "//button[small='0 B']")
        find("#undo:enabled").click()
        restored = firefox.find_element("xpath", f"//button[small='{upload.stat().st_size} B']")
        assert downloaded(restored, "sales.csv") == upload.read_bytes()
