name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        # These run from the oldest that pyproject.toml allows to the newest that the pinned torch has a wheel for.
        # None is left out, since the recorder reads frames, which change with each release.
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    runs-on: ubuntu-latest
    # Debian packages Chromium, which Ubuntu offers only as a snap.
    container: python:${{ matrix.python }}-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      # The checkout belongs to the runner's user, and git would refuse to clone it as the container's root.
      - run: git config --global --add safe.directory '*'
      - run: .ci/run
