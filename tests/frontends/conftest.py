import os

# Or DSPy would fetch a list of models from the internet.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "true"


def pytest_configure(config):
    """langchain-tests uses these marks on import, and their plugins are turned off."""
    for name in ("asyncio", "benchmark", "vcr"):
        config.addinivalue_line("markers", f"{name}: unused, but named by langchain-tests")
