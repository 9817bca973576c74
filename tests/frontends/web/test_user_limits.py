"""One user's limits, which hold across two workers and leave other users alone."""

import contextlib
import functools
import os
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx2
import pytest

from langcode.frontends.web import WebLimits, create_app
from langcode.frontends.web._quota import _size_of
from langcode.frontends.web._user_limits import with_fair_limits
from langcode.jupyter import Limits
from tests.frontends.serving import FOREVER, TOKEN, Session, needs_sandbox, printed, serving, until

MIB = 1 << 20
LIMITS = WebLimits(sessions_per_user=2, running_per_user=1, disk_bytes_per_user=8 * MIB)
WRITE_FOREVER = """
import time
def write():
    with open('big', 'wb', buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
            time.sleep(0.01)
"""


@contextlib.contextmanager
def workers(count, **options):
    """Yield a function that gives a user's clients, one for each worker."""

    def clients_of(user):
        settings = {"headers": {"x-user": user}, "timeout": 60, "trust_env": False, "verify": False}
        return [stack.enter_context(httpx2.Client(base_url=url, **settings)) for url in urls]

    options |= {"authenticate": lambda request: request.headers.get("x-user"), "web_limits": LIMITS}
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(serving(create_app(TOKEN, **options))) for _ in range(count)]
        yield clients_of


@pytest.fixture(scope="module")
def clients_of(tmp_path_factory):
    with workers(2, state_dir=tmp_path_factory.mktemp("state")) as clients_of:
        yield clients_of


@needs_sandbox
def test_running_cells_and_sessions_are_counted_over_all_workers(clients_of):
    first, second = clients_of("ann")
    busy, idle = Session(first), Session(second)
    idle.run("x = 1")
    with busy.stream("cells", code=FOREVER) as events:
        until(events, "execution_event")
        refusal = idle.post("cells", code="1")
        assert (refusal.status_code, "limit of 1 cells" in refusal.text) == (429, True)
        assert Session(clients_of("bob")[1]).value("2") == "2"
        with idle.stream("events") as idle_events:
            Session(first)  # To make room, the other worker parks the idle session.
            assert list(idle_events)[-1]["type"] == "parked"
        busy.post("stop")
        assert list(events)[-1]["status"] == "stopped"
    assert idle.value("x") == "1"


@needs_sandbox
def test_waiting_requests_are_limited_and_do_not_keep_a_cell_from_being_stopped(clients_of):
    session = Session(clients_of("gil")[0])
    get = functools.partial(ThreadPoolExecutor(40).submit, session.client.get)
    with session.stream("cells", code=f"open('a', 'w').close()\n{FOREVER}") as events:
        until(events, "execution_event")
        downloads = [get(f"{session.path}/files/a") for _ in range(9)]
        assert next(as_completed(downloads)).result().status_code == 429
        listings = [get(f"{session.path}/files") for _ in range(20)]
        assert session.post("stop").status_code == 204
    assert sorted(each.result().status_code for each in downloads + listings) == [200] * 28 + [429]
    assert session.client.get(f"{session.path}/files/a").status_code == 200


@needs_sandbox
def test_a_cell_that_fills_the_disk_is_stopped_and_its_user_can_still_delete(clients_of):
    first, second = clients_of("cat")
    writer, other = Session(first), Session(second)
    events = writer.run(f"{WRITE_FOREVER}write()")
    assert events[-1]["status"] == "stopped"
    assert any("8 MiB of disk" in event.get("content", "") for event in events)
    refused = [
        other.post("cells", code="1"),
        second.post("/sessions"),
        second.put(f"{other.path}/files/a", content="a"),
    ]
    assert [response.status_code for response in refused] == [507] * 3
    assert Session(clients_of("dan")[0]).value("2") == "2"
    assert writer.post("park").status_code == 204
    assert second.delete(f"{writer.path}/files/big").status_code == 204
    assert writer.value("3") == other.value("3") == "3"


@needs_sandbox
def test_uploads_history_and_saved_variables_count_and_deleting_a_session_frees_them(clients_of):
    first, second = clients_of("eve")
    stored, other = Session(first), Session(second)
    assert second.put(f"{stored.path}/files/huge", content=bytes(9 * MIB)).status_code == 507
    assert len(printed(stored.run(f"import os; x = os.urandom({3 * MIB}); print('a' * {3 * MIB})"))) > 3 * MIB
    stored.post("park")
    path, content = f"{other.path}/files/data", bytes(3 * MIB)
    assert second.put(path, content=content).status_code == 507
    assert second.delete(stored.path).status_code == 204
    assert second.put(path, content=content).status_code == 204


@needs_sandbox
@pytest.mark.slow
def test_a_writer_that_was_left_running_is_ended_and_the_variables_are_kept(clients_of):
    session = Session(clients_of("fay")[0])
    with session.stream("events") as events:
        session.run("import os; x = 1; os.system('while head -c 1M /dev/zero; do sleep 0.01; done >big &')")
        assert list(events)[-1]["type"] == "parked"
    assert session.client.delete(f"{session.path}/files/big").status_code == 204
    assert session.value("x") == "1"


@needs_sandbox
@pytest.mark.slow
def test_the_limits_hold_without_a_state_folder():
    with workers(1) as clients_of:
        (client,) = clients_of("ann")
        writer, other = Session(client), Session(client)
        assert writer.state["options"]["total_memory_bytes"] and writer.state["options"]["cpus"]
        assert client.post("/sessions").status_code == 429
        with writer.stream("events") as events:
            writer.run(f"{WRITE_FOREVER}import threading; threading.Thread(target=write).start()")
            until(events, "restarted")
        assert other.post("cells", code="1").status_code == 507
        assert client.delete(writer.path).status_code == 204
        assert other.value("1") == Session(client).value("1") == "1"


def test_a_sandboxs_limits_are_filled_in_and_the_operators_are_kept():
    fair = with_fair_limits(Limits(cpus=3, total_memory_bytes=400 * MIB), LIMITS)
    assert (fair.cpus, fair.total_memory_bytes, fair.tmp_bytes) == (3, 400 * MIB, 100 * MIB)
    default = with_fair_limits(None, LIMITS)
    assert default.cpus >= 1 and default.total_memory_bytes >= 1024 * MIB and default.output_share < 0.1


@needs_sandbox
def test_a_user_cannot_ask_for_more_than_a_share(clients_of):
    client = clients_of("hal")[0]
    for name in ("disk_bytes", "total_memory_bytes", "cpus"):
        assert client.post("/sessions", json={name: 1 << 50}).status_code == 403


def test_links_and_holes_take_no_room_and_a_folder_too_deep_to_measure_counts_as_full(tmp_path):
    (tmp_path / "data").write_bytes(os.urandom(MIB))
    (tmp_path / "same").hardlink_to(tmp_path / "data")
    (tmp_path / "elsewhere").symlink_to("/usr")
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(100 * MIB)
    assert MIB <= _size_of(str(tmp_path), 50 * MIB) < 2 * MIB
    with contextlib.chdir(tmp_path):
        for _ in range(25):
            os.mkdir("d" * 200), os.chdir("d" * 200)
    assert _size_of(str(tmp_path), 50 * MIB) > 50 * MIB
