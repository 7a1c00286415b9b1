name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11" }
          - { os: ubuntu-24.04, python: "3.14" }
          - { os: ubuntu-24.04-arm, python: "3.12" }
          - { os: macos-15, python: "3.13" }
          - { os: windows-2025, python: "3.12" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install torch's CPU build
        run: python -m pip install --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
      - run: python -m pip install --editable ".[dev]"
      - run: python -m pytest -n auto --dist loadfile
      - if: matrix.python == '3.11'
        run: ruff check . && ruff format --check . && mypy
