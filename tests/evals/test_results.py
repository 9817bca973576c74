from pathlib import Path

import pytest

from langcode.errors import DataError
from langcode.evals import Results
from langcode.evals._results_file import AttemptRecord, ResultsFile, Trial
from tests.support.browser import browser, page  # noqa: F401

SETTINGS = {"model": "tiny", "scorers": ["executes"]}


def trial(id, score, strategy="single", number=1, **fields):
    fields = {"question": "?", "digest": ""} | fields
    return Trial(id=str(id), strategy=strategy, trial=number, scores={"executes": score}, **fields)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def results_of(path):
    def results_of(trials):
        results_file = ResultsFile(path)
        with results_file.appending(SETTINGS):
            for each in trials:
                results_file.append(each)
        return Results.load(path)

    return results_of


def test_63_of_78(results_of):
    results = results_of(trial(n, n < 63) for n in range(78))
    assert "63/78  0.8077 ± 0.0446   ± 0.0446" in str(results)


def test_trials_that_agree_add_nothing_to_the_clustered_error(results_of):
    results = results_of(trial(n, n < 5, number=number) for n in range(10) for number in range(4))
    row = results.summary().loc["executes", "single"]
    assert (row.fraction, row.n) == (0.5, 40)
    assert row.se == pytest.approx((0.25 / 40) ** 0.5)
    assert row.clustered_se == pytest.approx((0.25 / 10) ** 0.5)


def test_a_gain_is_over_the_trials_that_both_strategies_have(results_of):
    single = [trial(n, n < 2) for n in range(5)]
    row = (
        results_of([*single, *(trial(n, n < 3, "full") for n in range(4))]).summary().loc["executes", "full"]
    )
    assert (row.gain, row.gain_se) == pytest.approx((0.25, (0.25 * 0.75 / 4) ** 0.5))


def test_unknown_tokens_are_not_zero(results_of):
    results = results_of([trial(1, 1, input_tokens=10, output_tokens=4), trial(2, 1, input_tokens=None)])
    assert str(results).splitlines()[-3].split() == ["single", "2", "0", "0.00", "unknown", "2", "0.00"]


def test_the_chart_has_a_bar_and_an_error_bar_for_each_strategy(results_of, tmp_path):
    results = results_of([trial(1, 1), trial(2, 0), trial(1, 1, "$full_$"), trial(2, 1, "$full_$")])
    (axes,) = results.plot(tmp_path / "chart.png").axes
    assert [bar.get_height() for bar in axes.patches] == [0.5, 1]
    (((_, low), (_, high)),) = axes.collections[0].get_segments()
    assert high - low == pytest.approx(2 * 0.5 / 2**0.5)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_report_opens_each_attempt_and_keeps_text_as_text(results_of, tmp_path, page):  # noqa: F811
    markup = "</pre><img id=injected src=x>\ud800"
    attempts = [AttemptRecord(code="1 / 0", passed=False, feedback=markup), AttemptRecord(passed=True)]
    results = results_of([trial(1, 0, markup[:-1], question=markup, attempts=attempts), trial(2, 1)])
    page.goto(results.to_html(tmp_path / "report.html").as_uri())
    code = page.get_by_text("1 / 0")
    assert not code.is_visible()
    page.locator(".trial > summary").first.click()
    page.get_by_text("Attempt 1").click()
    assert code.is_visible()
    assert page.locator("#injected").count() == 0
    assert "<img" not in results._repr_html_()
    page.get_by_label("Only trials in which something failed").check()
    assert [each.is_visible() for each in page.locator("article").all()] == [True, False]


def test_on_a_phone_the_report_shows_every_badge_in_the_order_of_the_dataset(path, tmp_path, page):  # noqa: F811
    results_file = ResultsFile(path)
    scores = {"imports": 1, "executes": 1, "hidden_tests": 0}
    with results_file.appending(
        {"model": "tiny", "model_settings": {"max_tokens": 50}, "scorers": list(scores)}
    ):
        for position in 1, 0:
            each = trial(position, 1, "a_strategy_of_thirty_letters_x", position=position)
            results_file.append(each.model_copy(update={"scores": scores}))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(Results.load(path).to_html(tmp_path / "report.html").as_uri())
    assert page.locator("h3").all_text_contents() == ["0", "1"]
    assert page.locator("h1 + p").inner_text() == "max tokens: 50"
    badge = page.locator(".bad").first.bounding_box()
    assert badge["x"] + badge["width"] <= 390
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_long_names_and_large_scores_leave_the_chart_readable(path):
    results_file = ResultsFile(path)
    with results_file.appending({"model": "tiny", "scorers": ["executes", "length"]}):
        for n in range(4):
            each = trial(1, 1, f"a_strategy_of_thirty_letters_{n}")
            results_file.append(each.model_copy(update={"scores": {"executes": 1, "length": 34.5}}))
    figure = Results.load(path).plot()
    figure.draw_without_rendering()
    fractions, lengths = figure.axes
    assert fractions.get_ylim()[1] < 1.2 < 34.5 < lengths.get_ylim()[1]
    legend = figure.legends[0].get_window_extent()
    assert 0 <= legend.x0 < legend.x1 <= figure.bbox.x1


def test_results_without_trials_still_show(results_of, tmp_path):
    results = results_of([])
    assert "No trial" in str(results)
    assert results.summary().empty
    assert results.to_dataframe().empty
    assert "No trial" in results.to_html(tmp_path / "report.html").read_text()


def test_a_line_cut_short_by_a_kill_is_dropped(results_of, path):
    results_of([trial(1, 1), trial(2, 1)])
    path.write_bytes(path.read_bytes()[:-20])
    assert len(Results.load(path)) == 1
    assert list(results_of([trial(3, 0)]).to_dataframe().id) == ["1", "3"]


def test_two_runs_cannot_write_one_file(results_of, path):
    with ResultsFile(path).appending(SETTINGS), pytest.raises(DataError, match="Another evaluation"):
        results_of([])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"question": "a"}\n', "does not hold the results"),
        ('{"type": "langcode_evaluation", "version": 2, "settings": {}}\n', "Upgrade langcode"),
        (
            '{"type": "langcode_evaluation", "version": 1, "settings": {}}\n{}\n',
            "line 2: this is not a trial",
        ),
    ],
)
def test_a_file_that_cannot_be_continued_is_left_as_it_is(results_of, path, content, message):
    path.write_text(content)
    with pytest.raises(DataError, match=message):
        results_of([trial(1, 1)])
    assert path.read_text() == content


def test_version_1_opens():
    results = Results.load(Path(__file__).parent / "fixtures" / "v1.jsonl")
    assert results.summary().loc["hidden_tests"].fraction.to_dict() == {"single": 0, "full": 1}
    assert list(results.to_dataframe().calls) == [1, 2]
