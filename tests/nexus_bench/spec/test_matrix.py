"""How a matrix expands into cells, baselines and claims."""

import codecs
import json

import jsonschema
import pytest

from nexus_bench.errors import InputError
from nexus_bench.spec.builtin_matrices import list_builtin_matrices
from nexus_bench.spec.claims import load_claim_catalog
from nexus_bench.spec.matrix import load_matrix
from nexus_bench.spec.schema import build_matrix_schema
from nexus_bench.spec.yaml_parser import read_document

GRID = """
    base: {steps: 50}
    matrix:
      optimizer: [adamw, {name: lion, label: lion, weight_decay: 1}]
      precision: [fp32, bf16]
"""


def get_labels(matrix):
    return [cell.label for cell in matrix.cells]


def get_baselines(matrix):
    return {cell.label: cell.baseline for cell in matrix.cells}


def test_every_key_has_default(load):
    matrix = load("matrix: {optimizer: [adamw, lion]}")
    assert get_baselines(matrix) == {"adamw": "adamw", "lion": "adamw"}
    assert (matrix.name, matrix.seeds, matrix.tuning) == ("m", [0, 1, 2], None)
    assert matrix.cells[0].measures == {"memory", "throughput", "communication", "convergence"}


def test_sweeps_are_axes_and_labels_show_what_varies(load):
    matrix = load("""
        base:
          model: {name: gpt-small, layers: {sweep: [1, 2]}}
        matrix:
          optimizer: [adamw, {name: lion, label: King, lr: {sweep: [1e-4, 3e-4]}, weight_decay: 1}]
    """)
    assert get_labels(matrix) == [
        f"{optimizer} / gpt-small layers={layers}"
        for optimizer in ("adamw", "King lr=0.0001", "King lr=0.0003")
        for layers in (1, 2)
    ]
    assert matrix.cells[-1].settings.optimizer.lr == 3e-4


def test_axis_inherits_base_options_of_same_component(load):
    matrix = load("""
        base: {optimizer: {name: lion, lr: 0.5}}
        matrix: {optimizer: [lion, {weight_decay: 0}, adamw]}
    """)
    optimizers = [cell.settings.optimizer for cell in matrix.cells]
    assert [(o.name, o.lr) for o in optimizers] == [("lion", 0.5), ("lion", 0.5), ("adamw", None)]


def test_unnamed_base_options_apply_to_every_component_that_has_them(load):
    matrix = load("""
        base: {optimizer: {lr: 0.5, momentum: 0.5}, parallelism: {ranks: 4}}
        matrix: {optimizer: [lion, muon], parallelism: [single, fsdp2]}
    """)
    assert [(c.settings.optimizer.lr, c.settings.ranks) for c in matrix.cells] == [
        (0.5, 1),
        (0.5, 4),
    ] * 2
    assert matrix.cells[-1].settings.optimizer.momentum == 0.5


def test_label_shows_option_that_only_one_cell_sets(load):
    matrix = load("base: {parallelism: {name: ddp, ranks: 4}}\nmatrix: {parallelism: [ddp, fsdp2]}")
    assert get_labels(matrix) == ["ddp ranks=4", "fsdp2"]


@pytest.mark.parametrize(
    ("base", "setting", "expected"),
    [
        ("optimizer: Schedule-Free", "schedule", "constant"),
        ("optimizer: schedule_free, schedule: cosine", "schedule", "cosine"),
        ("task: contrastive", "loss", "infonce"),
        ("loss: siglip", "task", "contrastive"),
    ],
)
def test_defaults_depend_on_other_settings(load, base, setting, expected):
    value = getattr(load(f"base: {{{base}}}").cells[0].settings, setting)
    assert getattr(value, "name", value) == expected


def test_exclude_applies_before_include(load):
    matrix = load(f"""{GRID}
    exclude: [{{optimizer: lion, precision: [bf16, fp16]}}]
    include: [{{precision: fp16, accumulation: 2}}, {{precision: fp32}}]
    """)
    assert get_labels(matrix) == [
        *("adamw / fp32", "adamw / bf16", "lion / fp32"),
        "adamw / fp16 / accumulation=2",
    ]
    assert {cell.settings.steps for cell in matrix.cells} == {50}


def test_baseline_matches_cell_on_other_axes(load):
    matrix = load(f"{GRID}\n    baseline: {{optimizer: lion}}\n    include: {{precision: fp16}}")
    assert get_baselines(matrix) == {
        "adamw / fp32": "lion / fp32",
        "adamw / bf16": "lion / bf16",
        "lion / fp32": "lion / fp32",
        "lion / bf16": "lion / bf16",
        "adamw / fp16": None,
    }


def test_selectors_match_options_and_labels(load):
    matrix = load("""
        matrix:
          optimizer: [{name: adamw, lr: {sweep: [0.1, 0.01]}}, {name: lion, label: mine, lr: 0.01}]
        exclude: {optimizer: {lr: 1e-1}}
        baseline: {optimizer: mine}
    """)
    assert get_baselines(matrix) == {"adamw": "mine", "mine": "mine"}


def test_labels_are_unique_even_if_users_repeat_them(load):
    matrix = load("matrix: {optimizer: [{label: a}, {name: lion, label: a}, {label: a, eps: 1}]}")
    assert len(set(get_labels(matrix))) == 3


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["precision=bf16"], ["adamw", "lion"]),
        (["optimizer=lion", "matrix.precision=[fp16, tf32]"], ["fp16", "tf32"]),
        (
            ["precision=fp32", "accumulation=[1, 2]", "optimizer=adamw"],
            ["accumulation=1", "accumulation=2"],
        ),
    ],
)
def test_override_replaces_axis_and_relaxes_selectors(load, overrides, expected):
    text = f"""{GRID}
    baseline: {{optimizer: adamw, precision: fp32}}
    exclude: {{precision: fp32, optimizer: lion}}
    """
    assert get_labels(load(text, *overrides)) == expected


def test_override_applies_to_every_cell_and_keeps_options(load):
    text = f"{GRID}\n    include: {{steps: 9, accumulation: 2, optimizer: adamw}}"
    matrix = load(
        text, "steps=7", "optimizer=lion", "optimizer.lr=1e-2", "seeds=[4]", "gate.time=1"
    )
    settings = {(c.settings.steps, c.settings.optimizer.lr) for c in matrix.cells}
    assert (settings, matrix.seeds, matrix.gate.time) == ({(7, 0.01)}, [4], 1)
    assert {cell.settings.optimizer.weight_decay for cell in matrix.cells} == {1}


@pytest.mark.parametrize(
    ("override", "expected"), [("steps=7", (7, 0.5, 0)), ("optimizer.lr=0.1", (9, 0.1, 0))]
)
def test_override_applies_to_claim_group(load, override, expected):
    group = "{base: {steps: 9, optimizer: {lr: 0.5, weight_decay: 0}}, claims: lion-state}"
    _, baseline = get_claim_settings(load(f"claims: [{group}]", override))
    assert (baseline.steps, baseline.optimizer.lr, baseline.optimizer.weight_decay) == expected


CANONICAL = """\
base:
  optimizer: {name: adamw, lr: 0.0001}
  data: python-stdlib
  steps: 1000
  clip: null
matrix:
  precision: [bf16]
  accumulation: [1, 2]
measure: [time_to_target]
claims: [lion-state]
"""


@pytest.mark.parametrize(
    "variant",
    [
        *(
            CANONICAL.replace(original, variant).encode()
            for original, variant in [
                ("0.0001", "1e-4"),
                ("0.0001", '"1e-4"'),
                ("adamw", "AdamW"),
                ("[bf16]", "BF16"),
                ("python-stdlib", "Python_stdlib"),
                ("1000", "1_000"),
                ("1000", "1e3"),
                ("null", "None"),
                ("[1, 2]", "{sweep: [1, 2, 2]}"),
                ("[time_to_target]", "time-to-target"),
                ("[lion-state]", "lion-state"),
                ("  steps: 1000", "  <<: {steps: 1000}"),
                ("base:", "---\n# é\nexclude:\nbase:"),
                ("\n", "\r\n"),
            ]
        ),
        codecs.BOM_UTF8 + CANONICAL.encode(),
        CANONICAL.encode("utf-16"),
    ],
)
def test_equivalent_spellings_load_same_matrix(load, variant):
    assert load(variant) == load(CANONICAL)


def test_name_is_always_a_string(load):
    assert [load(f"name: {name}").name for name in ("2027-01-02", "42")] == ["2027-01-02", "42"]
    assert load(json.dumps({"name": "\N{ROCKET}"})).name == "\N{ROCKET}"


def test_claim_reuses_matrix_cells_and_adds_only_its_measures(load):
    matrix = load(f"{GRID}\n    measure: convergence\n    claims: [lion-state, no-sync]")
    state, no_sync = (claim.cases[0] for claim in matrix.claims)
    cells = {cell.label: cell for cell in matrix.cells}
    assert (state.cell, state.baseline) == ("lion / fp32", "adamw / fp32")
    assert cells[state.cell].measures == {"memory", "convergence"}
    assert no_sync.cell == "adamw / fp32 / ddp / accumulation=4"
    assert (cells[no_sync.cell].measures, cells[no_sync.cell].for_claim) == (
        {"communication"},
        True,
    )


def test_inline_claim_can_use_label_and_shorter_run(load):
    matrix = load(f"""{GRID}
    claims:
      - {{id: half, metric: val_loss, kind: better, tuned: true, cell: lion / bf16, length: 0.5}}
    """)
    assert matrix.claims[0].cases[0].cell == "lion / bf16 / steps=25"
    assert matrix.tuning.trials == (5,)


def get_claim_settings(matrix, claim=0):
    cells, case = (
        {cell.label: cell.settings for cell in matrix.cells},
        matrix.claims[claim].cases[0],
    )
    return cells[case.cell], cells[case.baseline]


def test_tuned_claim_does_not_inherit_lr(load):
    matrix = load(
        "base: {optimizer: {lr: 1e-5}}\nclaims: [lion-quality, wsd-quality, prodigy-untuned]"
    )
    lrs = [[side.optimizer.lr for side in get_claim_settings(matrix, n)] for n in range(3)]
    assert lrs == [[None, None], [None, None], [1, None]]


def test_claim_options_modify_baseline_and_cases_inherit_defaults(load):
    matrix = load("""
        matrix: {optimizer: [adamw, lion]}
        claims:
          - {id: a, metric: val_loss, kind: better, length: 0.5, beside: peak_bytes,
             cases: {cell: {optimizer: {weight_decay: 0.3}}}}
    """)
    cell, _ = get_claim_settings(matrix)
    assert (cell.optimizer.name, cell.optimizer.weight_decay, cell.steps) == ("adamw", 0.3, 100)


def test_claim_refers_to_final_label(load):
    matrix = load("""
        matrix: {parallelism: [single, {name: fsdp2, ranks: 2}]}
        claims: [{id: a, metric: flops, kind: better, cell: fsdp2 ranks=2, cases: []}, fsdp2-memory]
    """)
    assert matrix.claims[0].cases[0].cell == "fsdp2 ranks=2"


def test_every_catalog_claim_resolves_its_cells(load):
    assert [claim.id for claim in load(f"claims: {list(load_claim_catalog())}").claims] == list(
        load_claim_catalog()
    )


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(build_matrix_schema()))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("name", list_builtin_matrices())
def test_builtin_matrices_load_and_match_schema(validator, name):
    path = list_builtin_matrices()[name]
    assert load_matrix(path).cells
    validator.validate(read_document(path, name).to_python())


@pytest.mark.parametrize(
    "document",
    [
        {"bse": {}},
        {"base": {"steps": "x"}},
        {"matrix": {"optimizer": [{"name": "lion", "eps": 1}]}},
    ],
)
def test_schema_rejects_invalid_documents(validator, document):
    with pytest.raises(jsonschema.ValidationError):
        validator.validate(document)


def test_paths_are_relative_to_root_directory(tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/m.yaml").write_text("base: {data: notes.txt}\nroot_directory: ..")
    assert (
        load_matrix(tmp_path / "out/m.yaml").cells[0].settings.data.path == tmp_path / "notes.txt"
    )
    with pytest.raises(InputError, match="root_directory: there is no directory"):
        load_matrix(tmp_path / "out/m.yaml", ["root_directory=missing"])
