"""What differs on a server: kernels that are someone else's, and pools."""

from langcode.jupyter import Jupyter
from tests.jupyter.workspace.conftest import run


def test_an_attached_kernel_is_not_patched(server):
    import httpx2

    headers = {"Authorization": f"token {server.token}"}
    started = httpx2.post(f"{server.url.rstrip('/')}/api/kernels", headers=headers, trust_env=False)
    options = {"kernel_id": started.json()["id"], "timeout": 60_000}
    state = "sorted(vars(get_ipython())), sorted(vars(get_ipython().kernel)), get_ipython().events.callbacks"
    with (
        Jupyter.remote(server.url, server.token, **options) as ours,
        Jupyter.remote(server.url, server.token, **options) as theirs,
    ):
        run(theirs, "import os; os.makedirs('deeper', exist_ok=True); os.chdir('deeper'); total = 3")
        before = run(theirs, state)
        ours.files.write("attached.txt", "hello")
        ours.set("extra", ours.get("total") + 1)
        assert list(ours.variables()) == ["total", "extra"]
        assert run(theirs, "extra, os.path.getsize('../attached.txt')") == "(4, 5)"
        assert run(theirs, state) == before

        ours.expose(lambda: 42, "answer")
        assert ours.run_cell("answer(), input()", stdin="typed").text == "(42, 'typed')"
        assert ours.run_cell("input()").exception.name == "EOFError"
        assert theirs.run_cell("answer()").exception.name == "RuntimeError"
        assert theirs.run_cell("answer()", stdin="").exception.name == "RuntimeError"


def test_functions_survive_a_restart(server):
    with Jupyter.remote(server.url, server.token) as jupyter:
        jupyter.expose(lambda: 42, "answer")
        jupyter.restart()
        assert run(jupyter, "answer()") == "42"
