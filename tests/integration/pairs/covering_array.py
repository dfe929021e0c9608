"""A covering array: a small set of cells that together contain every pair of techniques.

The values come from the registries, so a new technique is included automatically. A cell is a
dictionary of matrix settings, and a pair is a cell with two settings.
"""

from functools import cache
from itertools import combinations, product

from nexus_bench.spec.compatibility import get_skip_reason
from nexus_bench.spec.component_lookup import list_built_in_classes
from tests.support.jobs import create_small_job

STEPS = 6
BASE = {"model": "gpt-tiny", "batch_size": 8, "steps": STEPS}
# With these options, a run of `STEPS` steps covers two periods, and Prodigy's loss decreases.
SHORT_RUN_OPTIONS = {"hessian_interval": 3, "precondition_frequency": 3, "d0": 1e-3}
# With one 8-bit block, the head and the loss exceed the default budget of `auto`, which is 0.5.
LAST_STAGE_BUDGET = 0.7


def _iter_precisions():
    for name, spec in list_built_in_classes("precision").items():
        yield name
        if spec.has_option("master_weights"):
            yield f"{{name: {name}, master_weights: false}}"


AXES = {
    "precision": list(_iter_precisions()),
    **{
        axis: list(list_built_in_classes(axis))
        for axis in ("optimizer", "parallelism", "checkpointing")
    },
    "accumulation": ["1", "2"],
    "compile": ["none", "default"],
}
PAIRS = [
    {first: one, second: other}
    for first, second in combinations(AXES, 2)
    for one, other in product(AXES[first], AXES[second])
]


@cache
def _parse_value(axis, text):
    return getattr(create_small_job("convergence", **{axis: text}).settings, axis)


@cache
def _get_base_settings():
    return create_small_job("convergence", **BASE).settings


def build_settings(cell):
    settings = _get_base_settings().replace(
        **{axis: _parse_value(axis, text) for axis, text in cell.items()}
    )
    optimizer = settings.optimizer
    short_run_options = {
        option: value for option, value in SHORT_RUN_OPTIONS.items() if optimizer.has_option(option)
    }
    settings = settings.replace(optimizer=optimizer.with_options(**short_run_options))
    if (cell.get("parallelism"), cell.get("checkpointing")) == ("pp", "auto"):
        settings = settings.with_options({"checkpointing.budget": LAST_STAGE_BUDGET})
    return settings.with_dependent_defaults({"model", "data"})


def get_cell_skip_reason(cell, gpus=()):
    return get_skip_reason(build_settings(cell).replace(device="cuda" if gpus else "cpu"), gpus)


def list_pairs(cell):
    return {frozenset(pair) for pair in combinations(cell.items(), 2)}


@cache
def build_covering_array():
    """Build the cells greedily. Compiled pairs come first, so that few cells must compile."""
    runnable_pairs = [pair for pair in PAIRS if not get_cell_skip_reason(pair)]
    missing = {frozenset(pair.items()) for pair in runnable_pairs}
    cells = []
    for pair in sorted(runnable_pairs, key=lambda pair: pair.get("compile", "none") == "none"):
        if frozenset(pair.items()) in missing:
            cells.append(_complete_cell({"compile": "none"} | pair, missing))
            missing -= list_pairs(cells[-1])
    return cells


def _complete_cell(cell, missing):
    for axis in (axis for axis in AXES if axis not in cell):

        def count_new_pairs(value, axis=axis, cell=cell):
            remainders = [pair - {(axis, value)} for pair in missing if (axis, value) in pair]
            return sum(rest <= cell.items() for rest in remainders), len(remainders)

        candidates = (
            cell | {axis: v} for v in sorted(AXES[axis], key=count_new_pairs, reverse=True)
        )
        cell = next(candidate for candidate in candidates if not get_cell_skip_reason(candidate))
    return {axis: cell[axis] for axis in AXES}


def format_label(value):
    return value.removeprefix("{name: ").replace(
        ", master_weights: false}", " without master weights"
    )
