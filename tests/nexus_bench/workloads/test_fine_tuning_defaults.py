"""The hyperparameters that a pretrained model gets when the matrix does not set them."""

import json

import pytest

from nexus_bench.harness.training import build_recipe
from nexus_bench.runner.machine import detect_machine
from nexus_bench.runner.planning.plan import build_plan
from nexus_bench.runner.planning.preflight import check_plugins
from nexus_bench.runner.planning.sequence_length import fit_default_seq_len
from nexus_bench.runner.provenance import RunContext
from nexus_bench.runner.store import RecordStore
from nexus_bench.spec.matrix import load_matrix
from nexus_bench.techniques.optimizers import OPTIMIZERS
from tests.support.data_samples import load_settings, write_lines

EXPECTED_LRS = {  # from scratch, all weights, LoRA
    "adamw": (3e-3, 3e-5, 3e-4),
    "lion": (1e-3, 1e-5, 1e-4),
    "sophia": (1e-3, 1e-5, 1e-4),
    "prodigy": (1, 1, 1),
    "schedule_free": (1e-2, 1e-4, 1e-3),
    "soap": (1e-2, 1e-4, 1e-3),
    "muon": (1e-2, 1e-4, 1e-3),
}


def get_applied_lr(directory, model, optimizer):
    recipe = build_recipe(load_settings(directory, model=model, optimizer=optimizer))
    return recipe.optimizer.optimizer.keywords["lr"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_default_lr_depends_on_how_the_model_is_trained(tmp_path, llama, optimizer):
    from_scratch, full, lora = EXPECTED_LRS[optimizer]
    for options, expected in [
        ({}, full),
        ({"lora_rank": 2}, lora),
        ({"pretrained": False}, from_scratch),
        ({"pretrained": False, "lora_rank": 2}, from_scratch),
    ]:
        assert get_applied_lr(tmp_path, {"name": llama, **options}, optimizer) == expected


def test_explicit_lr_is_not_scaled(tmp_path, llama):
    assert get_applied_lr(tmp_path, llama, {"name": "adamw", "lr": 3e-3}) == 3e-3


def test_tuning_starts_from_the_fine_tuning_lr(tmp_path, llama):
    base = {"model": llama, "data": "synthetic", "device": "cpu"}
    (tmp_path / "m.yaml").write_text(json.dumps({"base": base, "tune": 3}))
    store = RecordStore(tmp_path / "out", RunContext(detect_machine(), "test", None))
    plan = build_plan(load_matrix(tmp_path / "m.yaml"), store)
    assert sorted(job.settings.optimizer.lr for job in plan.ready_jobs) == [9.5e-6, 3e-5, 9.5e-5]


@pytest.mark.parametrize(
    ("word_count", "settings", "expected"),
    [
        (20, {}, 64),
        (80, {}, 128),
        (200, {}, 128),  # the model's max_position_embeddings
        (80, {"batch_size": 64}, 64),  # too few rows for one batch
        (80, {"seq_len": 64}, 64),
        (80, {"model": {"pretrained": False}}, 64),
    ],
)
def test_default_seq_len_avoids_truncation(tmp_path, llama, word_count, settings, expected):
    examples = [{"prompt": str(index), "completion": " red" * word_count} for index in range(30)]
    write_lines(tmp_path / "examples.jsonl", examples)
    base = settings | {"data": "examples.jsonl"}
    base["model"] = {"name": llama, **settings.get("model", {})}
    (tmp_path / "m.yaml").write_text(json.dumps({"base": base}))
    (cell,) = fit_default_seq_len(load_matrix(tmp_path / "m.yaml")).cells
    assert cell.settings.seq_len == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("Auto.from_pretrained(SOURCE)", 3e-5),
        ("peft.get_peft_model(Auto.from_pretrained(SOURCE), peft.LoraConfig(r=2))", 3e-4),
        ("Auto.from_config(AutoConfig.from_pretrained(SOURCE))", 3e-3),
    ],
)
def test_model_plugin_that_loads_pretrained_weights_is_fine_tuned(
    tmp_path, llama, expression, expected
):
    (tmp_path / "mine.py").write_text(
        "from transformers import AutoConfig, AutoModelForCausalLM as Auto\n"
        + "import peft\n" * ("peft" in expression)
        + f"SOURCE = {llama.removeprefix('hf:')!r}\n"
        f"def build_model():\n    return {expression}\n"
    )
    base = {"model": "mine.py:build_model", "data": "synthetic", "batch_size": 2, "device": "cpu"}
    (tmp_path / "m.yaml").write_text(json.dumps({"base": base}))
    (cell,) = check_plugins(load_matrix(tmp_path / "m.yaml"), detect_machine()).matrix.cells
    assert cell.settings.resolve_optimizer().lr == expected
