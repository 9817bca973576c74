import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# No test may reach a real model, whatever the developer has configured.
for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "LANGCODE_MODEL", "JUPYTER_TOKEN"):
    os.environ.pop(name, None)
for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "GEMINI_", "GOOGLE_"))]:
    del os.environ[name]
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "true"  # Or importing DSPy fetches a list of models.

# A shell starts background jobs with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests import so many libraries that each full search for garbage would take most of a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _journals_apart(tmp_path_factory):
    """Journals, kept files and web sessions would otherwise go to the developer's own folder."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["LANGCODE_STATE_DIR"] = str(tmp_path_factory.mktemp("sessions"))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def jupyter(tmp_path):
    from langcode.jupyter import Jupyter

    with Jupyter.local(cwd=tmp_path) as session:
        yield session
