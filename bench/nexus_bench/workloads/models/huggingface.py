"""Loads models from the Hugging Face hub or a directory, without remote code."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoTokenizer
from transformers.utils.hub import cached_file

from nexus_bench.errors import InputError
from nexus_bench.techniques.models import HuggingFaceSpec
from nexus_bench.techniques.tasks import LM_HEAD, TASKS, ModelHead
from nexus_bench.workloads.files.tokenizers import HuggingFaceTokenizer
from nexus_bench.workloads.images.preprocessing import Preprocessor
from nexus_bench.workloads.models import classification_head, fine_tuning


def load_model(
    model: HuggingFaceSpec, weights: bool, head: ModelHead = LM_HEAD, **hub_options: Any
) -> tuple[nn.Module, list[str]]:
    """Return the model, and the names of the parameters that its checkpoint lacks."""
    config = load_config(model, **hub_options)
    check_task(model, config, head.task)
    auto_class = getattr(transformers, TASKS[head.task].auto_class)
    config.get_text_config().use_cache = config.use_cache = False
    has_new_classes = bool(head.class_names) and classification_head.set_classes(config, head)
    missing_keys: list[str] = []
    # Checkpoints are often bf16, but the `precision` setting determines the dtype.
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    with _translate_load_errors(f'model "{model.name}"'):
        if model.pretrained and weights:
            options |= hub_options | {"revision": model.revision, "output_loading_info": True}
            module, loading_info = auto_class.from_pretrained(
                model.source, config=config, ignore_mismatched_sizes=has_new_classes, **options
            )
            missing = {*loading_info["missing_keys"]}
            missing |= {name for name, *_ in loading_info["mismatched_keys"]}
            if has_new_classes:
                missing |= classification_head.reset_output_layer(module)
            missing_keys = sorted(missing)
        elif TASKS[head.task].example_kind == "labeled":
            module = fine_tuning.construct_image_model(
                lambda: auto_class.from_config(config, **options)
            )
        else:
            module = auto_class.from_config(config, **options)
        if model.lora_rank:
            is_classifier = bool(head.class_names)
            trained = (
                classification_head.list_modules(module, missing_keys) if is_classifier else []
            )
            module = fine_tuning.apply_lora(module, model, trained)
    fine_tuning.freeze_parameters(module, model)
    return module.train(), missing_keys


def load_config(model: HuggingFaceSpec, **hub_options: Any) -> Any:
    with _translate_load_errors(f'model "{model.name}"'):
        return AutoConfig.from_pretrained(
            model.source, revision=model.revision, trust_remote_code=False, **hub_options
        )


def list_supported_tasks(config: Any) -> list[str]:
    """Return the tasks for which transformers has a class of this architecture."""
    needs_encoder = {"sequence": False, "pair": False, "source_target": True}
    return [
        task
        for task, spec in TASKS.items()
        if type(config) in getattr(transformers, spec.auto_class)._model_mapping
        and needs_encoder.get(spec.example_kind) in (None, config.is_encoder_decoder)
    ]


def check_task(model: HuggingFaceSpec, config: Any, task: str) -> None:
    """Raise `InputError` if the architecture of `config` has no head for `task`."""
    if task not in (supported := list_supported_tasks(config)):
        tasks = " or ".join(filter(model.supports_task, supported))
        remedy = f" It supports `task`: {tasks}, on data for that task." if tasks else ""
        raise InputError(
            f'model "{model.name}" is a {config.model_type}, not {TASKS[task].model_description}.'
            f"{remedy}"
        )


def compute_model_digest(model: HuggingFaceSpec) -> str:
    def get_commit() -> str:
        config = cached_file(
            model.source, "config.json", revision=model.revision, local_files_only=True
        )
        return Path(str(config)).parent.name

    return fine_tuning.hash_model(model, get_commit)


def load_image_processor(model: HuggingFaceSpec, **hub_options: Any) -> Any:
    with _translate_load_errors(f'the image processor of "{model.name}"'):
        return transformers.AutoImageProcessor.from_pretrained(
            model.source, revision=model.revision, trust_remote_code=False, **hub_options
        )


def load_preprocessor(model: HuggingFaceSpec) -> Preprocessor:
    processor = load_image_processor(model)
    return Preprocessor(
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        getattr(load_config(model), "num_channels", 3),
        [type(processor).__name__, processor.to_json_string(), transformers.__version__],
    )


def load_tokenizer(
    source: str, display_name: str, revision: str | None = None, **hub_options: Any
) -> HuggingFaceTokenizer:
    with _translate_load_errors(f'the tokenizer of "{display_name}"'):
        loaded = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=False, **hub_options
        )
    # If the tokenizer files are missing, transformers returns one with only the special tokens.
    if not hasattr(loaded, "backend_tokenizer") or len(loaded) <= len(loaded.all_special_ids) + 1:
        raise InputError(
            f'"{display_name}" has no tokenizer.json. Set the data option `tokenizer: hf:ID`.'
        )
    return HuggingFaceTokenizer(loaded)


def _translate_load_errors(description: str) -> AbstractContextManager[None]:
    transformers.logging.disable_progress_bar()
    return fine_tuning.translate_load_errors(description)
