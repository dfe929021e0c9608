"""A recipe inside transformers' Trainer equals `apply_recipe` on the same batches."""

import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from transformers import Trainer, TrainerCallback, TrainingArguments

from nexus.integrations.transformers import build_trainer_kwargs
from nexus.training import (
    ActivationOffloader,
    CompileConfig,
    OptimizerConfig,
    SelectiveCheckpointConfig,
    Switches,
    apply_recipe,
)
from nexus.training.compilation import is_compiled
from nexus.training.distributed import DDPConfig, FSDP2Config, PipelineConfig
from nexus.training.gradient_methods.recompute.api import is_checkpointed
from nexus.training.loop import get_loss_path
from nexus.training.losses._head_interception import MIN_FUSED_CLASSES
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.optimizers import AdamW
from tests.support.export_models import assert_equal, copy_evaluated_weights, copy_weights
from tests.support.hosts import (
    TRAINER_SETTINGS,
    build_model,
    build_recipe,
    get_logged,
    get_reference_run,
    make_batches,
    parametrize_recipes,
    split_rows,
    train_reference,
)


def build_trainer(directory, model, recipe, batches, trainer_class=Trainer, options=(), **settings):
    arguments = TrainingArguments(directory, **TRAINER_SETTINGS | settings)
    kwargs = build_trainer_kwargs(model, recipe, arguments)
    rows = split_rows(batches)
    return trainer_class(**kwargs, train_dataset=rows, eval_dataset=rows[:2], **dict(options))


def check_training(trainer, model, recipe, batches, **tolerances):
    """Train, and compare the losses and weights with those of `apply_recipe` on `model`."""
    trainer.train()
    step, losses = train_reference(model, recipe, batches)
    assert get_logged(trainer) == pytest.approx(losses, rel=1e-5)
    assert_close(copy_weights(trainer.model), copy_weights(model), **tolerances)
    return step


@parametrize_recipes(("sophia", "fp16"), ("schedule_free", "bf16-weights"))
def test_matches_apply_recipe_and_resumes(tmp_path, optimizer, precision):
    recipe, batches = build_recipe(optimizer, precision), make_batches(8) * 5
    saving = {"save_strategy": "steps", "save_steps": 16}
    model, initial_rng_state = build_model(), torch.get_rng_state()
    trainer = build_trainer(tmp_path, model, recipe, batches, **saving)

    class Reseed(TrainerCallback):  # the data loader draws from the generator of FP4's rounding
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 0:
                torch.set_rng_state(initial_rng_state)

    trainer.add_callback(Reseed())
    trainer.train()
    step, losses = get_reference_run(optimizer, precision)
    assert len(losses) == 20
    assert get_logged(trainer) == losses
    is_converted = type(model.model.layers[0].mlp.down_proj) is not nn.Linear
    assert is_converted == (recipe.precision.layer_config is not None)
    assert_equal(copy_weights(model), copy_weights(step.model))

    resumed = build_trainer(tmp_path, build_model(), recipe, batches)
    resumed.train(str(tmp_path / "checkpoint-16"))
    assert_equal(copy_weights(resumed.model), copy_weights(step.model))
    assert resumed.recipe_step.scaler.state_dict() == step.scaler.state_dict()

    resumed.save_model(tmp_path / "model")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_equal(saved.state_dict(), copy_evaluated_weights(step))
    assert resumed.evaluate()["eval_loss"] == pytest.approx(step.evaluate(batches[:1]), rel=1e-5)


def test_default_clipping_and_schedule_of_the_trainer_do_not_apply(tmp_path):
    sgd = OptimizerConfig(partial(torch.optim.SGD, lr=0.1))
    recipe = replace(build_recipe(schedule=None, max_grad_norm=None), optimizer=sgd)
    batches, norms = make_batches(5), []  # the last step has one micro-batch

    class RecordNorm(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(nn.utils.get_total_norm([p.grad for p in model.parameters()]))

    trainer = build_trainer(tmp_path, build_model(), recipe, batches)
    trainer.add_callback(RecordNorm())
    check_training(trainer, build_model(), recipe, batches)
    assert get_logged(trainer, "learning_rate") == [0.1] * 3
    assert len(norms) == 3
    assert min(norms) > 1


class MeanLossTrainer(Trainer):
    """Ignores `num_items_in_batch`, as most subclasses do."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return F.cross_entropy(model(**inputs).logits[:, :-1].mT, labels[:, 1:])


class DelegatingTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


class NormalizingTrainer(DelegatingTrainer):
    loss_is_scaled_for_ga = True


def divide_loss_sum(outputs, labels, num_items_in_batch):
    total = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum")
    return total / num_items_in_batch


@pytest.mark.parametrize(
    ("trainer_class", "options"),
    [
        (MeanLossTrainer, {}),
        (DelegatingTrainer, {}),
        (NormalizingTrainer, {}),
        (Trainer, {"compute_loss_func": divide_loss_sum}),
    ],
)
def test_custom_losses_are_weighted_by_their_labels(tmp_path, trainer_class, options):
    recipe, batches = build_recipe(), make_batches(6)
    trainer = build_trainer(tmp_path, build_model(), recipe, batches, trainer_class, options)
    check_training(trainer, build_model(), recipe, batches, rtol=0, atol=1e-4)
    assert isinstance(trainer, trainer_class)


@pytest.mark.parametrize("trainer_class", [Trainer, DelegatingTrainer])
def test_fused_loss_and_checkpointing_apply(tmp_path, trainer_class):
    recipe = build_recipe(checkpointing=SelectiveCheckpointConfig(policy="all"))
    build, batches = partial(build_model, vocab_size=MIN_FUSED_CLASSES), make_batches(4)
    trainer = build_trainer(
        tmp_path, build(), recipe, batches, trainer_class, activation_checkpointing=True
    )
    check_training(trainer, build(), recipe, batches, rtol=0, atol=1e-4)
    assert get_loss_path(trainer.model).startswith("fused")
    assert is_checkpointed(trainer.model)
    assert not trainer.model.is_activation_checkpointing


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"compile": CompileConfig()}, marks=pytest.mark.slow, id="compile"),
        pytest.param(
            {"offload": ActivationOffloader(offload_threshold_mb=0)},
            marks=pytest.mark.gpu,
            id="offload",
        ),
    ],
)
def test_compile_and_offload_apply(tmp_path, options):
    recipe, batches = build_recipe(**options), make_batches(4)
    trainer = build_trainer(tmp_path, build_model(), recipe, batches, use_cpu="compile" in options)
    trainer.train()
    losses = train_reference(build_model(), build_recipe(), batches)[1]
    assert get_logged(trainer) == pytest.approx(losses, rel=1e-4)
    assert is_compiled(trainer.model) == ("compile" in options)


def test_best_model_is_evaluated_and_saved_as_it_was(tmp_path):
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True}
    recipe = build_recipe("schedule_free", schedule=None)
    trainer = build_trainer(tmp_path, build_model(), recipe, make_batches(1) * 8, **settings)
    trainer.train()
    losses = get_logged(trainer, "eval_loss")
    assert trainer.evaluate()["eval_loss"] == losses[0] > losses[-1]
    trainer.save_model(tmp_path / "model")
    saved, best = (load_file(tmp_path / d / "model.safetensors") for d in ("model", "checkpoint-1"))
    assert_equal(saved, best)


def test_second_run_restarts_the_schedule_and_predicts_in_fp32(tmp_path):
    recipe, batches = build_recipe(precision="fp16"), make_batches(6)
    trainer = build_trainer(tmp_path, build_model(), recipe, batches)
    for _ in range(2):
        trainer.train()
        assert get_logged(trainer, "learning_rate") == [0, 0.005, 0.01]
    assert trainer.predict(split_rows(batches[:1])).predictions.dtype == "float32"


def test_model_loaded_in_bf16_gets_master_weights_and_resumes(tmp_path):
    recipe, batches = build_recipe(precision="bf16"), make_batches(6)
    saving = {"save_strategy": "steps", "save_steps": 2}
    trainer = build_trainer(tmp_path, build_model().bfloat16(), recipe, batches, **saving)
    check_training(trainer, build_model().bfloat16().float(), recipe, batches, rtol=0, atol=0)
    resumed = build_trainer(tmp_path, build_model().bfloat16(), recipe, batches)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_equal(copy_weights(resumed.model), copy_weights(trainer.model))


def test_bf16_adapter_resumes_after_an_evaluation(tmp_path):
    peft = pytest.importorskip("peft")

    def build(**settings):
        model = peft.get_peft_model(build_model(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        recipe = build_recipe(precision="bf16-weights")
        return build_trainer(tmp_path, model, recipe, make_batches(6), **settings)

    (trainer := build(save_strategy="steps", save_steps=2)).train()
    (resumed := build()).evaluate()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_equal(copy_weights(resumed.model), copy_weights(trainer.model))


def test_tf32_that_the_arguments_enable_gives_way_to_the_recipe():
    try:
        transformers.utils.import_utils.enable_tf32(True)  # as torch_compile=True does on a GPU
        PrecisionConfig().apply(nn.Identity(), torch.device("cuda"))
        assert torch.get_float32_matmul_precision() == "highest"  # Inductor reads it
        assert not torch.backends.cudnn.allow_tf32
    finally:
        torch.backends.fp32_precision, torch.backends.cudnn.allow_tf32 = "none", True


class PlainModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(67, 32), nn.Linear(32, 32), nn.Linear(32, 67))

    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(self.layers(input_ids).mT, labels)}


def test_plain_module_with_quantized_weights_and_state_resumes(tmp_path):
    adamw = OptimizerConfig(partial(AdamW, lr=1e-2, state_bits=8))
    precision = PrecisionConfig("mxfp8", master_weights=False)
    recipe = replace(build_recipe(), optimizer=adamw, precision=precision)
    batches, saving = make_batches(6), {"save_strategy": "steps", "save_steps": 2}
    trainer = build_trainer(tmp_path, PlainModel(), recipe, batches, **saving)
    step = check_training(trainer, PlainModel(), recipe, batches, rtol=0, atol=0)
    resumed = build_trainer(tmp_path, PlainModel(), recipe, batches)
    resumed.train(str(tmp_path / "checkpoint-2"))
    resumed.save_model(tmp_path)
    assert_equal(load_file(tmp_path / "model.safetensors"), copy_weights(step.model))


@pytest.mark.parametrize(
    "setting",
    [
        {"learning_rate": 1e-3},
        {"optim": "adafactor"},
        {"weight_decay": 0.1},
        {"lr_scheduler_type": "cosine"},
        {"warmup_steps": 5},
        {"max_grad_norm": 0.3},
        {"max_grad_norm": 0},
        {"bf16": True},
        {"fp16": True},
        {"bf16_full_eval": True},
        {"ddp_static_graph": True},
        {"use_liger_kernel": True},
        {"torch_compile": True},
    ],
    ids=str,
)
def test_conflicting_setting_is_refused_by_name(tmp_path, setting):
    ((name, value),) = setting.items()
    with pytest.raises(ValueError, match=f"- {name}={value!r}: "):
        build_trainer(tmp_path, nn.Identity(), build_recipe(), [], **setting)


def test_agreeing_settings_are_accepted_and_the_arguments_are_not_modified(tmp_path):
    arguments = TrainingArguments(tmp_path, use_cpu=True, bf16=True, max_grad_norm=0.5)
    translated = build_trainer_kwargs(None, build_recipe(precision="fp8"), arguments)["args"]
    assert (arguments.mixed_precision, arguments.max_grad_norm) == ("bf16", 0.5)
    assert (translated.mixed_precision, translated.max_grad_norm) == ("no", 0)


def test_data_parallel_on_several_gpus_is_refused(tmp_path):
    arguments = TrainingArguments(tmp_path, use_cpu=True)
    arguments._n_gpu = 2
    with pytest.raises(ValueError, match=r"nn\.DataParallel.*torchrun"):
        build_trainer_kwargs(None, build_recipe(), arguments)


@pytest.mark.parametrize(
    "field",
    [
        {"parallelism": FSDP2Config()},
        {"pipeline": PipelineConfig(2)},
        {"step": print},
        {"cuda_graph": True},
        {"switches": Switches(set_to_none=False)},
    ],
    ids=lambda field: next(iter(field)),
)
def test_unsupported_recipe_field_is_refused_by_name(tmp_path, field):
    with pytest.raises(ValueError, match=rf"Recipe\.{next(iter(field))}.* incompatible"):
        build_trainer(tmp_path, None, build_recipe(**field), [])


def test_bypassing_the_step_is_an_error(tmp_path):
    class CustomStepTrainer(Trainer):
        def training_step(self, model, inputs, num_items_in_batch):
            return model(**inputs).loss.detach()

    batches = make_batches(2)
    trainer = build_trainer(tmp_path, build_model(), build_recipe(), batches, CustomStepTrainer)
    with pytest.raises(ValueError, match="does not call compute_loss"):
        trainer.train()
    kwargs = build_trainer_kwargs(build_model(), build_recipe(), TrainingArguments(tmp_path))
    with pytest.raises(RuntimeError, match="recipe has not been applied"):
        Trainer(**kwargs | {"callbacks": []}, train_dataset=split_rows(batches)).train()


def test_applied_recipe_warns_in_a_plain_trainer(tmp_path, recwarn):
    step, batches = apply_recipe(build_model(), build_recipe(precision="bf16")), make_batches(2)
    step(*batches)
    assert not [warning for warning in recwarn if "outside" in str(warning.message)]
    trainer = Trainer(
        step.model,
        TrainingArguments(tmp_path, **TRAINER_SETTINGS),
        train_dataset=split_rows(batches),
        optimizers=(step.optimizer, step.scheduler),
    )
    with pytest.warns(RuntimeWarning, match="precision bf16.*build_trainer_kwargs"):
        trainer.train()


def test_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "nexus.integrations.transformers._arguments", raising=False)
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[trainer\]"'):
        build_trainer_kwargs(None, build_recipe(), None)


def train_on_rank(directory, checkpoint, precision="fp32"):
    ranks = {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": 2}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (ranks | {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}).items():
            patch.setenv(name, str(value))
        recipe = build_recipe("schedule_free", precision, parallelism=DDPConfig())
        saving = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps"}
        trainer = build_trainer(directory, build_model(), recipe, make_batches(20), **saving)
        trainer.train(checkpoint)
    weights = copy_weights(trainer.model)
    return get_logged(trainer), {name: weight.tolist() for name, weight in weights.items()}


@pytest.mark.slow
def test_two_ranks_match_one_process_and_resume(ranks, tmp_path):
    (losses, weights), (_, other_weights) = ranks.run(2, train_on_rank, tmp_path, None)
    recipe = build_recipe("schedule_free")
    step, expected = train_reference(build_model(), recipe, make_batches(20), accumulation=4)
    assert losses == pytest.approx(expected, rel=1e-5)
    assert weights == other_weights
    tensors = {name: torch.tensor(weight) for name, weight in weights.items()}
    assert_close(tensors, copy_weights(step.model), rtol=0, atol=1e-4)
    resumed = ranks.run(2, train_on_rank, tmp_path, str(tmp_path / "checkpoint-3"))
    assert [result[1] for result in resumed] == [weights, weights]
    first, second = ranks.run(2, train_on_rank, tmp_path / "fp8", None, "fp8-weights")
    assert first == second
