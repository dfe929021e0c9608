"""Serializes gathered weights in the format of transformers, of PEFT, or as a plain state dict.

transformers and peft are never imported: a model of theirs implies that they are loaded.
"""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from nexus.training.export.replica import build_replica
from nexus.training.export.staging import WEIGHTS_FILE

ADAPTER_DIRECTORY = "adapter"  # at the top level, `from_pretrained` would apply it a second time


def check_exportable(model: nn.Module) -> None:
    """Raise `ValueError` if `model` cannot be written as plain weights."""
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise ValueError(
                f"state dict entry {name} is a {type(value).__name__}, and safetensors stores only "
                "tensors. Return a tensor from get_extra_state()"
            )
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            "the model was loaded with a quantization_config, so it has no plain weights. "
            "Call its save_pretrained inside step.evaluating()"
        )
    if _is_instance(model, "peft", "PeftModel"):
        config: Any = model.active_peft_config
        if config.is_prompt_learning:
            raise ValueError(
                f"a {type(config).__name__} adapter cannot be merged into plain weights. "
                "Call the model's save_pretrained inside step.evaluating()"
            )
    elif _is_instance(model, "transformers", "PreTrainedModel") and hasattr(model, "peft_config"):
        raise ValueError(
            "adapters that were injected into a transformers model cannot be merged. "
            "Train the PeftModel that peft.get_peft_model returns"
        )


def write_model(model: nn.Module, weights: dict[str, Tensor], directory: Path) -> None:
    """Write `weights`, which may be modified, in the format of `model`, which is not."""
    if _is_instance(model, "peft", "PeftModel"):
        peft_model: Any = build_replica(model, _untie_adapted_weights(weights))
        weights.clear()  # so that upcasting frees each original
        # With "auto", peft would ask the hub whether the base model's vocabulary was resized.
        peft_model.save_pretrained(str(directory / ADAPTER_DIRECTORY), save_embedding_layers=False)
        # In 16 bits, much of an adapter's update is below the resolution of the base weight.
        for parameter in peft_model.parameters():
            if parameter.is_floating_point() and parameter.dtype.itemsize < 4:
                parameter.data = parameter.data.float()
        model = peft_model.merge_and_unload()
        weights = model.state_dict()
    if _is_instance(model, "transformers", "PreTrainedModel"):
        _write_transformers_model(build_replica(model, weights), weights, directory)
    else:
        _write_state_dict(weights, directory)


def _untie_adapted_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy each tied weight that has an adapter, so that merging changes only its own layer."""
    name_counts = Counter(map(id, weights.values()))
    return {
        name: tensor.clone() if name_counts[id(tensor)] > 1 and ".base_layer." in name else tensor
        for name, tensor in weights.items()
    }


def _write_transformers_model(replica: Any, weights: dict[str, Tensor], directory: Path) -> None:
    head = replica.get_output_embeddings()
    for config in (replica.config, replica.config.get_text_config()):
        if hasattr(config, "use_cache"):
            config.use_cache = True  # training turns it off, and generation is slow without it
        if head is not None and getattr(config, "tie_word_embeddings", False):
            embedding = replica.get_input_embeddings()  # merging an adapter can untie them
            config.tie_word_embeddings = head.weight.data_ptr() == embedding.weight.data_ptr()

    if generation_config := getattr(replica, "generation_config", None):
        if generation_config.use_cache is False:
            generation_config.use_cache = True
        # `save_pretrained` rejects flags that published models have and `from_pretrained` accepts,
        # such as a temperature without do_sample.
        replica.generation_config = type(generation_config)()
    replica.save_pretrained(directory, state_dict=weights)
    if generation_config:
        generation_config.to_json_file(directory / "generation_config.json")


def _write_state_dict(weights: dict[str, Tensor], directory: Path) -> None:
    """Write a tied weight under each of its names, as a strict `load_state_dict` expects."""
    from safetensors.torch import save_file  # not at import time, when only torch is required

    distinct: dict[str, Tensor] = {}
    addresses: set[int] = set()
    for name, tensor in weights.items():
        distinct[name] = tensor.clone() if tensor.data_ptr() in addresses else tensor
        addresses.add(tensor.data_ptr())
    save_file(distinct, directory / WEIGHTS_FILE, metadata={"format": "pt"})


def _is_instance(model: nn.Module, package: str, class_name: str) -> bool:
    return package in sys.modules and isinstance(model, getattr(sys.modules[package], class_name))
