"""Measures combinations of training techniques: matrix, cells, records, verdicts, report."""

from importlib import import_module
from typing import TYPE_CHECKING

from nexus import __version__
from nexus_bench.errors import IncompleteResultsWarning, InputError, RunnerError

__all__ = [
    "IncompleteResultsWarning",
    "InputError",
    "Results",
    "RunnerError",
    "__version__",
    "load_results",
    "optimize_recipe",
    "run_matrix",
]

if TYPE_CHECKING:
    from nexus_bench.api.optimizing import optimize_recipe
    from nexus_bench.api.results import Results, load_results
    from nexus_bench.api.running import run_matrix
else:
    # Every worker and `--help` import this package, so these load on first use.
    _LAZY_MODULES = {
        "Results": "results",
        "load_results": "results",
        "optimize_recipe": "optimizing",
        "run_matrix": "running",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.api.{_LAZY_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
