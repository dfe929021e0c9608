"""`export_model` on real ranks."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing import assert_close

from nexus.training import CheckpointError, Recipe, apply_recipe, export_model
from nexus.training.distributed import (
    ContextParallelConfig,
    DDPConfig,
    FSDP2Config,
    PipelineConfig,
    TensorParallelConfig,
    ZeroPlusPlusConfig,
    ZeroPlusPlusOptimizer,
)
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.optimizers import ScheduleFreeAdamW
from tests.support.export_models import (
    ADAMW,
    SCHEDULE_FREE,
    build_model,
    compute_loss,
    load_model,
    make_batch,
    train_model,
)

BATCH = make_batch(99)
LORA = {"target_modules": "all-linear"}
PIPELINE, TENSOR = {"pipeline": PipelineConfig(2)}, {"tensor_parallel": TensorParallelConfig(2)}


def build_zero_optimizer(model):
    config = ZeroPlusPlusConfig(False, False, False)
    return ZeroPlusPlusOptimizer(model.parameters(), ScheduleFreeAdamW, config, lr=1e-2)


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def train_and_export(directory, lora, recipe_options, device=None):
    """Return the validation loss, which the export must leave unchanged."""
    model = build_model(lora=lora, tie_word_embeddings=True)
    step = train_model(model, device=device, **{"optimizer": SCHEDULE_FREE} | recipe_options)
    batches = [[tensor.to(step.device) for tensor in BATCH]]
    loss = step.evaluate(batches)
    export_model(step, directory)
    assert (directory / "model.safetensors").exists()
    assert step.evaluate(batches) == loss
    assert step(*batches).loss.isfinite()
    return loss


@pytest.mark.parametrize(
    ("rank_count", "lora", "recipe_options"),
    [
        (2, None, {"parallelism": DDPConfig()}),
        (2, None, {"parallelism": FSDP2Config()}),
        (2, None, TENSOR),
        (2, None, PIPELINE),
        mark_slow(2, None, {"parallelism": FSDP2Config(cpu_offload=True)}),
        mark_slow(2, None, {"context_parallel": ContextParallelConfig(2)}),
        mark_slow(2, None, {"optimizer": build_zero_optimizer}),
        mark_slow(2, LORA, {"parallelism": FSDP2Config()}),
        mark_slow(2, LORA, PIPELINE),
        mark_slow(3, None, {"parallelism": FSDP2Config()}),
        mark_slow(4, None, {"parallelism": FSDP2Config("hybrid", shard_size=2)}),
        mark_slow(4, None, {"parallelism": FSDP2Config()} | TENSOR),
        mark_slow(4, None, {"parallelism": DDPConfig()} | PIPELINE),
        mark_slow(4, None, PIPELINE | TENSOR),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_export_has_the_evaluated_loss(ranks, tmp_path, rank_count, lora, recipe_options):
    losses = ranks.run(rank_count, train_and_export, tmp_path, lora, recipe_options)
    loaded = load_model(tmp_path)
    assert compute_loss(loaded, BATCH) == pytest.approx(losses[0], abs=1e-5)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert loaded.config.tie_word_embeddings


def export_quantized_shards(directory, config):
    precision = PrecisionConfig("mxfp8", master_weights=False)
    step = train_model(build_model(), parallelism=config, precision=precision)
    export_model(step, directory)
    weights = step.model.state_dict().items()
    return {name: (tensor.to_local() * 1).tolist() for name, tensor in weights}


@pytest.mark.parametrize(
    "config", [FSDP2Config(), mark_slow(FSDP2Config(zero_plusplus=ZeroPlusPlusConfig()))]
)
def test_quantized_shards_are_concatenated(ranks, tmp_path, config):
    first, second = ranks.run(2, export_quantized_shards, tmp_path, config)
    expected = {name: torch.tensor(first[name] + second[name]) for name in first}
    assert_close(load_model(tmp_path).state_dict(), expected, rtol=0, atol=0)


def export_with_errors(directory, recipe_options):
    step = train_model(build_model(), **recipe_options)
    with pytest.raises(CheckpointError, match="Not a directory"):
        export_model(step, directory / "file/model")

    convert = torch.Tensor.to

    def convert_without_memory(tensor, *args, **kwargs):
        if kwargs.get("copy") and dist.get_rank() == 0:
            raise MemoryError("out of host memory")
        return convert(tensor, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "to", convert_without_memory)
        with pytest.raises(CheckpointError, match="out of host memory"):
            export_model(step, directory / "model")
    return step(BATCH).loss.item()


@pytest.mark.parametrize("recipe_options", [{"parallelism": FSDP2Config()}, PIPELINE])
def test_error_on_rank_zero_is_raised_on_every_rank(ranks, tmp_path, recipe_options):
    (tmp_path / "file").touch()
    first, second = ranks.run(2, export_with_errors, tmp_path, recipe_options)
    assert first == second
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, LORA], ids=["all weights", "lora"])
@pytest.mark.parametrize("cpu_offload", [False, True])
def test_export_from_a_gpu(tmp_path, lora, cpu_offload):
    torch.cuda.set_device(0)
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1)
    try:
        recipe_options = {"parallelism": FSDP2Config(cpu_offload=cpu_offload)}
        loss = train_and_export(tmp_path / "model", lora, recipe_options, "cuda")
    finally:
        dist.destroy_process_group()
    assert compute_loss(load_model(tmp_path / "model"), BATCH) == pytest.approx(loss, abs=1e-4)


def export_scalar_parameter(directory):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tower = sizes | {"num_attention_heads": 1}
    config = transformers.CLIPConfig(
        text_config=tower | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1},
        vision_config=tower | {"image_size": 4, "patch_size": 2},
        logit_scale_init_value=1.5,
    )
    recipe = Recipe(ADAMW, parallelism=FSDP2Config())
    export_model(apply_recipe(transformers.CLIPModel(config), recipe), directory)


def test_sharded_scalar_parameter_keeps_its_shape(ranks, tmp_path):
    ranks.run(2, export_scalar_parameter, tmp_path)
    assert_close(transformers.CLIPModel.from_pretrained(tmp_path).logit_scale, torch.tensor(1.5))
