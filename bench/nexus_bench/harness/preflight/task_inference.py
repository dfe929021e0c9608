"""Infers the task of an `hf:` model from its config, without loading weights."""

from nexus_bench.techniques.data import DataSpec
from nexus_bench.techniques.models import HuggingFaceSpec, ModelSpec
from nexus_bench.techniques.tasks import DEFAULT_TASK, TASKS
from nexus_bench.workloads.models.classification_head import has_task_head


def infer_task(model: ModelSpec, data: DataSpec) -> str:
    """Return the task of the checkpoint's own head, or else the first that suits the architecture.

    Only tasks that `data` supports count. If none does, it is the default, whose checks say why.
    """
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    from nexus_bench.workloads.models import huggingface

    assert isinstance(model, HuggingFaceSpec)
    config = huggingface.load_config(model)
    # transformers has a causal class for BERT too, which is causal only with `is_decoder`.
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not (
        getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    )
    tasks = [
        task
        for task in huggingface.list_supported_tasks(config)
        if model.supports_task(task)
        and data.supports_task(task)
        and not (is_encoder and TASKS[task].example_kind == "sequence")
    ]
    return max(tasks, key=lambda task: has_task_head(config, task), default=DEFAULT_TASK)
