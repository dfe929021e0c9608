"""Tiny models, and training on them, for the export tests."""

from functools import partial

import torch
import transformers
from torch.testing import assert_close

from nexus.training import (
    OptimizerConfig,
    Recipe,
    SelectiveCheckpointConfig,
    Switches,
    apply_recipe,
)
from nexus.training.mixed_precision import PrecisionConfig, unpacked_state_dict
from nexus.training.optimizers import AdamW, ScheduleFreeAdamW

ADAMW = OptimizerConfig(partial(AdamW, lr=1e-2, compile=False))
SCHEDULE_FREE = OptimizerConfig(partial(ScheduleFreeAdamW, lr=1e-2, compile=False))
QUANTIZED = PrecisionConfig("mxfp8", master_weights=False)
BF16_WEIGHTS = PrecisionConfig("bf16", master_weights=False)
RECIPES = {
    "default": {},
    "quantized": {"precision": QUANTIZED},
    "bf16 weights": {"precision": BF16_WEIGHTS},
    "schedule-free": {"optimizer": SCHEDULE_FREE, "switches": Switches(inference_mode=True)},
    "quantized schedule-free": {"optimizer": SCHEDULE_FREE, "precision": QUANTIZED},
    "checkpointing": {"checkpointing": SelectiveCheckpointConfig(policy="all")},
}


def copy_weights(model):
    return {name: tensor.clone() for name, tensor in unpacked_state_dict(model).items()}


def copy_evaluated_weights(step):
    with step.evaluating():
        return copy_weights(step.model)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def build_model(model_type="llama", lora=None, **options):
    """Return a model of two layers. `lora` holds the options of a LoRA adapter to add."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 64, "vocab_size": 67}
    config = transformers.AutoConfig.for_model(
        model_type, bos_token_id=0, eos_token_id=1, use_cache=False, **sizes | options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if lora is None:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, **lora))


def make_batch(seed):
    tokens = torch.randint(67, (4, 9), generator=torch.Generator().manual_seed(seed))
    return tokens[:, :-1], tokens[:, 1:]


def train_model(model, optimizer=ADAMW, device=None, **recipe_options):
    step = apply_recipe(model, Recipe(optimizer, **recipe_options), device)
    for seed in range(3):
        step([tensor.to(step.device) for tensor in make_batch(seed)])
    return step


def load_model(directory):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


@torch.no_grad()
def compute_loss(model, batch):
    logits = model(batch[0]).logits.flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, batch[1].flatten()).item()
