# The hooks run the tools of .venv, which `make lint` sets up, so that they cannot disagree with CI about a version.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(tracekit|benchmarks|tools)/.*\.py$|^pyproject\.toml$
        pass_filenames: false
      - id: lint-imports
        name: the layers of packages
        entry: .venv/bin/lint-imports
        language: system
        files: ^tracekit/.*\.py$|^pyproject\.toml$
        pass_filenames: false
