import asyncio
import contextvars
import dataclasses
import enum
import functools
import json
import sys
import threading
from typing import Annotated

import anyio
import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, Field, SecretStr

from langcode._support.loops import core
from langcode.errors import CellTimeoutError, ToolError
from langcode.jupyter import AsyncJupyter, Jupyter
from langcode.jupyter._backends.local.channels import Channels
from langcode.jupyter._workspace import exposed_calls
from langcode.tools import as_tool
from tests.jupyter.workspace.conftest import run


def price(item: str, count: Annotated[int, Field(gt=0)] = 1, *, tags: list[str] | None = None) -> float:
    """What an order costs."""
    return {"tea": 2.5}[item] * count


async def double(value):
    await anyio.sleep(0)
    return value * 2


def failure(jupyter, code):
    exception = jupyter.run_cell(code).exception
    return f"{exception.name}: {exception.message}"


def test_cells_call_sync_and_async_functions(anywhere):
    anywhere.expose(price)
    anywhere.expose(double)
    assert run(anywhere, "print('before'); print(double(price('tea', count='2')))") == "before\n10.0"
    assert run(anywhere, "import asyncio; await asyncio.sleep(0); double(2)") == "4"
    assert run(anywhere, "get_ipython().run_cell('a = double(1)'); double(a)") == "4"


@pytest.mark.anyio
async def test_queries_can_call_them_as_an_agents_tests_do(anywhere):
    anywhere.expose(double)
    run(anywhere, "def solution(n): return double(n) + 1")
    assert await anywhere.as_async().evaluate("solution(3)") == 7


def test_signature_and_docstring(anywhere):
    anywhere.expose(price)
    assert run(
        anywhere, "import inspect; print(price.__name__, inspect.signature(price), price.__doc__)"
    ) == ("price (item: str, count: int = 1, *, tags: list[str] | None = None) -> float What an order costs.")


def test_tools_names_and_replacement(jupyter):
    jupyter.expose(as_tool(price, name="cost", description="In euros."))
    jupyter.expose(functools.partial(price, item="tea"), "tea")
    assert run(jupyter, "cost.__doc__, tea(count=2)") == "('In euros.', 5.0)"
    jupyter.expose(lambda: "free", name="tea")
    assert run(jupyter, "tea()") == "'free'"
    with pytest.raises(ToolError, match="identifier"):
        jupyter.expose(lambda: 1)


def test_arguments_are_validated_on_the_host(anywhere):
    class Order(BaseModel):
        count: int

    seen = []

    def place(order: Order):
        seen.append(order)

    anywhere.expose(place)
    anywhere.expose(price)
    run(anywhere, "place({'count': 2})")
    assert failure(anywhere, "place({'count': 'many'})").startswith("TypeError: Bad arguments for place")
    assert "greater than 0" in failure(anywhere, "price('tea', 0)")
    assert "missing a required argument: 'item'" in failure(anywhere, "price()")
    assert "place() cannot leave the kernel: object is not data" in failure(anywhere, "place(object())")
    assert seen == [Order(count=2)]


def test_large_arguments_and_results(anywhere):
    anywhere.expose(double)
    run(anywhere, "import numpy as np, pandas as pd; out = double(pd.Series(np.arange(1_100_000)))")
    pd.testing.assert_series_equal(anywhere.get("out"), pd.Series(np.arange(1_100_000)) * 2)


class OutOfStockError(LookupError):
    def __init__(self, item):
        super().__init__(item, "host-secret")
        self.item = item

    def __str__(self):
        return f"no {self.item} left"


def test_exceptions_cross_as_exceptions(anywhere):
    def fail(kind):
        actions = {"json": lambda: json.loads("{"), "file": lambda: open("/no/such"), "exit": sys.exit}  # noqa: SIM115
        if kind in actions:
            actions[kind]()
        raise OutOfStockError(kind)

    anywhere.expose(fail)
    anywhere.expose(price)
    run(
        anywhere,
        """
        import json
        def caught(kind, call, *args):
            try: call(*args)
            except kind as error: return type(error).__name__, str(error), repr((error.args, vars(error)))
        errors = [caught(KeyError, price, "rum"), caught(LookupError, fail, "tea"),
                  caught(json.JSONDecodeError, fail, "json"), caught(FileNotFoundError, fail, "file")]
        """,
    )
    key, stock, decoding, file = anywhere.get("errors")
    assert key == ("KeyError", "'rum'", "(('rum',), {})")
    assert stock == ("OutOfStockError", "no tea left", "(('no tea left',), {})")
    assert decoding[1].startswith("Expecting property name")
    assert run(anywhere, "try: fail('file')\nexcept OSError as error: print(error.errno)") == "2"
    assert file[1] == "[Errno 2] No such file or directory: '/no/such'"
    # From Python 3.13, a line of carets marks the call.
    lines = [line.strip() for line in anywhere.run_cell("fail('tea')").text.splitlines() if line.strip(" ~^")]
    assert lines[-2:] == ["fail('tea')", "OutOfStockError: no tea left"]
    assert failure(anywhere, "fail('exit')") == "RuntimeError: The function ended with SystemExit()."


def test_a_result_that_cannot_travel(jupyter, monkeypatch):
    module = type(sys)("only_on_the_host")
    exec("class Thing: pass\nclass Table(dict): pass", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    results = {"lock": threading.Lock(), "thing": module.Thing(), "table": module.Table(a=1)}
    jupyter.expose(results.get, "give")
    assert "give() cannot reach the kernel: it does not pickle" in failure(jupyter, "give('lock')")
    assert "needs the module 'only_on_the_host'" in failure(jupyter, "give('thing')")
    assert run(jupyter, "give('table')") == "{'a': 1}"


def test_a_timeout_leaves_a_sync_function_behind(anywhere):
    release = threading.Event()
    anywhere.expose(lambda: release.wait(60) and "late", "block")
    anywhere.expose(double)
    with pytest.raises(CellTimeoutError) as caught:
        anywhere.run_cell("kept = 4; block()", timeout=1000)
    release.set()
    assert not caught.value.result.state_lost
    assert run(anywhere, "double(kept)") == "8"


def test_a_stop_cancels_an_async_function(anywhere):
    cancelled = threading.Event()

    async def hang():
        anywhere.stop_execution()
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    anywhere.expose(hang)
    result = anywhere.run_cell("hang()")
    assert (result.status, result.state_lost, cancelled.wait(20)) == ("stopped", False, True)


def test_a_stop_amid_many_calls_mixes_up_no_answers(anywhere):
    anywhere.expose(double)
    anywhere.expose(lambda n: n == 3 and anywhere.stop_execution(), "tick")
    for number in range(5):
        result = anywhere.run_cell("for n in range(10**9): tick(n)")
        assert (result.status, result.state_lost) == ("stopped", False)
        assert run(anywhere, f"double({number})") == str(number * 2)


def test_threads_of_a_cell(anywhere):
    anywhere.expose(double)
    code = "from concurrent.futures import ThreadPoolExecutor as Pool\nwith Pool(4) as pool: "
    assert run(anywhere, code + "print(sum(pool.map(double, range(20))))") == "380"


def test_calls_run_side_by_side(anywhere):
    """No call returns until eight have begun."""
    barrier = threading.Barrier(8)
    anywhere.expose(lambda n: (barrier.wait(30), n * n)[1], "square")
    run(anywhere, "import asyncio; from concurrent.futures import ThreadPoolExecutor as Pool")
    for code in (
        "with Pool(8) as pool: out = list(pool.map(square, range(8)))",
        "out = await asyncio.gather(*(square(n) for n in range(8)))",
        "calls = [square(n) for n in range(8)]; out = await asyncio.gather(*calls)",
        "out = await asyncio.gather(*map(square.aio, range(8)))",
    ):
        assert run(anywhere, f"{code}\nout") == "[0, 1, 4, 9, 16, 25, 36, 49]"


def test_no_more_than_the_bound_run_at_once(jupyter):
    running, peaks, full = set(), [], asyncio.Event()

    async def work(n):
        running.add(n)
        peaks.append(len(running))
        if len(running) == 32:
            full.set()
        await full.wait()
        running.remove(n)
        return n

    jupyter.expose(work)
    code = "from concurrent.futures import ThreadPoolExecutor as Pool\nwith Pool(50) as pool: "
    assert run(jupyter, code + "print(list(pool.map(work, range(100))) == list(range(100)))") == "True"
    assert max(peaks) == 32


def test_awaited_calls_can_be_stopped_and_leave_no_thread(jupyter):
    async def hang():
        jupyter.stop_execution()
        await anyio.sleep_forever()

    jupyter.expose(hang)
    jupyter.expose(double)
    assert jupyter.run_cell("await hang()").status == "stopped"
    assert run(jupyter, "await double(double(1))") == "4"
    assert run(jupyter, "import threading; threading.active_count()") == "1"
    assert run(jupyter, "async def double(n): return 'mine'\nawait double(1)") == "'mine'"


def test_a_refused_call_never_runs(jupyter):
    asked, paid = [], []

    def pay(amount: int, currency: str = "EUR"):
        paid.append(amount)

    async def approve(call):
        asked.append((call.name, call.arguments))
        return 1 / call.arguments["amount"] > 0.01

    jupyter.expose(pay, approve=approve)
    run(jupyter, "pay('5')")
    assert (
        failure(jupyter, "pay(500)")
        == "PermissionError: This call of pay() was not approved, and did not run."
    )
    assert failure(jupyter, "pay(0)").startswith("ZeroDivisionError")
    assert failure(jupyter, "pay('much')").startswith("TypeError")
    assert asked == [("pay", {"amount": amount, "currency": "EUR"}) for amount in (5, 500, 0)]
    assert (paid, jupyter._session.kernels.functions.calls_made) == ([5], {"pay": 1})


def test_a_withdrawn_function_is_gone_even_after_a_restore(jupyter):
    jupyter.expose(double)
    jupyter.expose(price)
    with jupyter.checkpoint() as point:
        jupyter.withdraw("price")
        jupyter.withdraw("unknown")
        assert failure(jupyter, "price").startswith("NameError")
        jupyter.restore(point)
    assert failure(jupyter, "price").startswith("NameError")
    assert (list(jupyter.exposed), run(jupyter, "double(1)")) == (["double"], "2")


class Size(enum.Enum):
    LARGE = 3


@dataclasses.dataclass
class Line:
    item: str
    size: Size


class Basket(BaseModel):
    items: list[Line]
    key: SecretStr = SecretStr("host-secret")
    margin: float = Field(0.4, exclude=True)


def test_the_applications_own_classes_arrive_as_dataclasses(anywhere, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "only_on_the_host", sys.modules[__name__])
    monkeypatch.setattr(Basket, "__module__", "only_on_the_host")
    basket = Basket(items=[Line("tea", Size.LARGE)])

    def first(given: Basket):
        return given.items == basket.items

    anywhere.expose(lambda: {"mine": basket}, "fetch")
    anywhere.expose(first)
    assert run(anywhere, "basket = fetch()['mine']; basket") == (
        "Basket(items=[Line(item='tea', size=3)], key='**********')"
    )
    assert run(anywhere, "basket.items[0].item, basket['items'][0].model_dump(), first(basket)") == (
        "('tea', {'item': 'tea', 'size': 3}, True)"
    )
    assert anywhere.save(tmp_path / "saved") == {}
    with Jupyter.local(cwd=tmp_path) as other:
        other.load(tmp_path / "saved")
        assert run(other, "basket['items'][0].model_dump()") == "{'item': 'tea', 'size': 3}"


def test_a_thread_that_outlives_its_cell_is_told(jupyter):
    begun, release = threading.Event(), threading.Event()
    jupyter.expose(lambda: (begun.set(), release.wait(60)), "block")
    code = """
        import concurrent.futures, time
        pending = concurrent.futures.ThreadPoolExecutor().submit(block)
        print("submitted", flush=True)
        time.sleep(60)
    """
    with jupyter.stream_cell(code) as events:
        # The thread may call `block` before the cell has assigned `pending`.
        assert any("submitted" in event.content for event in events)
        assert begun.wait(20)
    assert "only while a cell" in run(jupyter, "pending.exception(20)")
    release.set()


def test_a_child_process_is_told(jupyter):
    jupyter.expose(double)
    code = """
        import multiprocessing
        def work(n): return double(n)
        with multiprocessing.get_context("fork").Pool(1) as pool: pool.map(work, [1])
    """
    assert "not from a child process" in failure(jupyter, code)


def test_input_still_works(anywhere):
    anywhere.expose(double)
    assert anywhere.run_cell("print(double(input()), input())", stdin="a\nb\n").stdout == "aa b\n"
    assert anywhere.run_cell("input()").exception.name == "EOFError"


def test_functions_survive_a_restart_a_death_a_restore_and_a_fork(jupyter):
    with jupyter.checkpoint() as before:
        jupyter.expose(double)
        jupyter.restore(before)
    assert run(jupyter, "double(1)") == "2"
    jupyter.restart()
    assert run(jupyter, "double(2)") == "4"
    jupyter.run_cell("import os; os._exit(1)")
    assert run(jupyter, "double(3)") == "6"
    with jupyter.fork() as branch:
        branch.expose(price)
        assert run(branch, "double(price('tea'))") == "5.0"
        assert failure(jupyter, "price").startswith("NameError")
        with branch.checkpoint() as point:
            jupyter.restore(point)
    assert "not exposed by the session" in failure(jupyter, "price('tea')")


def test_a_restore_keeps_a_name_that_a_cell_has_reused(jupyter):
    jupyter.expose(double)
    run(jupyter, "double = 'mine'")
    with jupyter.checkpoint() as point:
        jupyter.restore(point)
    assert run(jupyter, "double") == "'mine'"


def test_a_deleted_function_is_back_in_the_next_cell(jupyter):
    jupyter.expose(double)
    for code in ("del double", "%reset -f"):
        run(jupyter, code)
        assert (run(jupyter, "double(1)"), jupyter.variables()) == ("2", {})


def test_an_ordinary_cell_costs_no_extra_request(jupyter, monkeypatch):
    jupyter.expose(double)
    jupyter.files.list()
    monkeypatch.setattr(jupyter._session, "evaluate", None)
    assert run(jupyter, "double(1)") == "2"


def test_using_its_own_session_raises(jupyter):
    with jupyter.fork() as other:
        jupyter.expose(lambda: jupyter.get("x"), "direct")
        jupyter.expose(lambda code: other.run_cell(code).text, "elsewhere")
        other.expose(lambda: jupyter.run_cell("1"), "back")
        assert "own event handler or exposed function" in failure(jupyter, "direct()")
        assert run(jupyter, "elsewhere('6 * 7')") == "'42'"
        assert "own event handler or exposed function" in run(jupyter, "elsewhere('back()')")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_an_async_function_runs_in_the_loop_that_exposed_it(tmp_path, anyio_backend):
    user = contextvars.ContextVar("user")
    threads, cancelled = [], anyio.Event()

    async def who():
        await anyio.sleep(0)
        threads.append(threading.current_thread())
        return user.get()

    async def hang():
        jupyter.stop_execution()
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    async def reenter():
        await jupyter.run_cell("1")

    async with AsyncJupyter.local(cwd=tmp_path) as jupyter:
        for function in (who, hang, reenter):
            await jupyter.expose(function)
        await jupyter.expose(lambda: threading.current_thread().name, "thread")
        user.set("ada")
        assert (await jupyter.run_cell("who()")).text == "'ada'"
        assert threads == [threading.current_thread()]
        assert "worker" in (await jupyter.run_cell("thread()")).text
        assert (await jupyter.run_cell("reenter()")).exception.name == "UsageError"
        assert (await jupyter.run_cell("hang()")).status == "stopped"
        await cancelled.wait()


@pytest.mark.anyio
async def test_the_blocking_facade_inside_a_running_loop(tmp_path):
    with Jupyter.local(cwd=tmp_path) as jupyter:
        jupyter.expose(double)
        assert run(jupyter, "double(2)") == "4"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_loop_that_is_blocked_or_has_ended(jupyter, monkeypatch, backend):
    async def main():
        await jupyter.as_async().expose(double)
        with monkeypatch.context() as patch:
            patch.setattr(exposed_calls, "PATIENCE_SECONDS", 0.1)
            assert "has been blocked" in failure(jupyter, "double(1)")

    anyio.run(main, backend=backend)
    assert run(jupyter, "double(2)") == "4"


def test_a_call_waits_for_a_socket_that_connects_after_the_cell_has_begun(monkeypatch):
    connect = Channels.connect

    def connect_stdin_late(channels, names, identity):
        connect(channels, [name for name in names if name != "stdin"], identity)
        core.loop.call_later(1, connect, channels, ["stdin"], identity)

    monkeypatch.setattr(Channels, "connect", connect_stdin_late)
    calls = []
    with Jupyter.local() as jupyter:
        jupyter.expose(lambda: calls.append(1) or 7, "seven")
        assert jupyter.run_cell("seven()", timeout=15_000).text.strip() == "7"
    assert calls == [1]


def test_functions_that_may_write_can_be_refused_and_are_counted(jupyter):
    paid, asked = [], []
    jupyter.expose(paid.append, "pay", approve=lambda call: asked.append(call) or True)
    jupyter.expose(lambda: 7, "stock", read_only=True)
    for number in range(30):
        jupyter.expose(as_tool(lambda: 0, f"filler{number}", read_only=True))
    functions = jupyter._session.kernels.functions
    functions.refuses_writes = True
    for cell in ("pay(5)", "await pay(5)"):
        refusal = failure(jupyter, cell)
        assert (
            refusal.startswith("PermissionError") and "read_only=True" in refusal and "force=True" in refusal
        )
    assert run(jupyter, "stock(), filler0(), 'def stock' in search_tools('stock')") == "(7, 0, True)"
    assert (paid, asked, functions.writes_made) == ([], [], {})
    functions.refuses_writes = False
    run(jupyter, "pay(5)")
    assert (paid, functions.writes_made) == ([5], {"pay": 1})
    with jupyter.fork() as branch:
        run(branch, "pay(6)")
        assert branch._session.kernels.functions.writes_made == {"pay": 2}
        assert branch._session.kernels.functions.calls_made == {"stock": 1, "filler0": 1, "pay": 2}
    assert functions.writes_made == {"pay": 1}
