# The executor's tests on each system, and types as each system sees them. `.ci/run` has the whole suite.
name: Systems

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  executor:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13", "3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Let bubblewrap make user namespaces
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq bubblewrap
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: python -m pip install --editable ".[data,server,testing]" hypothesis pytest-timeout
      - run: python -m langcode doctor
      - run: python -m pytest tests/jupyter/conformance tests/jupyter/systems
      - run: python -m pytest tests/jupyter/copies/test_types.py tests/jupyter/test_newer_pythons.py
        if: runner.os == 'Linux'

  types:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint lint-systems
