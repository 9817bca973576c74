def pytest_configure(config):
    """langchain-tests uses these marks on import, and their plugins are turned off."""
    for name in ("asyncio", "benchmark", "vcr"):
        config.addinivalue_line("markers", f"{name}: unused, but named by langchain-tests")
