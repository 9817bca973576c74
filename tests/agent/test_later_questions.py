"""What a later question knows of earlier ones: which cells were undone, and which tables lost data."""

import pytest

from langcode.agent import CodeAgent
from langcode.agent._damage import Damage
from langcode.jupyter import Jupyter
from langcode.jupyter._adapter import TranscriptEntry
from langcode.models import ScriptedModel
from tests.agent.conftest import WithoutCheckpoints, agents_on, py, told

UNDONE = "What they did is undone"
LOAD = "df = pd.DataFrame({'n': range(12)}).where(lambda t: t.n % 4 == 1).assign(row=range(12))"


def question(model):
    return model.requests[-1].messages[-1]["content"]


@pytest.mark.parametrize("method", ["run", "chat"])
def test_the_model_is_told_what_a_restore_undid(agent_of, jupyter, method):
    later = py("print(1)") if method == "run" else "Hello."
    agent, model = agent_of(py("kept = 1"), py("gone = 2"), later, later, later)
    agent.run("First")
    before = jupyter.checkpoint()
    agent.run("Second")
    after = jupyter.checkpoint()
    jupyter.restore(before)
    for _ in range(2):
        getattr(agent, method)("Later")
        assert (
            UNDONE in question(model) and "gone = 2" in question(model) and "kept = 1" not in question(model)
        )
    jupyter.restore(after)
    getattr(agent, method)("Later")
    assert "gone = 2" not in question(model)


@pytest.mark.parametrize("has_transcript", [True, False])
def test_an_undone_output_supports_no_number(jupyter, has_transcript):
    agent_of = agents_on(jupyter if has_transcript else WithoutCheckpoints(jupyter))
    agent, model = agent_of(py("print(600 + 17)"), *["It is 617."] * 4)
    agent.chat("How many?")
    assert agent.chat("Again?").unsupported == [] and UNDONE not in told(model)
    jupyter.restart()
    assert agent.chat("Again?").unsupported == ["617"] and UNDONE in told(model)


def test_a_history_knows_what_was_undone_only_in_its_own_session(agent_of, jupyter):
    first, _ = agent_of(py("gone = 2"))
    first.run("First")
    jupyter.restart()
    with Jupyter.local() as other:
        for session in (jupyter, other):
            CodeAgent(model := ScriptedModel(["Hello."]), session, history=first.history).chat("Hello")
            assert (UNDONE in told(model)) == (session is jupyter)


def test_a_loss_is_warned_of_for_as_long_as_answers_rest_on_it(analyst_of, with_pandas):
    def warnings(code):
        with_pandas.run_cell("globals().pop('answer', None)")
        agent, model = analyst_of(py(f"answer = int({code})"))
        reply = agent.chat("How much?", returns=int)
        assert len(model.requests) == 1 and reply.success
        return reply.warnings

    with_pandas.run_cell(LOAD)
    before = with_pandas.checkpoint(exact=False)
    (first,) = analyst_of(py("raw = df.copy()\ndf = df.dropna()"))[0].run("Tidy").warnings
    with_pandas.run_cell("totals = df.sum()")
    assert [first in each for each in warnings("df.row.sum()")] == [True]
    assert warnings("raw.row.sum()") == []
    agent, model = analyst_of(py("print(df.row.sum() + 700)"), "It is 715.", "I said 715.", "Goodbye.")
    assert first in agent.chat("How much?").warnings[0] and f"df, totals: {first}" in told(model, 0)
    assert first in agent.chat("What did you say?").warnings[0] and agent.chat("Thanks").warnings == []
    assert analyst_of(py("print(len(df))"), checks=["execution"])[0].run("How many?").warnings == []
    with_pandas.run_cell(LOAD)
    assert warnings("df.row.sum()") == [] and len(warnings("totals.row")) == 1
    with_pandas.restore(before)
    assert warnings("df.row.sum()") == []
    analyst_of(py("df = df[df.row > 9]"))[0].run("Filter")
    assert len(analyst_of(py("print(len(df))"))[0].run("How many?").warnings) == 1


@pytest.mark.parametrize(
    ("code", "is_warned"),
    [
        ("print(df)", True),
        ("print(total())", True),
        ("df = load()\nprint(df, total())", False),
        ("with open('f') as file:\n    df = load(file)\nprint(df)", False),
        ("if __name__ == '__main__':\n    df = load()\n    print(df)", False),
        ("if maybe:\n    df = load()\nprint(df)", True),
        ("print([df for df in others])", False),
        ("def f(df): return df\nprint(f(other))", False),
        ("df += 1", True),
        ("print(rows)", True),
        ("print(flag)", True),
    ],
)
def test_which_code_rests_on_a_damaged_table(code, is_warned):
    damage = Damage()
    for entry in [
        TranscriptEntry("cell", "def total(): return df.sum()"),
        TranscriptEntry("warning", text="Lost.", names=("df",)),
        TranscriptEntry("cell", "1 / 0\ndf = load()", status="error"),
        TranscriptEntry("cell", "rows = []\nfor row in df:\n    rows.append(row)\nif len(df):\n    flag = 1"),
    ]:
        damage.follow(entry)
    assert bool(damage.read_by(code)) == is_warned
