# The hooks use the development environment, so they agree with `nox -s lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: lint-imports
        name: import layers
        entry: lint-imports
        language: system
        types: [python]
        pass_filenames: false
