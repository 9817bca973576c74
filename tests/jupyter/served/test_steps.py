"""`%undo`, `%redo`, `%changes`, `%%preview` and `%commit`, as a notebook sees them."""

import sys

import pytest

from langcode.jupyter._served.steps import MAX_STEPS
from tests.support.notebook_client import NotebookClient

CRASH = "import os; os.abort()"
OPEN_DATABASE = "import sqlite3; keeper = sqlite3.connect('keeper.db')"


@pytest.fixture(
    scope="module",
    params=[
        *(["exact", "copied"] if sys.platform == "linux" else []),
        pytest.param("portable", marks=[pytest.mark.slow] if sys.platform == "linux" else []),
    ],
)
def book(request, tmp_path_factory):
    """A notebook that the tests share. Each takes back only its own steps."""
    with NotebookClient(tmp_path_factory.mktemp("steps"), portable=request.param == "portable") as client:
        client.way = request.param
        client.value("import os, pathlib, random")
        if request.param == "copied":
            client.value(OPEN_DATABASE)
        yield client


def test_undo_and_redo_move_variables_and_files_together(book):
    file = book.folder / "rows.txt"
    book.value("rows = [1, 2, 3]; pathlib.Path('rows.txt').write_text('three')")
    book.value("rows.pop(); pathlib.Path('rows.txt').write_text('two\\nrows')")
    shown = book.value("%undo")
    assert shown.startswith("Undone: [") and "rows.pop()" in shown
    assert shown.splitlines()[1:4] == ["Taken back:", "  ~ rows: 3 → 2 items", "  ~ rows.txt: 1 → 2 lines"]
    assert (book.value("rows"), file.read_text()) == ("[1, 2, 3]", "three")
    book.value("%undo")
    assert book.value("'rows' in dir()") == "False" and not file.exists()
    assert book.value("%redo 2").count("Redone: [") == 2
    assert (book.value("rows"), file.read_text()) == ("[1, 2]", "two\nrows")
    assert "There is nothing to redo." in book.run("%redo").text


def test_only_a_cell_that_changes_something_ends_redo(book):
    book.value("a = 1")
    book.value("a = 2")
    book.value("%undo\nprint(a)")
    assert book.value("%redo\na").endswith("\n2")
    book.value("%undo\na = 3")
    assert "a later cell has changed something" in book.run("%redo").text
    assert book.value("%undo\na").endswith("\n1")


def test_cells_that_change_nothing_are_not_steps(book):
    book.value("numbers = list(range(100_000))")
    book.value("numbers[50_000] = -1")
    for code in ("random.choice(numbers)", "numbers[1 / 0]", "syntax error"):
        book.run(code)
    shown = book.value("%undo")
    assert "numbers[50_000] = -1" in shown and "later cells in which no change was seen" in shown
    assert book.value("numbers[50_000]\n") == "50000"
    book.value("%undo")


@pytest.mark.parametrize(
    ("code", "line", "check"),
    [
        ("import colorsys", "+ colorsys: import of colorsys", "'colorsys' not in dir()"),
        ("os.environ['STEP'] = '1'", "~ environment variables", "'STEP' not in os.environ"),
        ("os.chdir('..')", "~ working folder", "os.path.basename(os.getcwd()).startswith('steps')"),
        ("random.RATE = 2", "~ random.RATE", "not hasattr(random, 'RATE')"),
    ],
)
def test_imports_and_settings_are_changes(book, code, line, check):
    book.value(code)
    assert line in book.value("%undo")
    assert book.value(check) == "True"


@pytest.mark.slow
def test_changes_lists_the_steps_by_the_count_that_undoes_them(book):
    book.value("first = 1")
    book.value("first")
    book.value("second = '<b>'  # <img src=x> $x$")
    ran = book.run("%changes")
    lines = ran.text.splitlines()
    assert lines[0].startswith("%undo 1: [") and lines[1] == "  + second: str of 3 characters"
    assert lines[2].startswith("%undo 2: [") and lines[3] == "  + first: 1"
    page = ran.of("display_data")[0]["data"]["text/html"]
    assert "&lt;img src=x&gt;" in page and "<img" not in page


def test_a_preview_is_undone_and_its_commit_is_a_step(book):
    book.value("stock = {'tea': 1}")
    shown = book.value(
        "%%preview\nstock['jam'] = random.random(); print(stock['jam'])\nopen('p.txt', 'w').close()"
    )
    assert "~ stock: 1 → 2 items" in shown and "+ p.txt" in shown
    assert not (book.folder / "p.txt").exists()
    assert book.value("%commit").startswith("Committed")
    assert book.value("stock['jam']") == shown.splitlines()[0] and (book.folder / "p.txt").exists()
    assert "nothing to commit" in book.run("%commit").text
    assert "stock['jam'] = random" in book.value("%undo")
    assert book.value("stock") == "{'tea': 1}" and not (book.folder / "p.txt").exists()


def test_a_commit_never_drops_a_later_cell(book):
    book.value("%%preview\nlate = 1")
    book.value("late = 2")
    assert not book.run("%commit").ok
    assert book.value("late") == "2"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("%undo 0", "takes a number of steps"),
        ("%undo all", "not 'all'"),
        pytest.param("%undo 99", "Nothing was done, since there ", marks=pytest.mark.slow),
        ("%changes 2", "takes no arguments"),
        ("%%preview x = 1", "takes only --force"),
        ("%%preview", "needs code"),
    ],
)
def test_a_wrong_command_does_nothing(book, code, cause):
    ran = book.run(code)
    assert not ran.ok and cause in ran.text


def test_someone_elses_edit_stays_and_the_undo_is_not_called_whole(book):
    book.value("pathlib.Path('shared.txt').write_text('cell'); author = 'cell'")
    book.value("author")
    (book.folder / "shared.txt").write_text("an editor")
    shown = book.value("%undo")
    assert shown.startswith("Only partly undone") and "! shared.txt: someone else" in shown
    assert (book.folder / "shared.txt").read_text() == "an editor"


def test_notebooks_and_jupyters_files_are_never_touched(book):
    own, saving = book.folder / "own.ipynb", book.folder / ".~own.ipynb"
    own.write_text("before")
    # A cell that starts a program is taken for the author of every change that a scan finds.
    running = book.client.execute("os.system('echo'); answer = input()", allow_stdin=True)
    book.client.get_stdin_msg(timeout=60)
    saving.write_text("saving")
    own.rename(renamed := book.folder / "renamed.ipynb")
    renamed.write_text("saved")
    book.client.input("yes")
    book.finish(running)
    assert book.value("%undo").startswith("Undone")
    assert (renamed.read_text(), saving.read_text(), own.exists()) == ("saved", "saving", False)

    book.value("pathlib.Path('renamed.ipynb').write_text('by a cell')")
    assert "! renamed.ipynb: it is a notebook" in book.value("%undo")
    assert renamed.read_text() == "by a cell"

    book.value("os.remove('renamed.ipynb')")
    assert book.value("%undo").startswith("Undone")
    assert renamed.read_text() == "by a cell"


@pytest.mark.parametrize("place", [pytest.param(":memory:", marks=pytest.mark.slow), "shop.db"])
def test_an_open_database_goes_back_after_an_undo_and_a_crash(book, place):
    rows = "shop.execute('select count(*) from sales').fetchone()[0]"
    book.value(f"import sqlite3; shop = sqlite3.connect({place!r}); shop.execute('create table sales (n)');")
    book.value("shop.execute('insert into sales values (1)'); shop.commit()")
    book.value("shop.execute('delete from sales'); shop.commit()")
    assert book.value(rows) == "0"
    shown = book.value("%undo")
    assert shown.startswith("Undone") and "table `sales`: 1 → 0 rows" in shown
    assert book.value(rows) == "1"
    assert not book.run(f"shop.execute('insert into sales values (2)'); shop.commit(); {CRASH}").ok
    assert book.value(rows) == "1"
    assert book.value("%undo").startswith("Undone")
    assert book.value(rows) == "0"
    book.value("shop.close(); del shop")


@pytest.mark.slow
def test_a_crash_keeps_what_a_thread_did_before_the_cell(book):
    book.value(
        "import threading, time\nseen = []\n"
        "def wait():\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n"
        "    seen.append('late'); print('appended')\n"
        "threading.Thread(target=wait).start()"
    )
    book.value("%changes")  # The checkpoint after that cell has been taken by now.
    (book.folder / "go").touch()
    book.until_printed("appended")
    assert not book.run(f"seen.append('lost'); {CRASH}").ok
    assert book.value("seen") == "['late']"


@pytest.mark.slow
def test_an_undo_across_a_crash_is_called_whole_only_if_it_is(book):
    book.value("random.LIMIT = 5")
    assert not book.run(CRASH).ok
    assert book.value("%undo").startswith("Undone")
    assert book.value("hasattr(random, 'LIMIT')") == "False"

    book.value("import threading")
    book.value("earlier = 1")
    assert not book.run(CRASH).ok
    book.value("threading.Thread(target=threading.Event().wait, name='poller', daemon=True).start()")
    is_whole = book.value("%undo 2").startswith("Undone")
    assert book.value("'poller' in str(threading.enumerate())") == str(not is_whole)
    assert not book.run(CRASH).ok


def test_a_connection_that_a_cell_replaces_lets_go_of_its_lock(book):
    connect = "import sqlite3; locks = sqlite3.connect('locks.db', timeout=0)"
    book.value(f"{connect}; locks.execute('create table t (n)'); locks.execute('insert into t values (1)');")
    book.value(connect)
    book.value("locks.execute('insert into t values (2)'); locks.commit()")
    assert book.value("locks.execute('select n from t').fetchall()") == "[(2,)]"
    book.value("locks.close(); del locks")


@pytest.mark.slow
def test_the_last_steps_are_kept_however_many_cells_only_look(book):
    for number in range(MAX_STEPS + 2):
        book.value(f"count = {number}")
    for _ in range(25):
        book.value("count")
    assert f"only the last {MAX_STEPS} steps are kept" in book.run(f"%undo {MAX_STEPS + 1}").text
    assert book.value(f"%undo {MAX_STEPS}\ncount").endswith("\n1")


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_large_table_is_a_step_only_when_it_changes(book, library):
    pytest.importorskip(library)
    book.value(f"import {library} as tables, matplotlib.pyplot as plt, numpy as np")
    book.value(
        "df = tables.DataFrame({'a': np.arange(1e6), 'b': ['x', 'y'] * 500_000}); fig, ax = plt.subplots()"
    )
    book.value("df.head(), df.describe(), df.sample(5)")
    book.value("df.iat[777_777, 0] = -1" if library == "pandas" else "df[777_777, 'a'] = -1")
    for code in ("df.head()", "df.sample(5)", "df.describe()", "df['b'].value_counts()", "1"):
        book.value(code)
    shown = book.value("%undo")
    assert shown.startswith("Undone") and "777_777" in shown
    assert book.value("float(df['a'].min())") == "0.0"


@pytest.mark.skipif(sys.platform != "linux", reason="Only an exact checkpoint takes it back.")
def test_a_config_cell_is_a_step_of_its_own(notebook):
    notebook.run("n = 1")
    notebook.run("%config InteractiveShell.ast_node_interactivity = 'all'")
    assert notebook.value("1\n2") == "1\n2" and "configuration" in notebook.value("%undo")
    assert notebook.value("2\nn") == "1"
