"""Only the questions of the latest run count, and the answers to the others stay in the file."""

from langcode.errors import ModelError
from langcode.evals import Results, evaluate
from langcode.models import ScriptedModel

RIGHT, WRONG = "```python\nx = 1\n```", "```python\nx = 2\n```"


def test_reworded_removed_and_returning_questions(tmp_path):
    out = tmp_path / "out.jsonl"

    def run(texts, replies):
        rows = [{"question": text, "hidden_tests": "assert x == 1"} for text in texts]
        results = evaluate(rows, ScriptedModel(replies), strategies="single", out=out, concurrency=1)
        assert str(Results.load(out)) == str(results)
        assert list(results.to_dataframe().question) == texts
        return results

    def score(results):
        row = results.summary().loc["hidden_tests", "single"]
        return row["count"], row.n, results.failed

    first = run(["Set x.", "Vague.", "Unlucky."], [RIGHT, WRONG, ModelError("The server is down.")])
    assert score(first) == (1, 3, 1)
    assert "Not counted" not in str(first)

    before = out.read_text()
    reworded = run(["Set x.", "Clear."], [RIGHT])
    assert score(reworded) == (2, 2, 0)
    assert "Not counted: the stored trials of 2 other questions" in str(reworded)
    assert out.read_text().startswith(before)
    assert score(first) == (1, 3, 1)

    assert score(run(["Set x."], [])) == (1, 1, 0)
    whole = run(["Set x.", "Vague.", "Unlucky.", "Clear."], [RIGHT])
    assert score(whole) == (3, 4, 0)
    assert "Not counted" not in str(whole)
