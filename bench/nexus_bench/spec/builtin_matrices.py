"""The built-in matrices, and the location of the claim catalog."""

from pathlib import Path

from nexus_bench.errors import InputError, format_suggestion

EXPERIMENTS_DIRECTORY = Path(__file__).parents[1] / "experiments"
CLAIM_CATALOG_DIRECTORY = EXPERIMENTS_DIRECTORY / "ledger"
DOCUMENTED_TABLE = EXPERIMENTS_DIRECTORY / "table" / "documented.yaml"
STARTER_MATRIX = EXPERIMENTS_DIRECTORY / "starter.yaml"


def list_builtin_matrices() -> dict[str, Path]:
    """Return the path of each built-in matrix, by name."""
    return {path.stem: path for path in sorted(EXPERIMENTS_DIRECTORY.glob("*.yaml"))}


def locate_matrix(matrix: str) -> Path:
    """Return the path of `matrix`. A file takes precedence over a built-in matrix of that name."""
    path, builtin = Path(matrix), list_builtin_matrices()
    if path.exists() and not path.is_dir():
        return path
    if name := next((name for name in builtin if matrix in (name, f"{name}.yaml")), None):
        return builtin[name]
    if path.is_dir():
        raise InputError(f"{matrix}: is a directory. Give a matrix file.")
    local_files = [file.name for file in Path().glob("*.y*ml")]
    raise InputError(
        f"{matrix}: no such file or built-in matrix. "
        f"{format_suggestion(matrix, [*local_files, *builtin])}"
    )
