# Enable with `.venv/bin/pre-commit install`. The tools are those that `make install` pins.
repos:
  - repo: local
    hooks:
      - id: format
        name: ruff format
        entry: .venv/bin/ruff format
        language: unsupported
        types: [python]
      - id: lint
        name: make lint
        entry: make --silent lint
        language: unsupported
        types_or: [python, toml]
        pass_filenames: false
