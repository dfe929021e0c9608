"""A recipe inside TRL's trainers, which have their own losses, defaults and PEFT wrapping."""

from dataclasses import replace
from functools import partial

import pytest
import transformers
from torch.testing import assert_close

from nexus.integrations.transformers import build_trainer_kwargs
from nexus.training import CompileConfig, export_model
from nexus.training.mixed_precision import FP8Linear, PrecisionConfig
from tests.support.export_models import assert_equal, copy_weights
from tests.support.graph_counter import GraphCounter
from tests.support.hosts import (
    TRAINER_SETTINGS,
    build_model,
    build_recipe,
    get_logged,
    make_batches,
    split_rows,
    train_reference,
)

pytestmark = pytest.mark.slow  # importing TRL takes seconds


@pytest.fixture(autouse=True)
def _disable_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL reads this one at each call


def build_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(67)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w1")


def build_sft_trainer(directory, model, recipe, batches, peft_config=None, **settings):
    import datasets
    import trl

    rows = [{key: value.tolist() for key, value in row.items()} for row in split_rows(batches)]
    dataset = datasets.Dataset.from_list(rows)
    arguments = trl.SFTConfig(directory, **TRAINER_SETTINGS | settings, pad_to_multiple_of=None)
    return trl.SFTTrainer(
        **build_trainer_kwargs(model, recipe, arguments),
        train_dataset=dataset,
        eval_dataset=dataset.select(range(2)),
        processing_class=build_tokenizer(),
        peft_config=peft_config,
    )


@pytest.mark.parametrize(
    ("optimizer", "precision", "tolerance"),
    [("sophia", "fp32", 1e-5), ("schedule_free", "fp16", 1e-3), ("muon", "bf16", 1e-2)],
)
def test_sft_trainer_matches_apply_recipe(tmp_path, optimizer, precision, tolerance):
    recipe, batches = build_recipe(optimizer, precision), make_batches()
    trainer = build_sft_trainer(tmp_path, build_model(), recipe, batches, bf16=False)
    trainer.train()
    step, losses = train_reference(build_model(), recipe, batches)
    assert get_logged(trainer) == pytest.approx(losses, rel=tolerance)
    assert get_logged(trainer, "num_tokens")[-1] == 40 * 2 * 9  # without Sophia's passes
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == pytest.approx(step.evaluate(batches[:1]), rel=tolerance)
    assert "eval_mean_token_accuracy" in metrics


def test_recipe_covers_the_adapters_of_peft_config(tmp_path):
    import peft

    recipe, batches = build_recipe("schedule_free", "fp8-weights"), make_batches(8)
    lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
    build = partial(build_sft_trainer, tmp_path, recipe=recipe, batches=batches, peft_config=lora)
    trainer = build(build_model(), save_strategy="steps", save_steps=3)
    trainer.train()
    trained = {id(p) for group in trainer.optimizer.param_groups for p in group["params"]}
    assert trained == {id(p) for name, p in trainer.model.named_parameters() if "lora_" in name}
    assert any(isinstance(module, FP8Linear) for module in trainer.model.modules())
    assert all(p.any() for name, p in trainer.model.named_parameters() if "lora_B" in name)

    resumed = build(build_model())
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert_equal(copy_weights(resumed.model), copy_weights(trainer.model))
    export_model(resumed.recipe_step, tmp_path / "merged")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")


def test_sft_trainer_runs_the_compiled_model(tmp_path):
    recipe, batches = build_recipe(compile=CompileConfig()), make_batches(4)
    trainer = build_sft_trainer(tmp_path, build_model(), recipe, batches, bf16=False)
    with GraphCounter() as counter:
        trainer.train()
    losses = train_reference(build_model(), build_recipe(), batches)[1]
    assert get_logged(trainer) == pytest.approx(losses, rel=1e-4)
    assert counter.count


def test_default_bf16_and_a_converted_head_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="SFTConfig has bf16=True by default"):
        build_sft_trainer(tmp_path, build_model(), build_recipe(), make_batches(2))
    recipe = build_recipe(precision="fp8")
    recipe = replace(recipe, precision=PrecisionConfig("fp8", convert_head=True))
    with pytest.raises(ValueError, match="convert_head=True"):
        build_sft_trainer(tmp_path, build_model(), recipe, make_batches(2)).train()


def test_dpo_trainer_matches_its_own_loop(tmp_path):
    import datasets
    import trl

    rows = [{"prompt": f"w{i} w3", "chosen": " w4 w5", "rejected": f" w{i}"} for i in range(8, 20)]
    arguments = partial(trl.DPOConfig, tmp_path, **TRAINER_SETTINGS, bf16=False)

    def train(**kwargs):
        trainer = trl.DPOTrainer(
            **kwargs,
            ref_model=build_model(),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=build_tokenizer(),
        )
        trainer.train()
        return get_logged(trainer), copy_weights(trainer.model)

    recipe, model = build_recipe(), build_model()
    optimizers = (optimizer := recipe.optimizer(model)), recipe.schedule(optimizer)
    expected = train(model=model, args=arguments(max_grad_norm=0.5), optimizers=optimizers)
    actual = train(**build_trainer_kwargs(build_model(), recipe, arguments()))
    assert_close(actual, expected, rtol=0, atol=1e-4)
