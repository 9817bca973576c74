"""What the HTML report tells a reader, in a real browser."""

import pytest

from langcode.evals import Question, Results, evaluate
from langcode.evals._results_file import ResultsFile, Trial
from tests.support.browser import browser, page  # noqa: F401

# ruff: noqa: F811

QUESTION = "What is the **total** of `1 < 2` & <b>3</b>?"


def model(messages):
    """Never stops running cells in a chat. Otherwise it fails once, and then repairs its code."""
    if "Prints" in str(messages):
        return f"```python\nprint({len(str(messages))})\n```"
    code = "answer = 3" if "ZeroDivisionError" in str(messages) else "answer = 1 / 0"
    return f"I **add** them.\n\n```python\n{code}\n```"


async def endless_chat(task):
    return await task.agent(max_cells=1).achat("Prints", returns=task.returns)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    results = evaluate(
        [Question(QUESTION, expected_value=3)],
        model=model,
        strategies=["single", "full", endless_chat],
        out=folder / "results.jsonl",
    )
    return results.to_html(folder / "report.html").as_uri()


def test_a_question_is_headed_by_its_text_and_markdown_is_rendered(page, report):
    page.goto(report)
    assert page.locator("h3").all_text_contents() == ["What is the total of 1 < 2 & <b>3</b>?"]
    assert set(page.locator(".prose strong").all_text_contents()) == {"total", "add"}
    assert page.locator("article b").count() == 0


def test_the_filter_hides_a_repaired_trial_and_each_failure_gives_its_reason(page, report):
    page.goto(report)
    page.get_by_label("Only trials").check()
    assert page.locator(".name:visible").all_text_contents() == ["single, trial 1", "endless_chat, trial 1"]
    assert page.locator(".stop").all_text_contents() == ["ran out of attempts", "ran out of cells"]


def test_the_best_strategy_is_marked_unless_all_are_equal(page, tmp_path):
    names = ("succeeded", "right_value", "silently_wrong", "length")
    results_file = ResultsFile(tmp_path / "results.jsonl")
    with results_file.appending({"model": "tiny", "scorers": ["length"]}):
        for strategy, scores in [("single", (1, 0, 1, 50)), ("full", (1, 1, 0, 20))]:
            scores = dict(zip(names, scores, strict=True))
            results_file.append(
                Trial(id="q", strategy=strategy, trial=1, digest="", question="?", scores=scores)
            )
    page.goto(Results.load(results_file.path).to_html(tmp_path / "report.html").as_uri())
    assert page.locator(".verdict").inner_text() == "Best on right_value: full."
    assert [row.split("\t")[:2] for row in page.locator(".leader").all_inner_texts()] == [
        ["length", "single (highest)"],
        ["right_value", "full (best)"],
        ["silently_wrong", "full (best)"],
    ]
