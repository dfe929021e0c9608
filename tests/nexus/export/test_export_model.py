"""`export_model` in one process."""

import json
import os
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from nexus.training import (
    CheckpointError,
    CompileConfig,
    Distillation,
    Recipe,
    Teacher,
    apply_recipe,
    export_model,
)
from nexus.training.losses import DistillationLoss
from tests.support.export_models import (
    ADAMW,
    BF16_WEIGHTS,
    RECIPES,
    SCHEDULE_FREE,
    assert_equal,
    build_model,
    compute_loss,
    copy_evaluated_weights,
    copy_weights,
    load_model,
    make_batch,
    train_model,
)

BATCH = make_batch(99)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("recipe", RECIPES)
def test_export_holds_the_evaluated_weights_and_leaves_the_run_unchanged(tmp_path, recipe):
    def train_further(should_export):
        step = train_model(build_model(tie_word_embeddings=True), **RECIPES[recipe])
        if should_export:
            export_model(step, tmp_path)
        weights = copy_evaluated_weights(step) if should_export else None
        step(BATCH)
        return step.model, weights, torch.get_rng_state()

    model, expected, rng_state = train_further(should_export=True)
    reference, _, reference_rng_state = train_further(should_export=False)
    assert_equal(copy_weights(model), copy_weights(reference))
    assert torch.equal(rng_state, reference_rng_state)
    assert model.config.to_dict() == reference.config.to_dict()

    loaded = load_model(tmp_path)
    assert_equal(loaded.state_dict(), expected)  # which compares the dtypes too
    assert loaded.config.use_cache
    assert loaded.generation_config.use_cache
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")


@pytest.mark.slow
def test_compiled_model_is_exported(tmp_path):
    step = train_model(build_model(), compile=CompileConfig())
    export_model(step, tmp_path)
    assert compute_loss(load_model(tmp_path), BATCH) == pytest.approx(step.evaluate([BATCH]))


@pytest.mark.parametrize("recipe", ["default", "quantized"])
def test_experts_are_written_in_the_checkpoint_layout(tmp_path, recipe):
    step = train_model(build_model("mixtral", num_local_experts=4), **RECIPES[recipe])
    export_model(step, tmp_path)
    names = load_file(tmp_path / "model.safetensors")
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in names
    assert_equal(load_model(tmp_path).state_dict(), copy_weights(step.model))


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["v_proj"], "use_dora": True},
        {"target_modules": ["v_proj", "lm_head"]},
        {"target_modules": ["v_proj", "embed_tokens"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters_are_merged_into_the_export_only(tmp_path, lora):
    step = train_model(build_model(lora=lora, tie_word_embeddings=True), SCHEDULE_FREE)
    weights, expected_loss = copy_weights(step.model), step.evaluate([BATCH])
    export_model(step, tmp_path)
    assert_equal(copy_weights(step.model), weights)
    assert step.evaluate([BATCH]) == expected_loss

    base = build_model(tie_word_embeddings=True)
    assert compute_loss(base, BATCH) != pytest.approx(expected_loss, abs=1e-4)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    for loaded in (load_model(tmp_path), adapted):
        assert compute_loss(loaded, BATCH) == pytest.approx(expected_loss, abs=1e-5)


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("mixtral", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_adapters_of_transposed_and_stacked_weights_are_merged(tmp_path, model_type, lora):
    step = train_model(build_model(model_type, lora))
    export_model(step, tmp_path)
    with step.evaluating():
        assert_close(load_model(tmp_path)(BATCH[0]).logits, step.model(BATCH[0]).logits)


def test_adapters_of_bf16_weights_are_merged_without_rounding(tmp_path):
    step = train_model(build_model(lora={"target_modules": ["q_proj"]}), precision=BF16_WEIGHTS)
    export_model(step, tmp_path)
    layer = step.model.base_model.model.model.layers[0].self_attn.q_proj
    update = layer.lora_B["default"].weight.float() @ layer.lora_A["default"].weight.float()
    expected = layer.base_layer.weight.float() + layer.scaling["default"] * update
    assert_close(load_model(tmp_path).model.layers[0].self_attn.q_proj.weight, expected)


def test_plain_module_loads_strictly_with_its_ties_and_buffers(tmp_path):
    def build_module():
        module = nn.Sequential(nn.Embedding(67, 8), nn.BatchNorm1d(8), nn.Linear(8, 67))
        module[2].weight = module[0].weight
        return module

    step = train_model(build_module(), SCHEDULE_FREE)
    export_model(step, str(tmp_path / "new/directory"))
    loaded = build_module().eval()
    loaded.load_state_dict(load_file(tmp_path / "new/directory/model.safetensors"))
    with step.evaluating():
        assert_equal(loaded(BATCH[0]), step.model(BATCH[0]))


def test_student_is_exported_without_its_learned_temperature(tmp_path):
    loss = DistillationLoss(learnable=True)
    distillation = Distillation(student := build_model(), Teacher(build_model()), loss)
    step = apply_recipe(distillation.model, Recipe(ADAMW), objective=distillation.objective)
    step(BATCH)
    export_model(step, tmp_path)
    assert_equal(load_model(tmp_path).state_dict(), student.state_dict())


def test_export_inside_evaluating_keeps_the_averaged_weights_in_the_model(tmp_path):
    step = train_model(build_model(), SCHEDULE_FREE)
    with step.evaluating():
        expected = copy_weights(step.model)
        export_model(step, tmp_path)
        assert_equal(copy_weights(step.model), expected)
    assert_equal(load_model(tmp_path).state_dict(), expected)


def test_generation_flags_that_save_pretrained_rejects_are_kept(tmp_path):
    step = train_model(build_model())
    step.model.generation_config.temperature = 0.6  # without do_sample
    export_model(step, tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_text())["temperature"] == 0.6


@pytest.fixture
def occupied_directory(tmp_path):
    """Holds an earlier model in several shards, and files of the user's."""
    build_model().save_pretrained(tmp_path, max_shard_size="40KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    for name in ("README.md", "model-notes.safetensors"):
        (tmp_path / name).write_text(name)
    return tmp_path


def test_export_replaces_all_old_shards_and_no_other_file(occupied_directory):
    step = train_model(build_model())
    export_model(step, occupied_directory)
    model_files = {"config.json", "generation_config.json", "model.safetensors"}
    user_files = {"README.md", "model-notes.safetensors"}
    assert {path.name for path in occupied_directory.iterdir()} == model_files | user_files
    assert_equal(load_model(occupied_directory).state_dict(), step.model.state_dict())


def test_failure_at_any_rename_restores_the_directory(occupied_directory, monkeypatch):
    step, files = train_model(build_model()), read_files(occupied_directory)
    for failing_index in range(100):
        countdown = iter(range(failing_index, -100, -1))

        def replace(source, destination, countdown=countdown):
            if next(countdown) == 0:
                raise OSError(28, "No space left on device")
            os.rename(source, destination)  # noqa: PTH104
            present = read_files(occupied_directory).items()
            if (occupied_directory / "model.safetensors.index.json").exists():
                assert present >= files.items(), "a kill here would leave a partial model"

        monkeypatch.setattr(Path, "replace", replace)
        try:
            export_model(step, occupied_directory)
        except CheckpointError as error:
            assert "No space left on device" in str(error)  # noqa: PT017
            assert read_files(occupied_directory) == files
        else:
            break
    assert failing_index > len(files) - 2


def test_bad_input_is_rejected_before_anything_is_written(tmp_path):
    step = train_model(build_model())
    (tmp_path / "adapter_config.json").write_text("{}")
    prompt_config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    prompt_tuned = peft.get_peft_model(build_model(), prompt_config)
    injected = peft.inject_adapter_in_model(peft.LoraConfig(r=2), build_model())
    for bad_step, directory, message in [
        (step, tmp_path, "contains adapter_config.json"),
        (step, tmp_path / "adapter_config.json", "it is a file"),
        (apply_recipe(prompt_tuned, Recipe(ADAMW)), tmp_path / "out", "cannot be merged"),
        (apply_recipe(injected, Recipe(ADAMW)), tmp_path / "out", "get_peft_model"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            export_model(bad_step, directory)
    with pytest.raises(TypeError, match="not LlamaForCausalLM"):
        export_model(step.model, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["adapter_config.json"]
