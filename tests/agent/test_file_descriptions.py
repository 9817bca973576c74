"""A file is described by the call that loads it. These tests make that call, and compare it with the true values."""

import importlib.util
import random
import re
import zipfile

import openpyxl
import pandas as pd
import polars as pl
import pytest

from langcode._kernel.inspecting import data_files
from langcode._kernel.inspecting.columns import describe_frames, how_to_convert


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def describe(path, question=""):
    return data_files.describe_files([[path]], question)[0]


def write_csv(lines):
    with open("a.csv", "w", encoding="utf-8") as file:
        file.write(lines.replace("|", "\n") + "\n")
    return "a.csv"


def write_sheet(rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save("a.xlsx")
    return "a.xlsx"


def shown_call(text):
    return re.search(r"^Load .* with: (.*)", text, re.M)[1]


def load(text):
    """Make the call that the description shows, check the description against it, and return the columns' values."""
    frame = eval(shown_call(text))
    assert f"That gives {len(frame):,} rows" in text
    lines = [line for line in text.splitlines() if line.startswith("- ")]
    for line, (name, column) in zip(lines, frame.items(), strict=True):
        assert line.startswith(f"- {name!r}: {column.dtype}")
        assert re.findall(r"\((\d+) missing\)$", line) == [str(n) for n in [column.isna().sum()] if n]
    return {name: [None if pd.isna(value) else value for value in column] for name, column in frame.items()}


KV = {"k": ["a", "b", "c"], "v": [10, 20, 12]}


@pytest.mark.parametrize(
    "lines",
    [
        "k,v,day|a,1.250,2024-03-04|b,,2024-03-05|c,NA,",
        ",name,city|0,Ann,Oslo|1,Bo,Rome",
        "name|Ann|Bo",
        "country,2020,2021|a,1,2|b,3,4",
        "0,1,2|5,3,9|4,8,1",
        "name,score|Ann,absent|Bo,3|Cy,4",
        "k,v|a,10|b,20|c,12|d,42",
        "k,v|total,10|part,20|total,30",
        "k,v,w|a,1,2|b,3,4|c,,",
        "k,tags|a,x;y|b,y;z",
        "k,v|a,1||   |b,inf",
        "k,v",
        "k,v,w|Ann,absent,sick|Bo,1,2|Cy,3,4",
        "name,note|Ann,hi|Bo|Cy|Di",
        "id,name,,|1,Ann,x,y|2,Bo,z,w",
    ],
)
def test_a_clean_file_gets_the_plain_call(lines):
    text = describe(write_csv(lines))
    assert shown_call(text) == "pd.read_csv('a.csv')" and load(text)


@pytest.mark.parametrize(
    ("lines", "values", "said"),
    [
        ("k;dose|a;0,125|b;1,250", {"k": ["a", "b"], "dose": [0.125, 1.25]}, ""),
        ("dose|0,125|2,5", {"dose": [0.125, 2.5]}, ""),
        ("Dose, mg;n|0,5;3|1,5;4", {"Dose, mg": [0.5, 1.5], "n": [3, 4]}, ""),
        ("k;v|a;1.250|b;80,5", {"k": ["a", "b"], "v": [1250, 80.5]}, ""),
        ("n;v|1.250;80,5|980;2", {"n": [1250, 980], "v": [80.5, 2]}, "reads '1.250' as 1250"),
        ("k;v|a;1.250|b;980", {"k": ["a", "b"], "v": [1.25, 980]}, "Two readings fit 'v'"),
        ("k;v|a;1,250|b;980", {"k": ["a", "b"], "v": [1.25, 980]}, "Two readings fit 'v'"),
        ('k,v|a,"1,250"|b,980', {"k": ["a", "b"], "v": [1250, 980]}, "Two readings fit 'v'"),
        ("v;w|1,5;2.5|3,5;4.5", {"v": ["1,5", "3,5"], "w": [2.5, 4.5]}, "the comma is a decimal point"),
        (
            "day;v|04.03.2024;1.234,5|05.03.2024;2",
            {"day": ["04.03.2024", "05.03.2024"], "v": [1234.5, 2]},
            "dates as text that fit two readings",
        ),
        ("day|01/02/2024|15/02/2024", {"day": ["01/02/2024", "15/02/2024"]}, "with the day first"),
        ("day|01/02/2024|02/15/2024", {"day": ["01/02/2024", "02/15/2024"]}, "with the month first"),
        ("day|15/02/2024|02/15/2024", {"day": ["15/02/2024", "02/15/2024"]}, "more than one format"),
        ("code,n|0042,1|1300,0", {"code": ["0042", "1300"], "n": [1, 0]}, "leading zeros"),
        ("id,n|12345678901234567,1|,2", {"id": ["12345678901234567", None], "n": [1, 2]}, ""),
        ("region,n|NA,1|EU,|,3", {"region": ["NA", "EU", None], "n": [1, None, 3]}, ""),
        ("region,n|NA,1|EU,NA|EU,3", {"region": ["NA", "EU", "EU"], "n": [1, None, 3]}, ""),
        ("region,n|NA,1|Asia,2", {"region": ["NA", "Asia"], "n": [1, 2]}, "may mean missing"),
        ("sex,n|NA,NA|male,2", {"sex": [None, "male"], "n": [None, 2]}, "keep_default_na=False keeps it"),
        ("k,v|x,1|?,?|y,#DIV/0!", {"k": ["x", "?", "y"], "v": [1, None, None]}, ""),
        ("Sales,|,|k,v|a,10|b,20|c,12", KV, "row 1 (above the header): 'Sales'"),
        ("From,Ann||k,v,w|a,1,2|b,3,4", {"k": ["a", "b"], "v": [1, 3], "w": [2, 4]}, "'From, Ann'"),
        ("k,v|,kg|a,10|b,20|c,12", KV, "row 2 (units): 'kg'"),
        ("k,v|a,10|,||b,20|c,12|,", KV, ""),
        ("k,v|a,10" + "|," * 30 + "|b,20|c,12", KV, "dropna"),
        ("k,v|a,10|k,v|b,20|c,12", KV, "the header again"),
        ("k,v|a,10|b,20|c,12|Total,42||Source: us", KV, "(totals): 'Total, 42'"),
        ("k,v|a,10|b,20|c,12|,42", KV, "(totals)"),
        ("k,v|a,10|b,20|Total,7", {"k": ["a", "b", "Total"], "v": [10, 20, 7]}, "may label a sum"),
        ("k,v|a,10,|b,20,|c,12,", KV, ""),
        ("k, v|a, 10|b, 20|c, 12", KV, ""),
        ("a,10|b,20|c,12", dict(enumerate(KV.values())), "remove header=None"),
        ("k,v|a,10|b|c,12", {**KV, "v": [10, None, 12]}, "fewer cells than the header: 1"),
        ("k|Paris, FR|Rome|Oslo", {"k": ["Paris, FR", "Rome", "Oslo"]}, ""),
        ("k|Oslo|oslo |Rome", {"k": ["Oslo", "oslo ", "Rome"]}, "differ only in spelling"),
    ],
)
def test_the_call_for_a_csv_file_gives_the_true_values(lines, values, said):
    text = describe(write_csv(lines))
    assert load(text) == values and said in text


def test_a_file_that_no_call_reads_rightly_is_quoted_with_the_cause():
    text = describe(write_csv("k,v|a,1,5|b,2"))
    assert "row 2 has more cells than the header" in text and "k,v\na,1,5" in text and "Load" not in text


@pytest.mark.parametrize(
    ("upper", "lower", "names"),
    [
        (["Year", "Cost"], ["Q1", "Q2", "Q1", "Q2"], ["Year Q1", "Year Q2", "Cost Q1", "Cost Q2"]),
        ([2023, 2024], ["Q1", "Q2", "Q1", "Q2"], ["2023 Q1", "2023 Q2", "2024 Q1", "2024 Q2"]),
        (["In", "Out"], [2023, 2024, 2023, 2024], ["In 2023", "In 2024", "Out 2023", "Out 2024"]),
    ],
)
def test_a_header_of_two_merged_rows_gives_one_name_to_each_column(upper, lower, names):
    header = [["Report"], [], ["Region", upper[0], None, upper[1], None], [None, *lower]]
    rows = [*header, ["North", 1, 2, 3, 4], [], ["South", 5, 6, 7, 8]]
    values = load(describe(write_sheet(rows, ["A3:A4", "B3:C3", "D3:E3"])))
    assert values == {"Region": ["North", "South"], **{name: [n, n + 4] for n, name in enumerate(names, 1)}}


def test_the_call_for_a_sheet_gives_the_true_values():
    rows = [["code", "region", "dose"], [None, None, "mg"], ["0042", "NA", "0,5"], [], ["0107", "EU", 1.125]]
    values = load(describe(write_sheet(rows)))
    assert values == {"code": ["0042", "0107"], "region": ["NA", "EU"], "dose": [0.5, 1.125]}


def test_a_real_number_among_typed_ones_survives_the_advised_conversion():
    text = describe(write_sheet([["v", "w"], ["1 250,5", "0,5"], [1.125, "1,5"], ["80,5", "2"]]))
    column = eval(shown_call(text))["v"]
    assert converted(column, re.search(r"apply (.*) before", text)[1]) == [1250.5, 1.125, 80.5]


def test_a_workbook_that_gives_a_wrong_size_is_read_whole(monkeypatch):
    write_sheet([["k", "v"], *zip(*KV.values(), strict=True)])
    with zipfile.ZipFile("a.xlsx") as old, zipfile.ZipFile("b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'ref="A1:B4"', b'ref="A1"'))
    assert openpyxl.load_workbook("b.xlsx", read_only=True).active.max_row == 1
    text = describe("b.xlsx")
    assert shown_call(text) == "pd.read_excel('b.xlsx')" and load(text) == KV
    hide_pandas(monkeypatch)
    assert describe("b.xlsx").endswith("begins:\nk,v\na,10\nb,20")


@pytest.mark.parametrize("index", [pd.Index([7, 3, 5]), pd.Index(["x", "y", "z"], name="key")])
def test_a_parquet_files_index_is_not_a_column(index):
    pd.DataFrame(KV, index).astype({"k": "category"}).to_parquet("a.parquet", row_group_size=2)
    text = describe("a.parquet")
    assert load(text) == KV and "__index" not in text
    assert ("the index 'key'" in text) if index.name else ("index" not in text)


def test_a_large_file_is_read_in_part_and_says_so(monkeypatch):
    monkeypatch.setattr(data_files, "_TEXT_BYTES", 70_000)
    text = describe(write_csv("k;v|" + "abcdefg;0,5|" * 10_000 + "Total;5000"))
    assert shown_call(text) == "pd.read_csv('a.csv', sep=';', decimal=',')"
    assert re.search(r"more than (5,8\d\d) rows \(.* cover only the first \1\)", text)
    assert text.endswith("last line: Total;5000")


def hide_pandas(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "pandas" else find_spec(name)
    )


def test_without_pandas_nothing_is_claimed_for_it(monkeypatch):
    pl.DataFrame(KV).write_parquet("a.parquet")
    hide_pandas(monkeypatch)
    assert describe(write_csv("k;v|a;0,5|b;1|c;2")) == "a.csv begins:\nk;v\na;0,5\nb;1"
    assert "pl.read_parquet('a.parquet')\nThat gives 3 rows" in describe("a.parquet")


def test_a_wide_table_names_its_columns_and_keeps_those_in_the_question():
    def wide(count):
        pd.DataFrame([range(count)] * 2).add_prefix("gene_").to_csv("a.csv", index=False)
        return describe("a.csv", "What is the mean of gene_1500?")

    text = wide(200)
    assert all(f"'gene_{n}'" in text for n in range(200))
    text = wide(2_000)
    assert "'gene_1500'" in text and "with 2,000 columns" in text and "to 'gene_1999'" in text


@pytest.mark.parametrize("library", [pd, pl])
def test_the_few_values_of_a_column_are_listed_if_the_question_names_it(library):
    states = [f"state {n}" for n in range(12)]
    frame = library.DataFrame({"order_status": states, "buyer": ["Ann"] * 12, "password": ["hunter22"] * 12})
    listed = "one of " + ", ".join(map(repr, states))
    text = describe_frames({"df": frame}, "Count the order statuses, and each password.")["df"]
    assert listed in text and "Ann" not in text and "hunter22" not in text
    assert "state 1" not in describe_frames({"df": frame}, "How many rows?")["df"]
    path = write_csv("|".join(["order_status", *states]))
    assert listed in describe(path, "按order_status统计") and listed not in describe(path)


def converted(column, calls):
    return pd.to_numeric(eval(f"column{calls}")).tolist()


def test_advice_on_converting_gives_the_true_numbers_or_both_readings():
    rng = random.Random(0)
    for _ in range(300):
        decimal, thousands = rng.choice([".,", ",.", ", ", ",\xa0", ".'", (",", ""), (".", "")])
        unit, minus = rng.choice(["{}", "${}", "{} €", "{}%"]), rng.choice(["-{}", "({})", "{}-", "\u2212{}"])
        places = rng.randrange(5)
        numbers = [round(rng.uniform(-1, 1) * 10 ** rng.randrange(8), places) for _ in range(2)]
        marks = str.maketrans({".": decimal, ",": thousands})
        texts = [
            (minus if n < 0 else "{}").format(unit.format(f"{abs(n):,.{places}f}".translate(marks)))
            for n in numbers
        ]
        advice = how_to_convert(texts)
        readings = re.findall(r"apply (?:nothing|(\..*?))(?: before|\)$)", advice) or [""]
        assert len(readings) == 1 + ("two readings" in advice)
        assert pytest.approx(numbers) in [converted(pd.Series(texts), calls) for calls in readings], texts


@pytest.mark.parametrize(
    "texts", [["1.5", "80,5"], ["$5", "€5"], ["50%", "0.5"], ["50%", 0.5], ["04.03.2024"], ["1,2,3"]]
)
def test_no_conversion_is_advised_where_none_is_right(texts):
    assert "apply" not in how_to_convert(texts)
