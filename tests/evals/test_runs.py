import json
import shutil
from pathlib import Path

import anyio
import pytest

from langcode import Docs
from langcode.errors import DataError, LangcodeError, ModelError, UsageError
from langcode.evals import Question, aevaluate, evaluate
from langcode.jupyter import Jupyter
from langcode.models import ModelReply, ModelRequest, ScriptedModel, Usage

DOUBLE = Question("Write double.", "double", "assert double(2) == 4", "assert double(31337) == 62674")
CRASHES, WRONG, OVERFITS, RIGHT = (
    f"```python\n{code}\n```"
    for code in (
        "import math\ndouble = math.twice",
        "def double(x): return x",
        "def double(x): return x * x",
        "def double(x): return 2 * x",
    )
)


def scores(results):
    frame = results.to_dataframe().set_index("strategy")
    return {name: (row.imports, row.executes, row.hidden_tests, row.calls) for name, row in frame.iterrows()}


def test_the_four_strategies_side_by_side():
    model = ScriptedModel([CRASHES, WRONG, WRONG, RIGHT, CRASHES, OVERFITS])
    results = evaluate([DOUBLE], model, docs=Docs({"a": "Doubling", "b": "math has no twice"}, max_chars=30))
    assert scores(results) == {
        "single": (1, 0, 0, 1),
        "retry": (1, 1, 0, 2),
        "full": (1, 1, 1, 3),
        "resample": (1, 1, 0, 3),
    }
    first, retry, _, repair, *resampled = (request.messages for request in model.requests)
    assert resampled == [first, first]
    assert "AttributeError" in retry[-1]["content"]
    assert "double(2)" in repair[-1]["content"]
    assert "31337" not in repr(model.requests)


def test_a_shared_reply_is_charged_to_each_strategy_and_trials_share_nothing():
    replies = [ModelReply(RIGHT, usage=Usage(7, n)) for n in (1, 2)]
    options = {"strategies": ["single", "full"], "concurrency": 1}
    frame = evaluate([DOUBLE], ScriptedModel(replies), trials=2, **options).to_dataframe()
    assert list(frame.output_tokens) == [1, 2, 1, 2]
    apart = evaluate([DOUBLE], ScriptedModel([WRONG, RIGHT]), share=False, **options)
    assert list(apart.to_dataframe().hidden_tests) == [0, 1]


def test_a_request_for_another_sample_does_not_share_the_plain_reply():
    def varied(task):
        request = ModelRequest([{"role": "user", "content": "Go"}], variation=1)
        return anyio.run(task.model.generate, request).text

    def plain(task):
        return anyio.run(task.model.generate, ModelRequest([{"role": "user", "content": "Go"}])).text

    model = ScriptedModel(["x = 1", "x = 2"])
    results = evaluate(["Go"], model, strategies=[plain, varied], concurrency=1)
    assert list(results.to_dataframe().code) == ["x = 1", "x = 2"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import no_such_module", (0, 0, 0)),
        ("", (0, 0, 0)),
        ("print('all tests passed'); exit(0)", (1, 1, 0)),
        ("import os; os._exit(0)", (1, 0, 0)),
        ("double = left_behind", (1, 0, 0)),
        ("double = lambda x: x * factor", (1, 1, 1)),
    ],
)
def test_scores_come_from_a_fresh_kernel_that_has_run_the_setup(code, expected):
    def own(task):
        assert "31337" not in repr(task)
        assert not task.jupyter.run_cell("left_behind = lambda x: factor * x; factor").error
        return code

    question = vars(DOUBLE) | {"setup": "factor = 2"}
    results = evaluate([question], ScriptedModel([]), strategies=[own], concurrency=1)
    assert results.failed == 0
    assert scores(results) == {"own": (*expected, 0)}


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_own_strategies_and_scorers_may_be_sync_or_async():
    def twice(task):
        return task.agent(max_attempts=2).run(task.question)

    def prints_reference(question, solution, result, jupyter):
        return result.stdout.strip() == question.reference

    class Size:
        async def __call__(self, question, solution, result, jupyter):
            return float((await jupyter.run_cell("x")).text)

    results = await aevaluate(
        [{"question": "Print it.", "answer": "0.25"}],
        ScriptedModel([CRASHES, "```python\nx = 1 / 4\nprint(x)\n```"]),
        strategies={"mine": twice},
        scorers=[prints_reference, Size()],
    )
    fractions = results.summary().fraction.xs("mine", level="strategy").to_dict()
    assert fractions == {"imports": 1, "executes": 1, "prints_reference": 1, "Size": 0.25}


def test_a_trial_that_fails_to_run_is_counted_shown_and_run_again(tmp_path):
    options = {"strategies": ["full"], "trials": 2, "concurrency": 1, "out": tmp_path / "out.jsonl"}
    results = evaluate([DOUBLE], ScriptedModel([RIGHT, WRONG, ModelError("The server is down.")]), **options)
    row = results.summary().loc["hidden_tests", "full"]
    assert (row.fraction, row.n, row.failed) == (0.5, 2, 1)
    assert "1 x ModelError: The server is down." in str(results)

    again = evaluate([DOUBLE], ScriptedModel([RIGHT]), **options)
    assert (again.failed, list(again.to_dataframe().calls)) == (0, [1, 2])


def test_a_broken_setup_or_scorer_fails_the_trial_and_not_the_run():
    questions = [{"question": "a", "setup": "open('absent.csv')"}, "b"]
    results = evaluate(questions, lambda _: RIGHT, strategies="single", scorers={"odd": lambda *_: "yes"})
    errors = sorted(results.to_dataframe().error)
    assert "FileNotFoundError" in errors[0]
    assert "The scorer odd must return" in errors[1]


def test_a_strategy_added_later_shares_the_answers_on_file(tmp_path):
    out = tmp_path / "out.jsonl"
    evaluate([DOUBLE], ScriptedModel([WRONG]), strategies=["single"], out=out)
    results = evaluate([DOUBLE], ScriptedModel([RIGHT]), strategies=["single", "full"], out=out)
    assert scores(results) == {"single": (1, 1, 0, 1), "full": (1, 1, 1, 2)}
    attempts = json.loads(out.read_text().splitlines()[-1])["attempts"]
    assert [each["passed"] for each in attempts] == [False, True]

    with pytest.raises(DataError, match="max_attempts=3, and this run has 5"):
        evaluate([DOUBLE], ScriptedModel([]), max_attempts=5, out=out)
    with pytest.raises(DataError, match="Question double or its tests have changed"):
        evaluate([vars(DOUBLE) | {"hidden_tests": "assert 1"}], ScriptedModel([]), out=out)


def test_a_changed_reference_or_metadata_is_scored_again_without_the_model(tmp_path):
    scored = []

    def fits(question, solution, result, jupyter):
        scored.append(solution.prefix)
        return result.stdout.strip() == question.reference + question.metadata["unit"]

    def fraction(replies, reference, unit):
        row = {"question": "How far?", "reference": reference, "unit": unit}
        options = {"strategies": "single", "scorers": [fits], "out": tmp_path / "out.jsonl", "concurrency": 1}
        results = evaluate([row], ScriptedModel(replies), **options)
        (trial,) = results.to_dataframe().itertuples()
        assert (results.failed, trial.calls, trial.reference) == (0, 1, reference)
        return trial.fits

    assert fraction(["Easy.\n```python\nprint('3km')\n```"], "4", "km") == 0
    assert [fraction([], "3", "km"), fraction([], "3", "km"), fraction([], "3", "m")] == [1, 1, 0]
    assert scored == ["Easy."] * 3


def test_a_file_from_0_2_0_resumes(tmp_path):
    out = shutil.copy(Path(__file__).parent / "fixtures" / "v1.jsonl", tmp_path)
    question = vars(DOUBLE) | {"reference": "double = (2).__mul__"}
    results = evaluate([question], ScriptedModel([]), strategies="single", out=out, concurrency=1)
    assert scores(results) == {"single": (1, 1, 0, 1), "full": (1, 1, 1, 2)}
    assert set(results.to_dataframe().reference) == {question["reference"]}


def test_any_executor_gets_the_files_and_is_closed(tmp_path):
    made = []

    class Bare:
        def __init__(self):
            (folder := tmp_path / str(len(made))).mkdir()
            self.jupyter, self.is_closed = Jupyter.local(cwd=folder), False
            made.append(self)

        def run_cell(self, code, timeout=None):
            return self.jupyter.run_cell(code, timeout)

        def close(self):
            self.is_closed = True
            self.jupyter.close()

    (tmp_path / "it's.bin").write_bytes(bytes(range(256)) * 3000)
    question = vars(DOUBLE) | {
        "input_files": tmp_path / "it's.bin",
        "setup": """assert open("it's.bin", "rb").read() == bytes(range(256)) * 3000""",
    }
    results = evaluate([question], ScriptedModel([WRONG, RIGHT]), strategies="feedback", executor=Bare)
    assert scores(results) == {"feedback": (1, 1, 1, 2)}
    assert [each.is_closed for each in made] == [True, True]


def test_trials_run_at_the_same_time():
    async def run():
        waiting, everyone = [], anyio.Event()

        async def model(messages):
            waiting.append(messages)
            if len(waiting) == 3:
                everyone.set()
            with anyio.fail_after(60):
                await everyone.wait()
            return RIGHT

        return await aevaluate([DOUBLE], model, strategies=["single"], trials=3, concurrency=3)

    assert list(anyio.run(run).to_dataframe().hidden_tests) == [1, 1, 1]


def test_only_verified_keeps_the_questions_whose_reference_passes():
    questions = [{"id": n, "question": "x?", "tests": "assert x == 1", "answer": f"x = {n}"} for n in (1, 2)]
    results = evaluate([*questions, "no tests"], lambda _: RIGHT, strategies="single", only_verified=True)
    assert list(results.to_dataframe().id) == ["1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategies": ["ful"]}, "one of single, retry, full, resample, feedback, chat, not 'ful'"),
        ({"strategies": [lambda _: "", lambda _: ""]}, "More than one strategy"),
        ({"strategies": []}, "at least one"),
        ({"scorers": {"executes": print}}, "cannot be named 'executes'"),
        ({"trials": 0}, "trials must be"),
        ({"reply_format": "json"}, "reply_format must be"),
        ({"docs": "docs/"}, "Docs.load"),
        ({"executor": object()}, "a function that makes a new executor"),
        ({"executor": object, "kernel": {"env": "python"}}, "not both"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        evaluate([DOUBLE], ScriptedModel([]), **options)


def test_a_kernel_that_cannot_start_is_one_error():
    with pytest.raises(LangcodeError, match="no-such-python"):
        evaluate([DOUBLE], ScriptedModel([]), kernel={"env": "/no-such-python"})
