import json
from pathlib import Path

import pytest

from langcode.agent import History
from langcode.errors import DataError
from tests.agent.conftest import py, told

PLOT = "from IPython.display import display\ndisplay({'image/png': 'QU' + 'JD'}, raw=True)"


def test_the_model_looks_over_several_cells_and_then_answers(agent_of):
    agent, model = agent_of(
        py("xs = [3, 4]"), py("xs.clear()\nxs[0]"), py("sum(xs)"), "<think>So.</think>Seven."
    )
    reply = agent.chat("Total?")
    assert (reply.answer, reply.success) == ("Seven.", True)
    assert [attempt.passed for attempt in reply.attempts] == [True, False, True]
    assert model.requests[-1].messages[-1]["content"] == "Output:\n7"
    assert "give the whole cell again" in model.requests[2].messages[-1]["content"]


@pytest.mark.parametrize(
    "answer", ["Hello.", "print(x)", "Use <code>len(xs)</code> for it.", "A table:\n```\na b\n```"]
)
def test_prose_runs_nothing(agent_of, answer):
    reply = agent_of(answer)[0].chat("Hi")
    assert (reply.answer, reply.attempts) == (answer, [])


def test_an_answer_that_quotes_its_cell_does_not_run_it_again(agent_of):
    reply = agent_of(py("print(7)"), py("print(7)") + "\nThat gives 7.")[0].chat("Seven?")
    assert len(reply.attempts) == 1 and reply.answer.endswith("That gives 7.")


def test_the_last_cell_alone_is_no_answer(agent_of):
    reply = agent_of(py("print(7)"), py("print(7)"), "Seven.")[0].chat("Seven?")
    assert reply.answer == "Seven." and reply.attempts[1].result is None


def test_a_reply_displays_its_doubts_and_never_unrun_code_as_the_answer(agent_of, monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.publish_display_data", shown.append)
    agent, _ = agent_of("**41**", "**41**", py("1 / 0"), py("unrun()"), max_attempts=1)
    for message in ("Guess", "Compute"):
        agent.chat(message)._ipython_display_()
    guessed, failed = (each["text/html"] for each in shown)
    assert "<strong>41</strong>" in guessed and "Nothing computed these numbers: 41" in guessed
    assert failed.startswith("<div><p><b>Failed") and "unrun" not in failed


@pytest.mark.parametrize(
    ("lead", "code", "is_run"),
    [
        ("The total is 7. For example:", "xs.clear()", False),
        ("The total is 7. Now let me clear it:", "xs.clear()", False),
        ("The total is 7. For example:", "print(len(xs))", True),
        ("You can clear it like this:", "xs.clear()", True),
        ("", "xs.clear()", True),
    ],
)
def test_code_beside_a_result_runs_only_if_it_changes_nothing(agent_of, lead, code, is_run):
    reply = agent_of(py("xs = [7]\nsum(xs)"), f"{lead}\n{py(code)}", "Done.")[0].chat("Total?")
    assert reply.success and sum(each.result is not None for each in reply.attempts) == 1 + is_run


def test_code_that_follows_a_made_up_output_waits_for_the_real_one(agent_of):
    agent, model = agent_of(f"{py('print(6 * 7)')}\nOutput:\n{py('41')}\nSo:\n{py('print(41 + 1)')}", "Done.")
    assert agent.chat("Go").attempts[0].solution.source == "print(6 * 7)" and "41" not in told(model)


@pytest.mark.parametrize("cells", [["1", "2", "3", "4"], ["1 / 0", "2 / 0"]])
def test_at_its_limit_the_model_must_answer(agent_of, cells):
    agent, model = agent_of(*map(py, cells), "I do not know.", max_cells=4, max_attempts=2)
    reply = agent.chat("Go")
    assert (reply.answer, reply.stop_reason) == ("I do not know.", "max_attempts")
    assert "no more code" in told(model)


def test_the_model_is_told_of_variables(agent_of, jupyter):
    jupyter.run_cell("import pandas as pd\nsales = pd.DataFrame({'region': ['n'] * 3, 'units': [1, 2, 3]})")
    agent, model = agent_of("Three.")
    agent.chat("How many rows?")
    for part in ("sales", "DataFrame", "3 rows", "region", "units"):
        assert part in told(model)


@pytest.mark.parametrize("show_images", [False, True])
def test_plots_are_shown_only_if_asked_and_never_as_text(agent_of, show_images):
    agent, model = agent_of(py(PLOT), "It rises.", show_images=show_images)
    assert [image.content for image in agent.chat("Plot it").images] == ["QUJD"]
    last = model.requests[-1].messages[-1]
    assert (last["role"], last.get("images")) == (
        "user",
        ["data:image/png;base64,QUJD"] if show_images else None,
    )
    assert "QUJD" not in told(model)


def test_the_history_saves_resumes_and_resets(agent_of):
    first, _ = agent_of(py("print(6 * 7)"), "It is even.")
    first.run("The answer?")
    first.chat("Odd or even?")
    for saved in (first.history, first.history.to_json(), json.loads(json.dumps(first.history))):
        second, model = agent_of("Yes.", "Hello.", history=saved)
        second.chat("Sure?")
        assert [m["role"] for m in model.requests[0].messages] == [
            "system",
            *["user", "assistant"] * 2,
            "user",
        ]
        assert all(part in told(model) for part in ("The answer?", "42", "It is even."))
        second.reset()
        second.chat("Hi")
        assert "42" not in told(model)
    assert "Sure?" not in first.history.to_json()


def test_a_long_history_is_kept_whole_but_sent_in_part(agent_of):
    turn = [
        {"role": "user", "content": "q" * 1000, "images": ["data:"]},
        {"role": "assistant", "content": "a"},
    ]
    agent, model = agent_of("Yes.", history=turn * 200)
    agent.chat("Still there?")
    assert len(agent.history) == 402 and 20_000 < len(told(model)) < 26_000
    assert sum(len(message.get("images", ())) for message in model.requests[0].messages) == 4


def test_version_1_of_the_history_opens():
    text = (Path(__file__).parent / "fixtures/history-1.json").read_text()
    assert History.from_json(text) == json.loads(text)["messages"]


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"version": 2}', '{"version": 1, "messages": [1]}'])
def test_a_broken_history(text):
    with pytest.raises(DataError):
        History.from_json(text)


def test_secrets_in_variables_are_not_volunteered(agent_of, jupyter):
    jupyter.run_cell("""api_key = 'hunter2'; config = {'login': "it's hunter2", 'port': 80}""")
    agent, model = agent_of(py("api_key + 1"), "No.")
    agent.chat("Go")
    assert "api_key" in told(model, 0) and "'port': 80" in told(model, 0) and "hunter2" not in told(model)


def test_many_variables_do_not_flood_the_request(agent_of, jupyter):
    jupyter.run_cell("globals().update({f'v{n}': n for n in range(5000)})")
    agent, model = agent_of("Many.")
    agent.chat("How many?")
    assert len(told(model)) < 6_000 and "v4999" in told(model)
