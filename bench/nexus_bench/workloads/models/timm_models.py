"""Loads timm's image classifiers by name, from the Hugging Face hub, or from a directory."""

import json
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from timm.models._hub import load_model_config_from_path, save_config_for_hf
from torch import nn

from nexus.training.export.weights import unwrap_model
from nexus_bench.errors import format_suggestion
from nexus_bench.techniques.models import TimmSpec
from nexus_bench.techniques.tasks import ModelHead
from nexus_bench.workloads.images.preprocessing import Preprocessor
from nexus_bench.workloads.models import fine_tuning

_CONFIG_FILE = "config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def load_model(
    model: TimmSpec, weights: bool, head: ModelHead, **hub_options: Any
) -> tuple[nn.Module, list[str]]:
    """Return the model with `head`, and the names of the parameters that its checkpoint lacks."""
    weights, class_count = weights and model.pretrained, len(head.class_names)
    with fine_tuning.translate_load_errors(f'model "{model.name}"'):
        directory = _find_directory(model, weights, **hub_options)
        # Given `num_classes`, timm would also accept a checkpoint that lacks any other parameter.
        create_module = partial(
            timm.create_model,
            f"local-dir:{directory}" if directory else model.source,
            pretrained=weights,
            num_classes=None if weights else class_count,
        )
        module = fine_tuning.construct_image_model(create_module)
        has_new_classes = weights and not (
            module.num_classes == class_count
            and head.class_names
            in (_get_class_names(module.pretrained_cfg), _list_ids(class_count))
        )
        if has_new_classes:
            module.reset_classifier(class_count)
        if not weights or has_new_classes:
            module.pretrained_cfg["label_names"] = list(head.class_names)
        layers = module.get_classifier()  # a distilled model has two
        layers = layers if isinstance(layers, tuple) else (layers,)
        head_names = [name for name, layer in module.named_modules() if layer in layers]
        missing_keys = [
            key
            for name in (head_names if has_new_classes else ())
            for key, _ in module.get_submodule(name).named_parameters(name)
        ]
        if model.lora_rank:
            module = fine_tuning.apply_lora(module, model, head_names)
    fine_tuning.freeze_parameters(module, model)
    return module.train(), missing_keys


def load_preprocessor(model: TimmSpec) -> Preprocessor:
    """Return timm's evaluation transform, at the size that the model was trained on."""
    config = timm.data.resolve_data_config(pretrained_cfg=_load_config(model))
    versions = [metadata.version(package) for package in ("timm", "torchvision")]
    transform = timm.data.create_transform(**config)
    return Preprocessor(transform, config["input_size"][0], [config, versions])


def load_class_names(model: TimmSpec) -> tuple[str, ...]:
    """Return the classes of the checkpoint's head by ID, or () if it does not name them."""
    return _get_class_names(_load_config(model)) if model.pretrained else ()


def compute_model_digest(model: TimmSpec) -> str:
    def get_commit() -> str:
        directory = _find_directory(model, weights=False, local_files_only=True)
        return directory.name if directory else ""

    return fine_tuning.hash_model(model, get_commit)


def save_config(module: nn.Module, directory: Path) -> None:
    """Write the file from which timm rebuilds `module`, with its classes and preprocessing."""
    trained: Any = unwrap_model(module)
    directory.mkdir(parents=True, exist_ok=True)
    trained.pretrained_cfg.pop("label_descriptions", None)
    labels = {"label_names": trained.pretrained_cfg.get("label_names")}
    save_config_for_hf(trained, directory / _CONFIG_FILE, labels)


def _load_config(model: TimmSpec) -> dict[str, Any]:
    """Return the model's `pretrained_cfg`, without building it."""
    with fine_tuning.translate_load_errors(f'model "{model.name}"'):
        directory = _find_directory(model, weights=False)
        config: dict[str, Any] = (
            load_model_config_from_path(directory)[0]
            if directory
            else _get_registered_config(model).to_dict()
        )
    return config


def _get_class_names(config: dict[str, Any]) -> tuple[str, ...]:
    names = config.get("label_names")
    return tuple(map(str, names)) if isinstance(names, list) else ()


def _list_ids(class_count: int) -> tuple[str, ...]:
    """Return the class names of a data plug-in, whose labels are taken as the checkpoint's IDs."""
    return tuple(map(str, range(class_count)))


def _get_registered_config(model: TimmSpec) -> Any:
    architecture, _, tag = model.source.partition(".")
    if not timm.is_model(architecture):
        hint = format_suggestion(architecture, timm.list_models())
        raise ValueError(
            f'timm has no architecture "{architecture}", and there is no such directory. '
            + (hint if hint.endswith("?") else "timm.list_models() returns the names")
        )
    if tag and model.source not in (names := timm.list_pretrained(f"{architecture}.*")):
        raise ValueError(f'it has no tag "{tag}". {format_suggestion(model.source, names)}')
    return timm.get_pretrained_cfg(model.source) or timm.models.PretrainedCfg()


def _find_directory(model: TimmSpec, weights: bool, **hub_options: Any) -> Path | None:
    """Return the model's directory or hub snapshot, or None if it needs only timm's registry."""
    if model.path.is_dir():
        directory = model.path
        config = json.loads((directory / _CONFIG_FILE).read_bytes())
    else:
        hub_id = model.source if "/" in model.source else _get_registered_config(model).hf_hub_id
        if hub_id != model.source and not model.pretrained:
            return None
        if not hub_id:
            raise ValueError("the hub has no weights for it. Set `pretrained: false`")
        path = Path(hf_hub_download(hub_id, _CONFIG_FILE, revision=model.revision, **hub_options))
        directory, config = path.parent, json.loads(path.read_bytes())
        for name in _WEIGHT_FILES if weights else ():
            with suppress(EntryNotFoundError):
                hf_hub_download(hub_id, name, revision=directory.name, **hub_options)
                break
    if "architecture" not in config:
        raise ValueError("its config.json is not timm's. For a transformers model, write hf:ID")
    # timm would load any other checkpoint in the directory, which no digest covers.
    if weights and not any((directory / name).is_file() for name in _WEIGHT_FILES):
        raise ValueError(f"it has neither {' nor '.join(_WEIGHT_FILES)}")
    return directory
