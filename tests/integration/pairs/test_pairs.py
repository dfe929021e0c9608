"""Every pair of techniques either matches a reference run or is skipped by a rule."""

import copy

import pytest

from tests.integration.pairs import page
from tests.integration.pairs.covering_array import (
    AXES,
    PAIRS,
    build_covering_array,
    format_label,
    get_cell_skip_reason,
    list_pairs,
)
from tests.integration.pairs.reference_training import assert_matches_reference, train_on_ranks

DEFAULT_CELLS = [
    dict(zip(AXES, values, strict=True))
    for values in [
        ("fp16", "sophia", "pp", "auto", "2", "none"),
        ("{name: mxfp8, master_weights: false}", "muon", "tp", "auto", "1", "none"),
    ]
]


def format_cell_id(cell):
    return "-".join(map(format_label, cell.values())).replace(" ", "_")


@pytest.mark.parametrize(
    "cell",
    [
        *DEFAULT_CELLS,
        *(pytest.param(cell, marks=pytest.mark.pairs) for cell in build_covering_array()),
    ],
    ids=format_cell_id,
)
def test_cell_matches_reference_run(ranks, cell, monkeypatch):
    if cell["compile"] != "none":  # compiling a 4-bit block takes minutes
        monkeypatch.setattr("tests.support.process_pool.TIMEOUT_S", 1800)
    assert_matches_reference(cell, train_on_ranks(ranks, cell))


def test_covering_array_omits_only_skipped_pairs():
    covered = set().union(*map(list_pairs, build_covering_array()))
    assert [
        p for p in PAIRS if (frozenset(p.items()) in covered) == bool(get_cell_skip_reason(p))
    ] == []
    assert not any(map(get_cell_skip_reason, build_covering_array()))


def test_compatibility_page_is_current():
    assert page.PAGE.read_text(encoding="utf-8") == page.render_page(), (
        "run python -m tests.integration.pairs.page"
    )


def halve_gradient(step, name):
    step.gradient[name] /= 2


def drop_update(step, name):
    step.after[name] = step.before[name]


def test_fp4_tolerance_detects_injected_faults(ranks):
    baseline = {axis: values[0] for axis, values in AXES.items()}
    cell = baseline | {"precision": "{name: fp4, master_weights: false}"}
    run = train_on_ranks(ranks, cell)
    for inject_fault, message in [(halve_gradient, "gradient of"), (drop_update, "update of")]:
        faulty = copy.deepcopy(run)
        for step in faulty.steps:
            inject_fault(step, "blocks.0.mlp.up.weight")
        with pytest.raises(AssertionError, match=f"{message} blocks.0.mlp.up"):
            assert_matches_reference(cell, faulty)
