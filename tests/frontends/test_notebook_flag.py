"""`--notebook` attaches `langcode ask` and `langcode mcp` to an open notebook's kernel."""

import os

import pytest

from langcode.errors import UsageError
from langcode.frontends._cli.flags import KernelFlags
from tests.agent.conftest import py
from tests.frontends.test_ask import ask  # noqa: F401
from tests.frontends.test_mcp import call, launched
from tests.jupyter.remote.conftest import Owner, lab  # noqa: F401


@pytest.fixture(params=["langcode", "python3"])
def owner(lab, request, monkeypatch):  # noqa: F811
    monkeypatch.setenv("JUPYTER_TOKEN", lab.token)
    with Owner(lab, "work/analysis.ipynb", request.param) as opened:
        opened.value("rows = [1]")
        yield opened


def test_the_flag_needs_a_server():
    with pytest.raises(UsageError, match="--notebook needs --url"):
        KernelFlags().options(notebook="analysis.ipynb")


@pytest.mark.slow
def test_ask_works_on_the_notebooks_variables(ask, owner):  # noqa: F811
    answers = [py("rows.append(2); 1 / 0"), py("rows.append(3); print(rows)")]
    done = ask(answers, "Add a row", "--url", owner.server.url, "--notebook", "analysis.ipynb")
    assert (done.returncode, done.stdout, owner.value("rows")) == (0, "[1, 3]\n", "[1, 3]"), done.stderr
    done = ask(answers, "Add a row", "--url", owner.server.url, "--notebook", "other.ipynb")
    assert done.returncode == 2 and "These are open: work/analysis.ipynb" in done.stderr


@pytest.mark.slow
@pytest.mark.anyio
async def test_mcp_works_on_them_and_spares_the_owners_cell(owner):
    async with launched("--url", owner.server.url, "--notebook", owner.path, env=dict(os.environ)) as client:
        await call(client, "checkpoint")
        assert await call(client, "run_code", code="rows.append(2); rows") == "[1, 2]"
        owner.value("rows.append(3)")
        assert "someone else has run a cell" in await call(client, "restore", checkpoint=1, fails=True)
    assert owner.value("rows") == "[1, 2, 3]"
