"""The `ladder` key: the cells and cases that it creates, overrides, and invalid rungs."""

import pytest

from nexus_bench.errors import InputError
from nexus_bench.spec.builtin_matrices import locate_matrix
from nexus_bench.spec.matrix import load_matrix

RUNGS = "[{tokens: 4096, batch_size: 4}, {tokens: 16384, batch_size: 8}]"
MATRIX = f"""
    base: {{steps: 7}}
    matrix: {{optimizer: [adamw, lion]}}
    ladder: {RUNGS}
    claims:
      - sophia-convergence
      - lion-state
      - {{id: by-label, metric: val_loss, cell: lion, kind: better}}
"""


def list_cases(matrix, claim_id):
    """Return the rung, the optimizer, and the steps of the cell and of its baseline."""
    settings = {cell.label: cell.settings for cell in matrix.cells}
    (claim,) = (claim for claim in matrix.claims if claim.id == claim_id)
    return [
        (
            c.rung,
            settings[c.cell].optimizer.name,
            settings[c.cell].steps,
            settings[c.baseline].steps,
        )
        for c in claim.cases
    ]


def test_loss_claims_run_at_each_rung_and_other_claims_at_the_last(load):
    matrix = load(MATRIX)
    assert [(cell.rung, cell.for_claim, cell.settings.batch_size) for cell in matrix.cells] == [
        *[(0, False, 4)] * 2,
        *[(1, False, 8)] * 2,
        *[(0, True, 4), (1, True, 8)],
    ]
    assert list_cases(matrix, "sophia-convergence") == [(0, "sophia", 8, 16), (1, "sophia", 16, 32)]
    assert list_cases(matrix, "by-label") == [(0, "lion", 16, 16), (1, "lion", 32, 32)]
    assert list_cases(matrix, "lion-state") == [(None, "lion", 32, 32)]
    rungs = {cell.label: cell.rung for cell in matrix.cells}
    assert all(rungs[cell.baseline] == cell.rung for cell in matrix.cells)


def test_ladder_of_a_group_applies_only_to_its_claims(load):
    matrix = load(
        f"base: {{steps: 7}}\nclaims: [muon-quality, {{ladder: {RUNGS}, claims: [lion-quality]}}]"
    )
    assert list_cases(matrix, "muon-quality") == [(None, "muon", 7, 7)]
    assert list_cases(matrix, "lion-quality") == [(0, "lion", 16, 16), (1, "lion", 32, 32)]


def test_options_of_a_rung_modify_each_cell(load):
    matrix = load("""
        matrix: {optimizer: [adamw, lion]}
        ladder: [{optimizer: {lr: 0.01}}, {optimizer: {lr: 0.001}, model: {layers: 4}}]
    """)
    assert [
        (cell.settings.optimizer.name, cell.settings.optimizer.lr, cell.settings.model.layers)
        for cell in matrix.cells
    ] == [("adamw", 0.01, 2), ("lion", 0.01, 2), ("adamw", 0.001, 4), ("lion", 0.001, 4)]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["steps=2"], [(0, "lion", 2, 2), (1, "lion", 2, 2)]),
        (["steps=2", "batch_size=2"], [(0, "lion", 2, 2)]),
        (["ladder=[]"], [(None, "lion", 7, 7)]),
    ],
)
def test_override_applies_to_every_rung(load, overrides, expected):
    assert list_cases(load(MATRIX, *overrides), "by-label") == expected


@pytest.mark.parametrize(
    ("rung", "cause"),
    [
        ("{tokens: 2048}", "smaller than the one before"),
        ("{tokens: 4096}", "repeats an earlier one"),
        ("{tokens: 8192, steps: 5}", "both tokens and steps"),
        ("{tokens: 8192, optimizer: muon}", "replaces a setting in which"),
        ("{tokens: {sweep: [8192, 16384]}}", "tokens"),
        ("{token: 8192}", 'Did you mean "tokens"'),
        ("8192", "must be a mapping"),
    ],
)
def test_invalid_rung_is_rejected_with_its_line(load, rung, cause):
    with pytest.raises(InputError, match=f"^m.yaml:4: .*{cause}"):
        load(f"matrix: {{optimizer: [adamw, lion]}}\nladder:\n  - {{tokens: 4096}}\n  - {rung}\n")


def test_exclude_removes_cells_at_the_rungs_that_it_names(load):
    matrix = load("""
        matrix: {optimizer: [adamw, sophia, lion]}
        include: [{schedule: wsd}]
        ladder: [{tokens: 4096}, {tokens: 16384}, {tokens: 65536}]
        exclude: [{optimizer: sophia, tokens: [16384, 65536]}, {schedule: wsd, tokens: 4096}]
        claims: [sophia-convergence]
    """)
    cells = {cell.label: cell for cell in matrix.cells}
    assert [(c.rung, c.settings.optimizer.name) for c in matrix.cells if not c.for_claim] == [
        *[(0, "adamw"), (0, "sophia"), (0, "lion")],
        *[(rung, name) for rung in (1, 2) for name in ("adamw", "lion", "adamw")],
    ]
    baselines = {(cell.rung, cell.baseline) for cell in matrix.cells}
    assert [cells[label].settings.tokens for _, label in sorted(baselines)] == [4096, 16384, 65536]
    assert [case[2] for case in list_cases(matrix, "sophia-convergence")] == [2, 8, 32]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("exclude: [{tokens: 8192}]", "No cell has tokens 8192"),
        ("exclude: [{tokens: [4096, 16384]}]", "removes every cell"),
        ("claims: [lion-quality]\nexclude: {optimizer: lion, tokens: 4096}", "removes one"),
        ("include: [{optimizer: muon, tokens: 4096}]", "the ladder replaces its tokens"),
        ("include: [{optimizer: muon, steps: 5}]", "the ladder replaces its steps"),
        ("baseline: {batch_size: 4}", "the ladder replaces its batch_size"),
    ],
)
def test_selector_that_conflicts_with_ladder_is_rejected_with_its_line(load, line, cause):
    with pytest.raises(InputError, match=f"^m.yaml:3: .*{cause}"):
        load(f"matrix: {{optimizer: [adamw, lion]}}\nladder: {RUNGS}\n{line}")


@pytest.mark.parametrize("name", ["ladder", "ladder-gpu", "ladder-gpu-precision"])
def test_builtin_ladder_quadruples_tokens_and_enlarges_batch(name):
    matrix = load_matrix(locate_matrix(name))
    settings = {cell.label: cell.settings for cell in matrix.cells}
    for claim in matrix.claims:
        small, medium, large = (settings[case.baseline] for case in claim.cases)
        assert 16 * small.tokens == 4 * medium.tokens == large.tokens
        assert small.batch_size < medium.batch_size < large.batch_size
