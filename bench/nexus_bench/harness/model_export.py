"""Saves a run's trained model, with the tokenizer and chat template, or the image preprocessing."""

from contextlib import suppress
from pathlib import Path

from nexus.training import TrainingStep, export_model
from nexus.training._utils.process_group import get_rank
from nexus_bench.errors import InputError
from nexus_bench.harness.preflight.model_inspection import ModelInspector, load_tokenizer
from nexus_bench.spec.workload_key import WorkloadKey
from nexus_bench.techniques.data import PLAIN_TEMPLATE, FilesSpec
from nexus_bench.techniques.models import HuggingFaceSpec, TimmSpec
from nexus_bench.techniques.tasks import TASKS
from nexus_bench.workloads.files.text_reader import open_text
from nexus_bench.workloads.files.tokenizers import HuggingFaceTokenizer

# Renders what `chat_template: plain` does.
PLAIN_JINJA_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_model(step: TrainingStep, inputs: WorkloadKey, directory: Path) -> None:
    """Export the trained model to `directory`. All ranks must call it.

    The weights are written last, so their presence marks a complete export.
    """
    if get_rank() == 0 and not inputs.is_built_in:
        _save_preprocessing(step, inputs, directory)
    export_model(step, directory)


def _save_preprocessing(step: TrainingStep, inputs: WorkloadKey, directory: Path) -> None:
    model = inputs.models[0]
    if isinstance(model, TimmSpec):
        model.import_backend().save_config(step.model, directory)
    elif isinstance(model, HuggingFaceSpec) and TASKS[inputs.task].example_kind == "labeled":
        with suppress(InputError):  # a data plug-in needs no image processor
            processor = model.import_backend().load_image_processor(model, local_files_only=True)
            processor.save_pretrained(directory)
    else:
        _save_tokenizer(inputs, directory)


def _save_tokenizer(inputs: WorkloadKey, directory: Path) -> None:
    inspectors, tokenizer = [ModelInspector(model, inputs) for model in inputs.models], None
    with suppress(InputError):  # a model may lack a tokenizer if its data is tokenized already
        tokenizer = load_tokenizer(inputs.data, inspectors, local_files_only=True)
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return
    template = inputs.data.template if isinstance(inputs.data, FilesSpec) else None
    if template == PLAIN_TEMPLATE:
        tokenizer.wrapped.chat_template = PLAIN_JINJA_TEMPLATE
    elif isinstance(template, Path):
        with open_text(template) as stream:
            tokenizer.wrapped.chat_template = stream.read()
    tokenizer.wrapped.save_pretrained(directory)
