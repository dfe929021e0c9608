"""A recipe inside Lightning equals `apply_recipe` on the same batches."""

import importlib
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.testing import assert_close
from torch.utils.data import DataLoader

from nexus.integrations.lightning import RecipeModule
from nexus.training import Objective, SelectiveCheckpointConfig
from nexus.training.distributed import FSDP2Config
from nexus.training.gradient_methods.recompute.api import is_checkpointed
from nexus.training.loop import get_loss_path
from nexus.training.losses._head_interception import MIN_FUSED_CLASSES
from tests.support.export_models import assert_equal, copy_evaluated_weights, copy_weights
from tests.support.hosts import (
    ACCUMULATION,
    build_model,
    build_recipe,
    get_reference_run,
    make_batches,
    parametrize_recipes,
    split_rows,
    train_reference,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:Checkpoint directory"),
]


class LossRecorder(Callback):
    def __init__(self):
        self.losses = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        assert all(parameter.grad is not None for parameter in module.parameters())
        self.losses.append(trainer.callback_metrics["train_loss"].item())


def build_trainer(*callbacks, **settings):
    defaults = {"accelerator": "cpu", "max_epochs": 1, "accumulate_grad_batches": ACCUMULATION}
    defaults |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    has_checkpoints = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return Trainer(
        callbacks=list(callbacks), enable_checkpointing=has_checkpoints, **defaults | settings
    )


def make_loader(batches):
    """Lightning reads a list as several loaders. This one leaves the global generator alone."""
    return DataLoader(batches, batch_size=None, generator=torch.Generator())


def save_each_epoch(directory):
    return ModelCheckpoint(directory, "{epoch}", save_top_k=-1)


@parametrize_recipes(("schedule_free", "fp16"))
def test_matches_apply_recipe_and_resumes(tmp_path, optimizer, precision):
    recipe, batches = build_recipe(optimizer, precision), make_batches(8)
    step, losses = get_reference_run(optimizer, precision)
    module, recorder = RecipeModule(build_model(), recipe), LossRecorder()
    trainer = build_trainer(recorder, save_each_epoch(tmp_path), max_epochs=5)
    trainer.fit(module, make_loader(batches))
    assert len(losses) == trainer.global_step == 20
    assert recorder.losses == losses
    assert_equal(copy_weights(module.model), copy_weights(step.model))

    resumed = RecipeModule(build_model(), recipe)
    build_trainer(max_epochs=5).fit(
        resumed, make_loader(batches), ckpt_path=tmp_path / "epoch=3.ckpt"
    )
    assert_equal(copy_weights(resumed.model), copy_weights(step.model))
    assert resumed.recipe_step.scaler.state_dict() == step.scaler.state_dict()

    saved = torch.load(tmp_path / "epoch=4.ckpt", weights_only=True)["state_dict"]
    saved = {name.removeprefix("model."): weight for name, weight in saved.items()}
    assert_equal(saved, copy_evaluated_weights(step))
    (metrics,) = trainer.validate(module, make_loader(batches[:2]), verbose=False)
    assert metrics["val_loss"] == pytest.approx(step.evaluate(batches[:2]), rel=1e-5)


def test_resumes_with_dropout_shuffling_and_validation(tmp_path):
    recipe, batches = build_recipe("schedule_free"), make_batches(3)

    def fit(*callbacks, **options):
        module = RecipeModule(build_model(attention_dropout=0.5), recipe)
        loader = DataLoader(split_rows(batches), 2, shuffle=True)
        trainer = build_trainer(*callbacks, max_epochs=2)
        trainer.fit(module, loader, make_loader(batches[:1]), **options)
        return trainer, module

    trainer, module = fit(checkpoint := save_each_epoch(tmp_path))
    resumed = fit(ckpt_path=tmp_path / "epoch=0.ckpt")[1]
    assert_equal(copy_weights(resumed.model), copy_weights(module.model))

    # An earlier checkpoint is evaluated as it is, and not averaged with the latest iterate.
    path = checkpoint.format_checkpoint_name({"epoch": 0})
    (loaded,) = trainer.test(module, make_loader(batches), ckpt_path=path, verbose=False)
    fresh = RecipeModule.load_from_checkpoint(path, model=build_model(), recipe=recipe)
    assert [loaded] == build_trainer().test(fresh, make_loader(batches), verbose=False)


@pytest.mark.parametrize(
    ("precision", "trained_dtype", "frozen_dtype"),
    [
        ("fp32", torch.float32, torch.float32),
        ("bf16", torch.float32, torch.bfloat16),
        ("bf16-weights", torch.bfloat16, torch.bfloat16),
    ],
)
def test_model_loaded_in_bf16_gets_master_weights(precision, trained_dtype, frozen_dtype):
    trained, frozen = torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2).requires_grad_(False)
    model = torch.nn.Sequential(trained, frozen).bfloat16()
    RecipeModule(model, build_recipe(precision=precision))
    assert trained.weight.dtype == trained.running_mean.dtype == trained_dtype
    assert frozen.weight.dtype == frozen_dtype


def test_only_a_new_trainer_restarts_the_schedule():
    module, loader = RecipeModule(build_model(), build_recipe()), make_loader(make_batches(1))
    for trainer in build_trainer(), build_trainer():
        trainer.fit(module, loader)
        assert module.recipe_step.scheduler.last_epoch == 1
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader)
    assert module.recipe_step.scheduler.last_epoch == 2


def test_validation_keeps_the_average_after_a_save_and_restores_modes_after_an_error():
    class SaveAndFail(Callback):
        def on_validation_batch_start(self, trainer, module, *_):
            saved = module.state_dict()
            assert_equal(copy_weights(module), saved)
            raise ZeroDivisionError

    module = RecipeModule(build_model(), build_recipe("schedule_free", schedule=None))
    trainer, batches = build_trainer(SaveAndFail(), num_sanity_val_steps=0), make_batches(4)
    with torch.enable_grad():  # so that a failure does not affect other tests
        with pytest.raises(ZeroDivisionError):
            trainer.fit(module, make_loader(batches), make_loader(batches))
        assert torch.is_grad_enabled()
    assert module.recipe_step.optimizer.param_groups[0]["train_mode"]


def test_objective_fused_loss_checkpointing_and_logged_learning_rate(tmp_path):
    def compute_loss(model, batch):
        return F.cross_entropy(model(batch["input_ids"]).logits.flatten(0, 1), batch["targets"])

    batches = [
        {"input_ids": batch["input_ids"], "targets": batch["input_ids"].flatten()}
        for batch in make_batches(5)
    ]
    objective = Objective(compute_loss, lambda batch: len(batch["targets"]))
    recipe = build_recipe(checkpointing=SelectiveCheckpointConfig(policy="all"))
    module = RecipeModule(build_model(), recipe, objective)
    monitor, logger = LearningRateMonitor(), CSVLogger(tmp_path)
    settings = {"logger": logger, "log_every_n_steps": 1, "gradient_clip_val": 0.5}
    build_trainer(monitor, **settings).fit(module, make_loader(batches))
    step = train_reference(build_model(), recipe, batches, objective=objective)[0]
    assert_equal(copy_weights(module.model), copy_weights(step.model))
    assert is_checkpointed(module.model)
    assert sorted(set(next(iter(monitor.lrs.values())))) == [0, 0.005, 0.01]

    module = RecipeModule(build_model(vocab_size=MIN_FUSED_CLASSES), build_recipe())
    build_trainer().fit(module, make_loader(make_batches(1)))
    assert get_loss_path(module.model).startswith("fused")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "bf16-mixed"}, "precision='bf16-mixed': Recipe.precision"),
        ({"gradient_clip_val": 1.0}, "gradient_clip_val=1.0: Recipe.max_grad_norm"),
        ({"gradient_clip_val": 0.5, "gradient_clip_algorithm": "value"}, "gradient_clip_val"),
    ],
)
def test_conflicting_setting_is_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        build_trainer(**settings).fit(
            RecipeModule(build_model(), build_recipe()), make_loader(make_batches(1))
        )


def test_sharding_and_bypassing_the_step_are_refused():
    class CustomStepModule(RecipeModule):
        def training_step(self, batch, batch_idx):
            return self.model(**batch).loss

    with pytest.raises(ValueError, match=r"Recipe\.parallelism=FSDP2Config"):
        RecipeModule(build_model(), build_recipe(parallelism=FSDP2Config()))
    with pytest.raises(RuntimeError, match="overridden training_step"):
        build_trainer().fit(
            CustomStepModule(build_model(), build_recipe()), make_loader(make_batches(1))
        )


def test_missing_extra_names_its_install_command(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("nexus.integrations.lightning")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[lightning\]"'):
        importlib.import_module("nexus.integrations.lightning")


def fit_on_rank(directory, checkpoint, precision="fp32"):
    def build_ddp_trainer(*callbacks, **options):
        strategy = DDPStrategy(cluster_environment=TorchElasticEnvironment(), **options)
        settings = {"devices": 2, "max_epochs": 2, "use_distributed_sampler": False}
        return build_trainer(*callbacks, strategy=strategy, **settings)

    ranks = {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": 2}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ranks.items():
            patch.setenv(name, str(value))
        module = RecipeModule(build_model(), build_recipe("schedule_free", precision))
        batches, recorder = make_batches(12)[dist.get_rank() :: 2], LossRecorder()
        with pytest.raises(ValueError, match=r"DDPStrategy\(static_graph"):
            build_ddp_trainer(static_graph=True).fit(module, make_loader(batches))
        trainer = build_ddp_trainer(recorder, save_each_epoch(directory), bucket_cap_mb=1)
        trainer.fit(module, make_loader(batches), make_loader(batches[:1]), ckpt_path=checkpoint)
    weights = {name: weight.tolist() for name, weight in copy_weights(module.model).items()}
    return recorder.losses, trainer.callback_metrics["val_loss"].item(), weights


@pytest.mark.slow
def test_two_ranks_match_one_process_and_resume(ranks, tmp_path):
    (losses, val_loss, weights), other = ranks.run(2, fit_on_rank, tmp_path, None)
    recipe, batches = build_recipe("schedule_free"), make_batches(12)
    step, expected = train_reference(build_model(), recipe, batches * 2, accumulation=4)
    assert losses == pytest.approx(expected, rel=1e-5)
    assert val_loss == pytest.approx(step.evaluate(batches[:2]), rel=1e-5)
    assert weights == other[2]
    tensors = {name: torch.tensor(weight) for name, weight in weights.items()}
    assert_close(tensors, copy_weights(step.model), rtol=0, atol=1e-4)
    resumed = ranks.run(2, fit_on_rank, tmp_path, tmp_path / "epoch=0.ckpt")
    assert [result[2] for result in resumed] == [weights, weights]
    first, second = ranks.run(2, fit_on_rank, tmp_path / "fp8", None, "fp8-weights")
    assert first == second
