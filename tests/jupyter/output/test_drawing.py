"""However code shows or saves a picture, the caller gets it once, with its data."""

from datetime import timedelta

import pytest

from langcode.jupyter import ExecutionResult, Jupyter, JupyterServer, Limits, Table
from langcode.jupyter._output.fold import Fold

INLINE, AGG = "module://matplotlib_inline.backend_inline", "Agg"
PLOT = "fig = plt.figure(figsize=(2, 2)); plt.plot([1, 2], [3, 5], label='net'); plt.title('Trend')\n"


@pytest.fixture(scope="module")
def jupyter(tmp_path_factory):
    with Jupyter.local(cwd=tmp_path_factory.mktemp("work")) as session:
        run(session, "import matplotlib, matplotlib.pyplot as plt, numpy as np, pandas as pd")
        run(session, "df = pd.DataFrame({'region': list('NSNS'), 'year': [1, 1, 2, 2], 'net': [3, 5, 4, 8]})")
        yield session


def run(jupyter, code):
    result = jupyter.run_cell(code)
    assert not result.error, result.text
    return result


def data_of(chart):
    return chart.kind, [(series.label, series.x, series.y) for series in chart.series]


@pytest.mark.parametrize("backend", [INLINE, AGG], ids=["inline", "agg"])
@pytest.mark.parametrize(
    "ending",
    [
        "plt.show()",
        "fig.show()",
        "fig",
        "pass",
        "plt.savefig('trend.png'); plt.close()",
        "plt.savefig('trend.png'); plt.show()",
        "plt.savefig('trend.svg'); plt.savefig('trend.png')",
        "display(fig); fig.savefig('trend.png')",
        "fig.savefig('trend.png'); from IPython.display import Image; Image('trend.png')",
    ],
)
def test_a_figure_arrives_once(jupyter, backend, ending):
    result = run(jupyter, f"plt.close('all'); matplotlib.use({backend!r})\n{PLOT}{ending}")
    assert (len(result.images), len(result.charts), result.stdout) == (1, 1, "")
    assert '[line chart "Trend"; net: (1, 3), (2, 5)]' in result.text
    assert ("[saved as trend.png]" in result.text) == ("trend.png" in ending)
    assert run(jupyter, "1").text == "1"


def test_each_version_of_a_figure_arrives_and_a_flood_of_files_is_bounded(jupyter):
    loop = "for n in range(3): plt.clf(); plt.plot([n, 9]); plt.savefig('step.png')"
    assert [chart.series[0].y[0] for chart in run(jupyter, f"{PLOT}{loop}\nplt.close()").charts] == [0, 1, 2]
    many = run(
        jupyter, "from PIL import Image\nfor n in range(25): Image.new('L', (2, 2), n).save('dot.png')"
    )
    assert (len(many.images), "5 more saved pictures" in many.text) == (20, True)
    once = run(jupyter, "dot = Image.new('RGB', (2, 2)); dot.show(); dot.save('dot.png')")
    assert (len(once.images), once.text) == (1, "[image]\n[saved as dot.png]")


BY_REGION = [("N", [1, 2], [3, 4]), ("S", [1, 2], [5, 8])]


@pytest.mark.parametrize(
    ("code", "kind", "series"),
    [
        ("plt.bar(['a', 'b'], [1, 2])", "bar", [("", ["a", "b"], [1, 2])]),
        (
            "pd.Series([1, 2], pd.date_range('2024', periods=2, freq='MS')).plot()",
            "line",
            [("", ["2024-01-01", "2024-02-01"], [1, 2])],
        ),
        (
            "pd.Series([1, 2], pd.date_range('2024', periods=2)).plot()",
            "line",
            [("", ["2024-01-01", "2024-01-02"], [1, 2])],
        ),
        ("pd.Series([1, 2, 4], list('abc')).plot()", "line", [("", list("abc"), [1, 2, 4])]),
        (
            "plt.plot([0.4, 1], [1.4, 2]); plt.yticks([1, 2], ['1%', '2%'])",
            "line",
            [("", [0.4, 1], [1.4, 2])],
        ),
        ("s = pd.Series([3, 4], [7, 8]); plt.plot([0])[0].set_data(s, s)", "line", [("", [3, 4], [3, 4])]),
        ("plt.barh(['a', 'b'], [1, 2])", "bar", [("", [1, 2], ["a", "b"])]),
        ("df.groupby('region').net.sum().plot.bar()", "bar", [("net", ["N", "S"], [7, 13])]),
        ("plt.hist([0, 1, 4], bins=2)", "histogram", [("", [1, 3], [2, 1])]),
        ("plt.pie([1, 3], labels=['a', 'b'])", "pie", [("", ["a", "b"], [0.25, 0.75])]),
        ("plt.plot([1, np.nan]); plt.axhline(0)", "line", [("", [0, 1], [1, None])]),
        ("plt.scatter(pd.to_datetime(['2024-01-02']), [1])", "scatter", [("", ["2024-01-02"], [1])]),
        ("plt.boxplot([1, 2, 3])", "box", [("1", ["min", "q1", "median", "q3", "max"], [1, 1.5, 2, 2.5, 3])]),
        ("sns.barplot(df, x='region', y='net')", "bar", [("", ["N", "S"], [3.5, 6.5])]),
        ("sns.lineplot(df, x='year', y='net', hue='region')", "line", BY_REGION),
        ("sns.scatterplot(df, x='year', y='net', hue='region')", "scatter", BY_REGION),
        (
            "sns.heatmap(df.pivot(index='region', columns='year', values='net'))",
            "heatmap",
            [(n, ["1", "2"], y) for n, _, y in BY_REGION],
        ),
        ("px.line(df, x='year', y='net', color='region')", "line", BY_REGION),
        ("px.pie(names=['a', 'b'], values=[1, 3])", "pie", [("", ["a", "b"], [1, 3])]),
        ("alt.Chart(df).mark_point().encode(x='year', y='net', color='region')", "scatter", BY_REGION),
        ("alt.Chart(df).mark_bar().encode(x='region', y='sum(net)')", "bar", [("", ["N", "S"], [7, 13])]),
        ("alt.Chart(df).mark_bar().encode(x=alt.X('net', bin=True), y='count()')", "histogram", []),
    ],
)
def test_charts_are_data(jupyter, code, kind, series):
    imports = {
        "sns": "import seaborn as sns",
        "px.": "import plotly.express as px",
        "alt": "import altair as alt",
    }
    result = run(jupyter, f"plt.close('all')\n{imports.get(code[:3], '')}\n{code}")
    assert list(map(data_of, result.charts)) == [(kind, series)]
    assert ExecutionResult.from_json(result.to_json()) == result


@pytest.mark.parametrize(
    "ending", ["fig.show()", "fig.show(renderer='browser')", "fig.write_html('net.html'); fig"]
)
def test_plotly_is_small_and_says_what_was_drawn(jupyter, ending):
    figure = "import plotly.express as px; fig = px.bar(df[:2], x='region', y='net', title='Net by region')"
    result = run(jupyter, f"plt.close('all'); {figure}\n{ending}")
    assert result.text.startswith('[bar chart "Net by region"; x: region; y: net; (N, 3), (S, 5)]')
    assert (len(result.charts), len(result.to_json()) < 30_000) == (1, True)


def test_long_series_are_sampled(jupyter):
    (series,) = run(jupyter, "plt.close('all'); plt.plot(np.arange(100_000));").charts[0].series
    assert (series.points, len(series.y), series.y[0], series.y[-1]) == (100_000, 1_000, 0, 99_999)


def test_tables(jupyter):
    frame = "pd.DataFrame({'n': [1.5, None] * 50, 'day': pd.Timestamp('2024-01-02')})"
    (table,) = run(jupyter, frame).tables
    assert (table.columns, table.types[0], table.shape, len(table.rows)) == (
        ["n", "day"],
        "float64",
        (100, 2),
        50,
    )
    assert table.rows[:2] == [[1.5, "2024-01-02"], [None, "2024-01-02"]]
    assert run(jupyter, "df.groupby('region').net.sum()").tables[0].rows == [["N", 7], ["S", 13]]
    assert run(jupyter, "import polars; polars.DataFrame({'a': [1]})").tables == [
        Table(["a"], ["Int64"], [[1]], (1, 1))
    ]
    assert run(jupyter, "from IPython.display import clear_output; display(df); clear_output()").tables == []


def test_labels_use_an_installed_font_or_say_what_to_install(jupyter):
    has_font = (
        "any(ord('销') in ft2font.FT2Font(path).get_charmap() for path in font_manager.findSystemFonts())"
    )
    run(jupyter, "from matplotlib import font_manager, ft2font")
    result = run(jupyter, "plt.close('all'); plt.style.use('ggplot'); plt.plot([1]); plt.title('销售');")
    assert (result.stderr == "") if jupyter.evaluate(has_font) else "No installed font" in result.stderr
    unknown = run(jupyter, "plt.close('all'); plt.plot([1]); plt.title('\\U00016fe1');")
    assert ("apt install fonts-noto" in unknown.stderr, "Glyph" in unknown.stderr) == (True, False)


def test_tqdm_draws_text_although_ipywidgets_is_installed(jupyter):
    assert (
        "3/3" in run(jupyter, "plt.close('all'); from tqdm.auto import tqdm; _ = list(tqdm(range(3)))").stderr
    )


def test_on_a_remote_kernel(tmp_path):
    with JupyterServer.launch(cwd=tmp_path) as server, Jupyter.remote(server.url, server.token) as remote:
        result = run(
            remote,
            f"import matplotlib; matplotlib.use('Agg')\nimport matplotlib.pyplot as plt\n{PLOT}plt.show()",
        )
    assert (len(result.images), result.charts[0].title) == (1, "Trend")


@pytest.mark.parametrize(
    "nonsense", [None, 1, "text", [[]], {"charts": [{}], "table": {"rows": 1}, "data": [1], "mark": {}}]
)
def test_a_malformed_description_is_passed_over(nonsense):
    fold = Fold("cell", Limits(), lambda event, size: None)
    for mime in ("text/plain", "application/vnd.plotly.v1+json", "application/vnd.vegalite.v6+json"):
        fold.feed("display_data", {"data": {mime: nonsense}, "metadata": {"langcode": nonsense}})
    result = fold.result(None, timedelta(0), state_lost=False)
    assert (len(result.events), result.charts, result.tables) == (3, [], [])
