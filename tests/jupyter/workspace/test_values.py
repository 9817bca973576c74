import dataclasses
import datetime as dt
import sys
import threading
import types
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from langcode._kernel.transfer import wire
from langcode.errors import KernelError, UsageError, WorkspaceError
from langcode.jupyter import Jupyter
from tests.jupyter.workspace.conftest import run
from tests.jupyter.workspace.test_codec import every_dtype


def test_values_go_in_and_come_out(anywhere):
    anywhere.set("order", {"day": dt.date(2024, 2, 28), "prices": [Decimal("1.10"), Decimal("2.20")]})
    run(anywhere, "total = order['day'].replace(day=29), sum(order['prices']), b'\\xff'")
    assert anywhere.get("total") == (dt.date(2024, 2, 29), Decimal("3.30"), b"\xff")


def test_a_frame_keeps_its_types(anywhere):
    if anywhere.run_cell(f"import pandas, pyarrow; assert pandas.__version__ == {pd.__version__!r}").error:
        pytest.skip("the kernel has other libraries")
    anywhere.set("frame", every_dtype())
    run(anywhere, "frame.loc[0, 'float'] = 0.1")
    pd.testing.assert_frame_equal(anywhere.get("frame"), every_dtype(), check_exact=True)


def test_a_value_larger_than_a_servers_messages(anywhere):
    array = np.arange(1_500_001)
    anywhere.set("array", array)
    run(anywhere, "array += 1")
    assert np.array_equal(anywhere.get("array"), array + 1)


def test_functions_classes_and_cycles_go_in(anywhere):
    if anywhere.run_cell(f"import cloudpickle; assert sys.version_info[1] == {sys.version_info[1]}").error:
        pytest.skip("the kernel has another Python, or no cloudpickle")

    @dataclasses.dataclass
    class Point:
        x: int

    offset, cycle = 3, []
    cycle.append(cycle)
    anywhere.set("things", (lambda n: n + offset, Point(4), cycle))
    assert run(anywhere, "add, point, cycle = things; add(point.x), cycle[0] is cycle") == "(7, True)"


def test_nothing_of_the_kernels_is_unpickled(anywhere, tmp_path):
    run(anywhere, f"class Trap:\n  def __reduce__(self): return open, ({str(tmp_path / 'ran')!r}, 'w')")
    run(anywhere, "trap = [Trap()]")
    with pytest.raises(WorkspaceError, match="Cannot get 'trap': Trap is not data"):
        anywhere.get("trap")
    assert not (tmp_path / "ran").exists()


def test_a_value_that_cannot_go_leaves_the_old_one(anywhere, monkeypatch):
    module = types.ModuleType("only_on_the_host")
    exec("class Thing: pass\nclass Table(dict): pass", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    anywhere.set("x", 1)
    with pytest.raises(WorkspaceError, match=r"Cannot set 'x': it does not pickle .*lock"):
        anywhere.set("x", threading.Lock())
    with pytest.raises(WorkspaceError, match="needs the module 'only_on_the_host'"):
        anywhere.set("x", module.Thing())
    assert anywhere.get("x") == 1
    anywhere.set("x", module.Table(a=1))  # The kernel cannot load the pickle, but this is also data.
    assert anywhere.get("x") == {"a": 1}


def test_another_pythons_bytecode_is_not_run(jupyter):
    run(jupyter, "import sys; sys.implementation.cache_tag = 'cpython-38'")
    with pytest.raises(WorkspaceError, match="the kernel runs cpython-38"):
        jupyter.set("f", lambda: 1)


def test_names(jupyter):
    jupyter.set("µ_total", 1)  # Python reads this micro sign as a Greek mu.
    assert run(jupyter, "µ_total") == "1"
    with pytest.raises(WorkspaceError, match=r"no such variable\. The closest is '._total'"):
        jupyter.get("total")
    for name in ("a.b", "df['x']", "", "class", 3):
        with pytest.raises(UsageError, match="not a variable's name"):
            jupyter.get(name)
        with pytest.raises(UsageError, match="not a variable's name"):
            jupyter.set(name, 1)


def test_the_host_keeps_its_own_size_limit(jupyter, monkeypatch):
    run(jupyter, "big = bytes(9_000_000)")
    monkeypatch.setattr(wire, "MAX_VALUE_BYTES", 1 << 20)
    with pytest.raises(WorkspaceError, match="Pass it in a file"):
        jupyter.get("big")
    with pytest.raises(WorkspaceError, match="Pass it in a file"):
        jupyter.set("big", bytes(2 << 20))


def test_variables(anywhere):
    anywhere.expose(len, "size")
    run(
        anywhere,
        """
        import numpy as np, pandas as pd
        class Slow:
            def __repr__(self): time.sleep(600)
        n, _private, text, rows, slow = 3, 4, "ab" * 500, [{"a": Slow()}] * 1000, Slow()
        frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 1]})
        column, grid, huge = frame.a, np.zeros((2, 3)), 10 ** 9000
        small = (1,), set(), {}
        def area(width, height=2, *, style=Slow()): pass
        """,
    )
    variables = anywhere.variables()
    assert (variables["n"].name, variables["n"].type, variables["n"].summary) == ("n", "int", "3")
    assert list(map(str, variables.values())) == [
        "Slow (type)",
        "n (int): 3",
        f"text (str): 1,000 characters: '{'ab' * 40}'...",
        "rows (list): 1,000 items: [" + "{'a': <Slow>}, " * 5 + "...]",
        "slow (Slow)",
        "frame (DataFrame): 2 rows; columns a (int64), b (float64)",
        "column (Series): 2 rows of int64",
        "grid (ndarray): shape (2, 3) of float64",
        "huge (int)",
        "small (tuple): ((1,), set(), {})",
        "area (function): area(width, height=2, *, style=<Slow>)",
    ]


def test_shadowed_builtins_and_modules_do_no_harm(anywhere):
    run(anywhere, "list = dict = open = exec = sys = json = 1")
    anywhere.set("len", 2)
    assert (anywhere.get("len"), len(anywhere.variables())) == (2, 7)


def test_values_take_part_in_time_travel(tmp_path):
    with Jupyter.local(cwd=tmp_path, recover=True) as jupyter:
        jupyter.set("x", 1)
        with jupyter.checkpoint() as point:
            jupyter.set("x", 2)
            assert jupyter.run_cell("import os; os._exit(1)").status == "died"
            assert jupyter.get("x") == 2
            jupyter.restore(point)
        assert jupyter.get("x") == 1


def test_other_languages_are_refused(kernelspecs, tmp_path):
    with Jupyter.local(cwd=tmp_path, kernel_name="bash") as bash:
        for call in (bash.variables, bash.files.list, lambda: bash.expose(len), lambda: bash.install("a")):
            with pytest.raises(KernelError, match="needs a Python kernel"):
                call()
        assert run(bash, "echo fine") == "fine"


def test_imports_from_typing_are_not_listed_as_variables(jupyter):
    jupyter.run_cell("from typing import Any, List, Optional\nVector = List[int]\nText = 'mine'")
    assert list(jupyter.variables()) == ["Vector", "Text"]


def test_variables_are_listed_in_a_kernel_whose_locals_are_not_its_globals(tmp_path):
    with Jupyter.local(cwd=tmp_path) as jupyter:
        run(jupyter, "get_ipython().user_ns = dict(globals())")  # As in `embed_kernel(local_ns=...)`.
        run(jupyter, "total = 7")
        assert (list(jupyter.variables()), jupyter.get("total")) == (["total"], 7)
