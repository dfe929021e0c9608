"""Fits the head of a transformers classifier to the classes of the data."""

from typing import Any

from torch import nn

from nexus_bench.techniques.tasks import TASKS, ModelHead

_INITIAL_STD = 0.02  # the default `initializer_range` of transformers


def has_task_head(config: Any, task: str) -> bool:
    """Return whether the checkpoint of `config` was saved with the head for `task`."""
    suffix = TASKS[task].auto_class.removeprefix("AutoModel")
    return any(suffix in name for name in getattr(config, "architectures", None) or ())


def get_class_names(config: Any, task: str) -> tuple[str, ...]:
    """Return the classes of the checkpoint's head for `task` by ID, or () if it has none."""
    if not (TASKS[task].is_classification and has_task_head(config, task)):
        return ()
    return tuple(str(name) for _, name in sorted(config.id2label.items()))


def set_classes(config: Any, head: ModelHead) -> bool:
    """Write the classes of `head` to `config`. Return whether they differ from the checkpoint's."""
    names, saved_names = head.class_names, get_class_names(config, head.task)
    if names == tuple(map(str, range(len(saved_names)))):  # IDs, as a data plug-in gives them
        names = saved_names
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    config.problem_type = "single_label_classification"
    if head.pad_token_id is not None:
        config.get_text_config().pad_token_id = config.pad_token_id = head.pad_token_id
    return names != saved_names


def reset_output_layer(model: Any) -> set[str]:
    """Reinitialize the layer that computes the logits, and return the names of its parameters.

    `from_pretrained` keeps a layer of the right size, even if it was trained for other classes.
    """
    name, layer = _find_output_layer(model)
    nn.init.normal_(layer.weight, std=_INITIAL_STD)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return {key for key, _ in layer.named_parameters(name)}


def list_modules(model: Any, missing_keys: list[str]) -> list[str]:
    """Name the modules of the head, and the backbone's modules that own one of `missing_keys`."""
    head = [
        name
        for name, child in model.named_children()
        if model.base_model not in (model, child) and list(child.parameters())
    ]
    owners = [key.rpartition(".")[0] for key in missing_keys] + [_find_output_layer(model)[0]]
    return head + [name for name in dict.fromkeys(owners) if name.partition(".")[0] not in head]


def _find_output_layer(model: Any) -> tuple[str, nn.Linear]:
    layers = [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == model.config.num_labels
    ]
    return layers[-1]
