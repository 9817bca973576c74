"""What the kernel knows and the model cannot see."""

import contextlib
import json
import re
import sqlite3

import openpyxl
import pandas as pd
import pytest

from langcode.agent import grade
from langcode.jupyter import Jupyter
from tests.agent.conftest import agents_on, py, told

SALES = 'id, price,note\n1,"1,200",\n2,"3,400",\n3,"5,600",late\n4,78,\n'


def first_request(make, question):
    agent, model = make(py("1"))
    agent.run(question)
    return told(model)


def test_a_text_table_is_described_however_it_was_saved(agent_of, tmp_path):
    (tmp_path / "a.csv").write_text(SALES)
    saved = "Sales in May;;\r\n\r\n" + SALES.replace(",", ";").replace('"1;', '"1,').replace('"3;', '"3,')
    (tmp_path / "my b.CSV").write_bytes(saved.replace('"5;', '"5,').encode("utf-8-sig"))
    (tmp_path / "other.csv").write_text("unnamed")
    text = first_request(agent_of, "Is a.csv like my b.CSV, or 'missing.csv'?")
    columns = "4 rows, with the columns:\n- 'id': int64\n- ' price' (this name begins with a space): "
    assert text.count(columns) == 2 and len(re.findall(r"'note': \w+ \(3 missing\)", text)) == 2
    assert "pd.read_csv('a.csv', thousands=',')" in text and "id, price,note\n1,1200," in text
    assert "exact name is 'my b.CSV'" in text and "pd.read_csv('my b.CSV', sep=';', skiprows=2" in text
    assert f"pandas {pd.__version__[:3]}" in text and "unnamed" not in text


def test_other_formats_are_previewed_or_named_with_the_reason(agent_of, tmp_path):
    book = openpyxl.Workbook()
    book.active.title = "Cover"
    sheet = book.create_sheet("Data")
    for row in [("title", "total"), ("Emma", 7)]:
        sheet.append(row)
    book.save(tmp_path / "books.xlsx")
    pd.DataFrame({"weight": [2.5]}).to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.json").write_text(json.dumps({"rows": [{"city": "Oslo"}]}))
    with contextlib.closing(sqlite3.connect(tmp_path / "t.db")) as database:
        database.executescript('CREATE TABLE "my pets" (kind); INSERT INTO "my pets" VALUES (\'cat\')')
    (tmp_path / "old.csv").write_bytes("région".encode("cp1252"))
    text = first_request(agent_of, "Compare books.xlsx, t.parquet, t.json, t.db and old.csv.")
    for part in [
        *("sheets 'Cover', 'Data'", "'total': int", "Emma,7", "'weight': float64", "2.5", "'city': str"),
        *('"my pets": kind', "begins:\n  cat", "old.csv cannot be previewed: it is not UTF-8"),
    ]:
        assert part in text


def test_a_question_that_names_no_file_gets_a_bounded_list(agent_of, tmp_path):
    (tmp_path / "data").mkdir()
    for name in [*(f"{n}.txt" for n in range(300)), "data/sales.csv", ".env"]:
        (tmp_path / name).write_text("contents")
    text = first_request(agent_of, "Total the sales file.")
    assert "has: 'data/sales.csv', '0.txt'" in text and "and more" in text and len(text) < 1_500
    assert ".env" not in text and "contents" not in text
    assert "sales.csv" not in first_request(agent_of, "Write is_leap(year).")
    agent, model = agent_of(py("x = 1"))
    assert agent.run("Set x.", tests="assert x").success and "sales.csv" not in told(model)


def test_a_frames_columns_are_quoted_without_its_values(analyst_of, with_pandas):
    with_pandas.run_cell("df = pd.DataFrame({' price': ['1,200', '3,400.5'], 'day': ['2024-01-05', None]})")
    text = first_request(analyst_of, "Total?")
    assert (
        re.search(r"' price' \(this name begins with a space\): (str|object), numbers as text", text)
        and "dates as text (1 missing)" in text
        and "numbers as text (apply .str.replace(',', '') before converting)" in text
        and "1,200" not in text
    )


@pytest.mark.parametrize(
    ("cell", "warning"),
    [
        ("df = pd.read_csv('a.csv').dropna()", "4 → 1 row"),
        ("def load():\n    df = pd.read_csv('a.csv')\n    df.dropna(inplace=True)\nload()", "4 → 1 row"),
        ("pd.to_numeric(pd.read_csv('a.csv')[' price'], errors='coerce').mean()", "such as '1,200'"),
        ("loaded = loaded[loaded.id > 9]", "4 → 0 rows"),
        ("loaded.assign(kept=[1, 1, None, 1]).dropna(subset='kept')", None),
        ("loaded.note.dropna(); loaded.dropna(subset='id'); loaded.id.map(str)", None),
    ],
)
def test_a_cell_that_loses_data_is_shown_as_such(analyst_of, with_pandas, tmp_path, cell, warning):
    (tmp_path / "a.csv").write_text(SALES)
    with_pandas.run_cell("loaded = pd.read_csv('a.csv')")
    agent, model = analyst_of(py(cell), "Done.")
    reply = agent.chat("Go")
    assert reply.success and len(reply.warnings) == bool(warning)
    assert not warning or (warning in reply.warnings[0] and warning in told(model))


def test_a_wide_table_is_shown_whole_and_the_users_settings_stay(analyst_of, with_pandas):
    with_pandas.run_cell("wide = pd.DataFrame(np.zeros((60, 40), int)).add_prefix('column')")
    before = with_pandas.run_cell("wide").text
    agent, model = analyst_of(py("wide"), "Done.")
    agent.chat("Go")
    assert all(f"column{n} " in told(model).rpartition("Output:")[2] for n in range(39))
    assert with_pandas.run_cell("wide").text == before


def test_a_failing_assert_shows_its_values_wherever_it_is(jupyter, tmp_path):
    (tmp_path / "checker.py").write_text("def check(n):\n    assert n < 5")
    define = "calls = []\ndef slug(text):\n    calls.append(text)\n    return text.lower()\n"
    for code, hint in [
        ("assert slug('A B') == 'a-b'", "got 'a b', expected 'a-b'"),
        (
            "def test():\n    for x in ['A']:\n        assert 'b' == slug(x), 'oh'\ntest()",
            "got 'a', expected 'b'",
        ),
        ("assert calls or len(slug('AB')) > 2", "len(slug('AB')) was 2"),
        ("import checker\nchecker.check(7)", "n was 7"),
    ]:
        assert hint in grade(define + code, jupyter=jupyter, roll_back=False).failure.hints
        assert len(jupyter.get("calls")) <= 1
    assert grade(define + "assert slug('A') == 'a' or slug('B')", jupyter=jupyter, roll_back=False).passed
    assert jupyter.evaluate("[name for name in globals() if ' ' in name]") == []


def test_a_failing_shell_command_fails_the_attempt_but_not_a_plain_cell(jupyter):
    for code in ["!echo oops; exit 3\n!true", "def f(n):\n    !echo oops {n} '$HOME'; exit {n}\nf(3)"]:
        failure = grade(code, jupyter=jupyter, roll_back=False).failure
        assert failure.check == "execution" and "oops" in failure.feedback and "status 3" in failure.feedback
    assert not grade("%pip install --no-index no-such-package", jupyter=jupyter, roll_back=False).passed
    assert not jupyter.run_cell("!exit 3").error


def test_a_rewritten_module_is_imported_anew(agent_of, tmp_path):
    (tmp_path / "prices.py").write_text("from rates import RATE\nPRICE = 10 * RATE")
    (tmp_path / "state.py").write_text("seen = []")
    write = "with open('rates.py', 'w') as file: file.write('RATE = {}')\nimport prices, state\n"
    show = "state.seen.append(prices.PRICE)\nprint(state.seen)"
    agent, _ = agent_of(py(write.format(1) + show), py(write.format(2) + show), py("from rates import NEW"))
    assert [agent.run("Go").result.text.strip() for _ in range(2)] == ["[10]", "[10, 20]"]
    (tmp_path / "rates.py").write_text("NEW = 1")
    assert agent.run("Go").success


def test_what_an_import_prints_is_in_the_result(jupyter, tmp_path):
    (tmp_path / "loud.py").write_text(
        "import sys\nout = sys.stdout\nprint('hello')\nprint('hm', file=sys.stderr)"
    )
    result = grade("import loud\nprint('later', file=loud.out)", jupyter=jupyter).result
    assert (result.stdout, result.stderr) == ("hello\nlater\n", "hm\n")


def test_the_environments_secrets_are_masked(tmp_path):
    environ = {"SHOP_API_KEY": "sk-" + "z" * 200, "DB_URL": "pg://me:hunter22@db/x", "REGION": "northern"}
    show = "import os\nprint([os.environ[name] for name in ('SHOP_API_KEY', 'DB_URL', 'REGION')] * 99)"
    with Jupyter.local(cwd=tmp_path, environ=environ) as jupyter:
        agent, model = agents_on(jupyter)(
            py(show), py("k = os.environ['SHOP_API_KEY']\nint(k + '')\n"), "No."
        )
        reply = agent.chat("Go")
    assert (
        "northern" in told(model)
        and "<secret>" in told(model)
        and "hunter22" in reply.attempts[0].result.text
    )
    assert "hunter22" not in told(model) + agent.history.to_json()
    assert "zzzz" not in told(model)


@pytest.mark.parametrize(
    ("code", "is_made_up"),
    [
        ("data = {'net': [10, 20]}\norders = pd.DataFrame(data)", True),
        ("orders = pd.DataFrame([{'net': 10}])", True),
        ("rates = pd.DataFrame({'net': [10, 20]})", False),
        ("orders = pd.DataFrame({'net': other.net})", False),
    ],
)
def test_sample_data_in_place_of_the_users_table_is_flagged(analyst_of, with_pandas, code, is_made_up):
    with_pandas.run_cell("orders = pd.DataFrame({'net': range(50)}); other = orders.head(2)")
    agent, model = analyst_of(py(code))
    assert (
        agent.run("Total?").warnings
        == ["The code replaced the table `orders` with data that it typed in."] * is_made_up
    )
    assert "do not load them again" in told(model, 0)
