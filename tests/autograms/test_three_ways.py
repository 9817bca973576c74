"""Source, `add_node` and a sheet give one graph."""

import csv
import io
from pathlib import Path

import pytest

from langcode.autograms import read_autogram
from langcode.errors import AutogramError
from langcode.models import ScriptedModel
from tests.autograms.support import talk

CAFE = Path(__file__).parent / "fixtures" / "cafe.csv"
FIELDS = [
    'name="ask", action="chat", instruction="Offer tea.", transitions=["pour", "ask"], '
    'transition_question="Did they accept?", transition_choices=["yes", "no"]',
    'name="pour", action="python_function", instruction="cups = 1", transitions=["quit"]',
]
FILES = {
    "source.py": "".join(f"exec_node({fields})\n" for fields in FIELDS),
    "by_hand.py": "from langcode.autograms import Autogram\nautogram = Autogram()\n"
    + "".join(f"autogram.add_node({fields})\n" for fields in FIELDS),
    "sheet.csv": "Name,Action,Instruction,Transitions,"
    "Transition Question,Transition Choice A,Transition Choice B\n"
    'ask,chat,Offer tea.,"pour, ask",Did they accept?,yes,no\npour,python_function,cups = 1,quit\n',
}


def graph(path):
    return {name: node.given() | {"lineno": 0} for name, node in read_autogram(path).nodes.items()}


@pytest.mark.parametrize("name", FILES)
def test_one_graph(tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    assert graph(str(tmp_path / name)) == graph(FILES["source.py"])
    texts, memory = talk(
        read_autogram(tmp_path / name, ScriptedModel(["Tea?", "No", "Sure?", "Yes"])), "no", "ok"
    )
    assert (texts, memory.get_variable_dict()) == (["Tea?", "Sure?", None], {"cups": 1})


def test_a_sheets_cells():
    autogram = read_autogram(CAFE, ScriptedModel(["A"]))
    greet = autogram.nodes["greet"]
    assert (greet.transition_probs, greet.transition_context) == ((0.75, 0.25), 2)
    assert (greet.transition_choices, greet.user_instruction_transitions) == (
        ("yes, gladly", "no"),
        ("Order.", "Refuse."),
    )
    assert autogram.nodes["tell"].blocking_states == ("greet", "price")
    assert talk(autogram, "Tea")[0] == ["Tea, or a café crème?", 'That is 5; say "thanks".']


def test_a_sheet_as_a_spreadsheet_saves_it(tmp_path):
    header, *rows = csv.reader(io.StringIO(CAFE.read_text(encoding="utf-8")))
    rows[0][1], rows[0][-1] = "Chat Exact", "0,05"
    blank = [""] * len(header)
    with (tmp_path / "CAFE.CSV").open("w", encoding="utf-8-sig", newline="") as file:
        everything = [
            ["The café", *blank[1:]],
            blank,
            [cell.upper() for cell in header],
            rows[0],
            blank,
            *rows[1:],
        ]
        csv.writer(file, delimiter=";").writerows(everything)
    assert graph(tmp_path / "CAFE.CSV") == graph(CAFE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Name,Action,Instrucion\na,chat,x", "'instrucion', which is no field.*Did you mean 'instruction'"),
        ("Title\n\nName,Action,Transitions\na,chat,b", "line 4, node 'a': there is no node 'b'"),
        ("Name,Action,Transition Choice B\na,chat,x", "line 2: choice A is blank"),
        ("Name,Action,Transitions\n,chat,quit", "line 2: a node needs a name"),
    ],
)
def test_a_mistake_in_a_sheet(tmp_path, text, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(AutogramError, match=rf"bad\.csv, .*{message}"):
        read_autogram(tmp_path / "bad.csv")
