"""The label convention of Hugging Face's dict batches.

A causal language model takes `labels` unshifted: the label at position i scores the logits at
position i - 1. `shift_labels`, and the labels of any other model, are aligned with the logits.
"""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from nexus.training._utils.constants import IGNORE

LABEL_KEYS = ("shift_labels", "labels", "start_positions")  # in order of precedence

# Decoder-only heads of these model types can generate, but take labels that are already shifted.
_ALIGNED_LABEL_MODEL_TYPES = frozenset(
    {"bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp"}
    | {"pegasus", "plbart", "prophetnet", "trocr", "whisper", "cpmant", "flaubert", "xlm", "xlnet"}
)


def shift_causal_labels(labels: Tensor) -> Tensor:
    """Return the target of each position: the next label, and IGNORE at the last position."""
    return F.pad(labels[..., 1:], (0, 1), value=IGNORE)


def is_causal_lm(model: nn.Module) -> bool:
    """Return whether the outermost transformers model within `model` shifts its labels."""
    for module in model.modules():
        if can_generate := getattr(module, "can_generate", None):
            config = module.config
            if getattr(config, "model_type", None) in _ALIGNED_LABEL_MODEL_TYPES:
                return False
            return can_generate() and not getattr(config, "is_encoder_decoder", False)
    return False


def get_targets(batch: Mapping[str, Any], model: nn.Module | None) -> Tensor:
    """Return the labels of `batch`, aligned with the logits of `model`."""
    key = next((key for key in LABEL_KEYS if isinstance(batch.get(key), Tensor)), None)
    if key is None:
        raise ValueError(
            f"the batch has no tensor named labels or shift_labels; its keys are {list(batch)}. "
            "For a causal language model, set labels to input_ids, with -100 at the padding. For "
            "other batches, pass Objective(loss, count)."
        )
    labels: Tensor = batch[key]
    if key != "labels" or model is None or not is_causal_lm(model):
        return labels
    return shift_causal_labels(F.pad(labels, (_count_virtual_tokens(model), 0), value=IGNORE))


def get_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `batch` that the logits depend on."""
    excluded = ("labels", "shift_labels", "num_items_in_batch")
    return {key: value for key, value in batch.items() if key not in excluded}


def unwrap_single_input(inputs: dict[str, Any]) -> Any:
    """Return the only value of `inputs` as a positional argument, or else `inputs` as keywords."""
    return next(iter(inputs.values())) if len(inputs) == 1 else inputs


def _count_virtual_tokens(model: nn.Module) -> int:
    """Count the tokens that PEFT's prompt tuning prepends, with which the first label is scored."""
    config = getattr(getattr(model, "module", model), "active_peft_config", None)
    if config is None or not config.is_prompt_learning or config.peft_type == "PREFIX_TUNING":
        return 0
    return int(config.num_virtual_tokens)
