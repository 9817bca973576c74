"""A session that starts a langcode kernel on a server works as a local one does."""

import sys
import threading

import psutil
import pytest

from langcode import CodeAgent
from langcode.errors import CellTimeoutError, CheckpointError, KernelError
from langcode.jupyter import Jupyter, KernelPool
from langcode.jupyter._backends.remote import loan
from langcode.models import ScriptedModel
from tests.jupyter.remote.conftest import add_kernelspec, api, exists, waiting_for
from tests.jupyter.workspace.conftest import run
from tests.jupyter.workspace.test_install import wheel  # noqa: F401
from tests.support.notebook_client import PORTABLE
from tests.support.processes import eventually, is_running, pid_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Exact checkpoints need Linux.")


def borrow(server, url=None, kernel_name="langcode", **options):
    return Jupyter.remote(url or server.url, server.token, kernel_name=kernel_name, **options)


def front_of(jupyter):
    return jupyter._session.backend._borrower.loan.front.id


@pytest.fixture(
    scope="module",
    params=["lab", *(pytest.param(name, marks=pytest.mark.slow) for name in ("stock", "gateway"))],
)
def jupyter(request):
    with borrow(request.getfixturevalue(request.param), recover=True, track_files=True) as session:
        yield session


def test_cells_behave_as_local_ones_do(jupyter):
    assert jupyter.run_cell("1 / 0").text.splitlines()[0] == "Traceback (most recent call last):"
    assert "there is no keyboard" in jupyter.run_cell("input()").text
    assert jupyter.run_cell("input()", stdin="yes").text == "'yes'"
    with pytest.raises(CellTimeoutError) as caught:
        jupyter.run_cell("while True: print('x' * 999)", 200)
    assert "Variables are kept" in caught.value.result.text
    jupyter.expose(lambda number: 2 * number, "double")
    assert run(jupyter, "double(21)") == "42"
    jupyter.withdraw("double")


def test_checkpoints_and_forks_are_exact(jupyter):
    run(jupyter, "numbers = (n for n in range(9)); next(numbers)")
    with jupyter.checkpoint() as point, jupyter.fork() as fork:
        assert (run(fork, "next(numbers)"), run(jupyter, "next(numbers)")) == ("1", "1")
        assert point.exact and jupyter.restore(point).complete
    assert [each.text for each in jupyter.map(["next(numbers)"] * 2)] == ["1", "1"]
    run(jupyter, "import socket; server = socket.create_server(('127.0.0.1', 0))")
    with pytest.raises(CheckpointError) as refusal:
        jupyter.checkpoint()
    assert [hazard.kind for hazard in refusal.value.hazards] == ["connection"]
    with jupyter.checkpoint(exact=False) as copy:
        run(jupyter, "later = 1")
        jupyter.restore(copy)
    assert run(jupyter, "server.close(); 'later' in dir()") == "False"


def test_a_preview_undoes_what_a_program_wrote_and_can_be_committed(jupyter, tmp_path):
    path = tmp_path / "made.txt"
    preview = jupyter.preview(f"import os; status = os.system('echo 1 > {path}')")
    assert [each.name for each in (*preview.changes.variables, *preview.changes.files)] == [
        "status",
        str(path),
    ]
    assert preview.report.complete and not preview.report.kept and not path.exists()
    assert preview.commit().complete and path.read_text() == "1\n"
    refused = jupyter.preview("import socket; socket.create_connection(('127.0.0.1', 9))")
    assert refused.refused and "PermissionError" in refused.result.text


def test_a_crash_goes_back_to_before_the_cell(jupyter, tmp_path):
    run(jupyter, "import ctypes; rows = [1]")
    result = jupyter.run_cell(
        f"rows.append(2); open('{tmp_path}/half', 'w'); print('last'); ctypes.string_at(0)"
    )
    assert (result.status, result.stdout, result.state_lost) == ("died", "last\n", False)
    assert "SIGSEGV" in result.text and "Variables and files are as they were" in result.text
    assert (jupyter.get("rows"), list(tmp_path.iterdir())) == ([1], [])


def test_an_agents_failed_attempt_is_rolled_back(jupyter, tmp_path):
    model = ScriptedModel([f"total = 1; open('{tmp_path}/out', 'w').write('x'); 1 / 0", "total = 2"])
    outcome = CodeAgent(model, jupyter).run("Set total.")
    assert outcome.success and outcome.attempts[0].rolled_back and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_servers_limits_on_messages_do_not_apply(jupyter):
    assert len(jupyter.run_cell("print('x' * 5_000_000)").stdout) == 5_000_001
    assert jupyter.evaluate(f"len({'x' * (11 << 20)!r})") == 11 << 20
    jupyter.files.write("large.bin", bytes(12 << 20))
    assert jupyter.files.read("large.bin") == bytes(12 << 20)


@pytest.mark.slow
def test_a_break_loses_nothing_and_a_vanished_session_leaves_nothing(lab, lab_proxy, impatient, tmp_path):
    with borrow(lab, lab_proxy.url) as jupyter:
        run(jupyter, "runs = []")
        stream = jupyter.stream_cell(waiting_for(tmp_path / "go") + "\nruns.append(1); print('end')")
        next(stream)
        lab_proxy.swallows = {"down"}
        (tmp_path / "go").touch()
        assert eventually(lambda: b"execute_reply" in lab_proxy.swallowed)
        lab_proxy.cut()
        list(stream)
        assert (stream.result.text, stream.result.truncated, jupyter.get("runs")) == (
            "begun\nend",
            False,
            [1],
        )

        kernel = psutil.Process(pid_of(jupyter))
        before = set(kernel.parent().children())
        trial = jupyter.begin_trial("")
        run(jupyter, f"runs.append(2); open('{tmp_path}/half', 'w').close()")
        checkpoints = set(kernel.parent().children()) - before
        lab_proxy.cut(stay_down=True)
        assert eventually(lambda: not (tmp_path / "half").exists() and not is_running(kernel.pid))
        assert checkpoints and eventually(lambda: not any(is_running(each.pid) for each in checkpoints))
        lab_proxy.cut()
        assert eventually(lambda: not jupyter._session.backend._borrower.loan.is_silent)
        with pytest.raises(CheckpointError, match=r"has been freed. The kernel heard nothing"):
            jupyter.restore(trial)
        front = front_of(jupyter)
    assert not exists(lab, front)


@pytest.mark.slow
def test_a_session_that_comes_back_finds_its_variables(lab, lab_proxy, impatient, monkeypatch, tmp_path):
    monkeypatch.setattr(loan, "KEEPING", 6000)
    with borrow(lab, lab_proxy.url) as jupyter:
        run(jupyter, "rows = [1]")
        trial = jupyter.begin_trial("")
        run(jupyter, f"rows.append(2); open('{tmp_path}/half', 'w').close()")
        lab_proxy.cut(stay_down=True)
        assert eventually(lambda: not (tmp_path / "half").exists())
        lab_proxy.cut()
        assert eventually(lambda: not jupyter._session.backend._borrower.loan.is_silent)
        assert jupyter.restore(trial).complete and jupyter.get("rows") == [1]
        trial.close()
        lab_proxy.cut(stay_down=True)
        assert eventually(lambda: jupyter._session.backend._borrower.loan.is_silent)
        result = jupyter.run_cell("rows.append(3)")
        assert result.status == "unknown" and "was not sent" in result.text
        lab_proxy.cut()
        assert eventually(lambda: not jupyter._session.backend._borrower.loan.is_silent)
        assert jupyter.get("rows") == [1]


@pytest.mark.slow
def test_a_deleted_kernel_is_replaced(lab, tmp_path):
    with borrow(lab, track_files=True) as jupyter:
        point, stream = jupyter.checkpoint(), jupyter.stream_cell(waiting_for(tmp_path / "never"))
        next(stream)
        deleting = threading.Thread(target=api, args=(lab, "DELETE", f"kernels/{front_of(jupyter)}"))
        deleting.start()
        list(stream)
        deleting.join()
        assert stream.result.error
        with pytest.raises(CheckpointError, match="The checkpoint is gone"):
            jupyter.restore(point)
        assert jupyter.preview(f"open('{tmp_path}/new', 'w').close()").report.complete
        assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_kernelspecs_sandbox_applies_and_a_cell_gives_no_orders(lab, bubblewrap, tmp_path, wheel):  # noqa: F811
    (tmp_path / "secret").touch()
    name = add_kernelspec(lab.folder, "confined", "--sandbox")
    with KernelPool(0, url=lab.url, token=lab.token, kernel_name=name) as pool, pool.acquire() as jupyter:
        assert run(jupyter, f"import os; os.listdir(), os.path.exists('{tmp_path}/secret')") == "([], False)"
        forged = {"order": "end", "arguments": {}, "to": "", "number": 0, "loan": ""}
        send = "k = get_ipython().kernel; k.session.send(k.iopub_socket, {!r}, {!r}, k.get_parent('shell'));"
        for kind in ("langcode_request", "langcode_reply", "shutdown_reply"):
            run(jupyter, send.format(kind, forged))
        assert jupyter.preview("open('made', 'w').close()").report.complete
        assert jupyter.files.list() == []
        jupyter.files.write(wheel.name, wheel)
        jupyter.install(wheel.name)
        assert run(jupyter, "import tiny_greeter; tiny_greeter.WORD") == "'hello'"


@pytest.mark.slow
def test_on_another_system_checkpoints_are_copies(lab, tmp_path):
    name = add_kernelspec(lab.folder, "portable", program=("-c", PORTABLE))
    with (
        KernelPool(0, url=lab.url, token=lab.token, kernel_name=name, recover=True) as pool,
        pool.acquire() as jupyter,
    ):
        run(jupyter, "rows = [1]")
        preview = jupyter.preview("rows.append(2); open('made', 'w').close()")
        assert preview.report.complete and [each.name for each in preview.changes.files] == ["made"]
        assert jupyter.run_cell("rows.append(3); import os; os._exit(1)").exit_code == 1
        assert (jupyter.get("rows"), jupyter.files.list()) == ([1], [])


@pytest.mark.slow
def test_another_version_of_the_protocol_is_refused(lab, monkeypatch):
    monkeypatch.setattr(loan, "VERSION", 0)
    with pytest.raises(KernelError, match="Install the same version on both machines"):
        borrow(lab)
