"""Programs that run without an error and are still wrong: dropped statuses, typed rows, swapped names, lost values."""

import sys

import pytest

from langcode.agent import DEFAULT_CHECKS, grade
from langcode.jupyter import Jupyter
from tests.agent.conftest import agents_on, py, told

SALES = "region,amount\nnorth,12\nsouth,9\neast,159\nwest,1000\n"
TYPED = "df = pd.DataFrame({'region': ['north', 'south'], 'amount': [12, 9]})\n"
READ = "answer = pd.read_csv('sales.csv').amount.sum()"
SETUP = """
import collections, csv, io, os, subprocess, pandas as pd
Test = collections.namedtuple('Test', 'statistic pvalue')
def test(): return Test(0.9, 0.01)
"""
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="The commands are those of a POSIX shell.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "sales.csv").write_text(SALES)
    return folder


@pytest.fixture(scope="module")
def session(folder):
    with Jupyter.local(cwd=folder) as jupyter:
        jupyter.run_cell(SETUP)
        yield jupyter


@pytest.fixture
def agent_of(session):
    session.run_cell("for _ in ('answer', 'df', 'orders', 'rates'): globals().pop(_, None)")
    return agents_on(session)


def failure_of(code, session, check):
    failure = grade(code, jupyter=session, checks=["execution", check], roll_back=False).failure
    return failure and (failure.check, failure.feedback)


@posix_only
@pytest.mark.parametrize(
    "code",
    [
        "os.system('exit 3')",
        "status = os.system('exit 3')\nprint('Done')",
        "from os import system as sh\n[sh(each) for each in ['true', 'exit 3']]",
        "def copy():\n    subprocess.call('exit 3', shell=True)\ncopy()",
        "done = subprocess.run(['sh', '-c', 'exit 3'], capture_output=True)\nprint(done.stdout)",
        "subprocess.getoutput('exit 3')",
        "subprocess.Popen('exit 3', shell=True).wait()",
        "with subprocess.Popen('exit 3', shell=True) as process:\n    process.communicate()",
        "with os.popen('exit 3') as pipe:\n    text = pipe.read()",
        "def f(n):\n    lines = !exit {n}\nf(3)",
        "%sx exit 3",
        "%%bash\nexit 3",
    ],
)
def test_a_failed_command_fails_the_attempt(session, code):
    assert "exit status 3" in failure_of(code, session, "exit_status")[1]


@posix_only
@pytest.mark.parametrize(
    "code",
    [
        "os.system('true')\nlines = !echo a; echo b >&2\nassert lines == ['a', 'b'] and lines.s == 'a b'",
        "if os.system('exit 3'): print('No')",
        "status = os.system('exit 3')\nprint(status)",
        "done = subprocess.run('exit 3', shell=True)\nprint(done.returncode)",
        "def sh(): return subprocess.run('exit 3', shell=True)\nprint(sh().returncode)",
        "print(subprocess.Popen('exit 3', shell=True).wait())",
        "process = subprocess.Popen(['sleep', '60'])\nprocess.kill()\nprocess.wait()",
        "lines = !exit 3\nassert _exit_code == 3",
        "!exit 3\nassert _exit_code == 3",
        "def run(): return 3\nrun()",
    ],
)
def test_a_status_that_the_code_looks_at_is_its_own_affair(session, code):
    assert failure_of(code, session, "exit_status") is None


@posix_only
def test_the_model_reads_a_captured_error_and_other_cells_are_not_watched(agent_of, session):
    agent, model = agent_of(py("x = !cp nope.csv backup.csv"), py("x = 1"))
    assert agent.run("Copy it").attempts[0].failure.check == "exit_status"
    assert "No such file" in told(model)
    assert session.run_cell("_exit_code = 0\nx = !exit 3\n_exit_code").text.strip() == "0"


@pytest.mark.parametrize(
    ("code", "is_swapped"),
    [
        ("p_value, _ = test()", True),
        ("p, r = test()", True),
        ("_, t_stat = test()", True),
        ("result = test()\nagePValue, *rest = result", True),
        ("def f():\n    p_val, r = test()\nf()", True),
        ("for pvalue, statistic in [test() for _ in 'ab']: pass", True),
        ("r, p = test()", False),
        ("stat, p_val = test()", False),
        ("p_corr, _ = test()", False),
        ("a, s = test()", False),
        ("*_, p = test()", False),
        ("p_value, _ = tuple(test())", False),
        ("seen = []\nfor a, b in zip('ab', 'cd'): seen += a, b\nassert seen == list('acbd')", False),
    ],
)
def test_a_named_tuple_that_is_unpacked_against_its_fields(session, code, is_swapped):
    failure = failure_of(code, session, "unpacking")
    assert "The order is `statistic, pvalue`" in failure[1] if is_swapped else failure is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "is_swapped"),
    [("p_value, _", True), ("_, corr", True), ("corr, p_value", False), ("r, p", False)],
)
def test_scipys_results_have_fields_too(session, names, is_swapped):
    code = f"from scipy.stats import pearsonr\n{names} = pearsonr([1, 2, 3], [1, 3, 4])"
    failure = failure_of(code, session, "unpacking")
    assert "The order is `statistic, pvalue`" in failure[1] if is_swapped else failure is None


@pytest.mark.parametrize("returns", [None, int])
@pytest.mark.parametrize("method", ["run", "chat"])
def test_typed_rows_are_sent_back(agent_of, method, returns):
    agent, model = agent_of(py(f"{TYPED}answer = df.amount.sum()"), py(f"{READ}\nprint(answer)"), "1180")
    result = getattr(agent, method)("What is the total amount in sales.csv?", returns=returns)
    assert [each.failure and each.failure.check for each in result.attempts] == ["typed_rows", None]
    assert result.attempts[1].result.text.strip() == "1180" and "never reads the real file" in told(model, 1)


@pytest.mark.parametrize(
    ("code", "is_typed"),
    [
        ("print('Total in sales.csv:', sum([12, 9]))", True),
        ("rows = [('north', 12), ('south', 9)]", True),
        ("text = '''region,amount\nnorth,12\nsouth,9'''\npd.read_csv(io.StringIO(text)).amount.sum()", True),
        ("df = pd.DataFrame({'region': ['A', 'B'], 'amount': [700, 800]})\ndf.amount.sum()", True),
        (f"{TYPED}df.to_csv('sales.csv')\n{READ}", True),
        (f"{TYPED}df.groupby('region').sum().to_csv('totals.csv')", True),
        (f"rates = {{'north': 12, 'south': 9}}\n{READ}", False),
        ("rates = [12, 9]\nwith open(os.path.join('.', 'sales.csv')) as file: file.read()", False),
        (f"{TYPED}df.to_csv('sample.csv')", False),
        ("columns = ['region', 'amount']\nsizes = [1, 2, 3]", False),
    ],
)
def test_what_counts_as_typed_rows_of_a_file(agent_of, folder, code, is_typed):
    failure = agent_of(py(code), max_attempts=1)[0].run("Work on sales.csv.").best.failure
    assert (failure and failure.check) == ("typed_rows" if is_typed else None)
    assert (folder / "sales.csv").read_text() == SALES


@pytest.mark.parametrize(
    ("question", "code", "is_typed"),
    [
        ("Total?", TYPED, True),
        ("Sum orders.", "pd.DataFrame({'region': ['A', 'B'], 'amount': [7, 8]}).amount.sum()", True),
        ("Make one like orders.", "print(pd.DataFrame({'region': ['A', 'B'], 'amount': [7, 8]}))", False),
        ("Sum the amount.", "print(sum([12, 9, 159]))", True),
        ("Total?", f"{TYPED}df.merge(orders)", False),
        ("Sum each amount: north 12, south 9.", TYPED, False),
        ("Sort a list of orders.", "sorted([1, 2, 3])", False),
    ],
)
def test_typed_rows_of_a_table_in_the_kernel(agent_of, session, question, code, is_typed):
    session.run_cell("orders = pd.read_csv('sales.csv').assign(id=[1, 2, 3, 4])")
    failure = agent_of(py(code), max_attempts=1)[0].run(question).best.failure
    assert "`orders`, with 4 rows" in failure.feedback if is_typed else failure is None


@pytest.mark.parametrize(
    ("check", "code"),
    [("exit_status", "os.system('exit 3')"), ("typed_rows", TYPED), ("unpacking", "p, r = test()")],
)
def test_each_check_can_be_left_out(agent_of, check, code):
    others = [name for name in DEFAULT_CHECKS if name != check]
    assert agent_of(py(code), checks=others, max_attempts=1)[0].run("Sum sales.csv.").success


@pytest.mark.parametrize(
    ("code", "parts"),
    [
        (
            "pd.to_numeric(pd.Series(['5'] * 9 + ['$1,200']), errors='coerce')",
            ["1 of 10", "'$1,200'", ".str.replace"],
        ),
        ("pd.to_numeric(pd.Series(['1.250', '80,5']), errors='coerce')", ["'80,5'", "replace('.', '')"]),
        ("pd.cut(pd.Series([0, 5, 6, 7, 15]), [0, 10, 20])", ["1 of 5", "such as 0", "include_lowest"]),
        ("pd.cut(pd.Series([0, 5, None]), [0, 10], right=False)", []),
        ("pd.to_numeric(pd.Series(['5', '7 kg']), errors='coerce')", ["'7 kg'", ".str.extract"]),
        (
            "pd.DataFrame({'a': ['x', 'y']}).apply(pd.to_numeric, errors='coerce')",
            ["'x', 'y'", "not numbers"],
        ),
        (
            "pd.to_datetime(pd.Series(['01/02/2024', '15/02/2024']), errors='coerce')",
            ["'15/02/2024'", "dayfirst=True"],
        ),
        ("pd.Series(['yes', 'No ']).map({'yes': 1, 'no': 0})", ["'No '", "add them"]),
        ("pd.DataFrame({'a': 1, 'note': [None, None, 'x']}).dropna()", ["'note' (2)", "subset="]),
        (
            "import polars as pl\n"
            "pl.DataFrame({'a': ['5', '7 kg']}).with_columns(pl.col('a').cast(pl.Int64, strict=False))",
            ["'7 kg'"],
        ),
        ("pd.to_numeric(pd.Series(['5'] * 9 + ['unknown']), errors='coerce')", []),
    ],
)
def test_a_loss_shows_what_was_lost_and_how_to_keep_it(session, code, parts):
    graded = grade(code, jupyter=session, checks=["execution", "lost_data"], roll_back=False)
    assert graded.passed and len(graded.warnings) == bool(parts)
    assert [part for part in parts if part not in graded.warnings[0]] == []
