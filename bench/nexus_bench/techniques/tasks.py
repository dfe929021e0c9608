"""The task registry. A task defines the training objective and the validation score.

To add a task, write a `Task` subclass under `workloads/tasks` and add an entry to `TASKS`. Models
and datasets declare the example kinds that they support, so they need no change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, Literal, NamedTuple

ExampleKind = Literal[
    "sequence",  # tokens
    "labeled",  # an image, or any other input, with one class label
    "pair",  # two token sequences that belong together
    "labeled_text",  # tokens with one class label
    "source_target",  # an encoder's tokens, and those that a decoder predicts
]


@dataclass(frozen=True)
class TaskSpec:
    """The properties of a task that are known without importing torch.

    Args:
        target: The `Task` subclass, as "module:name".
        example_kind: The kind of example. Only "sequence" supports model parallelism.
        auto_class: The transformers class that loads an `hf:` model.
        model_description: What such a model is, for error messages.
        table_loader: The function that builds the corpus from a table, as "module:name", if the
            task has padded examples. It takes the `data` setting, `seq_len`, the tokenizer, and the
            class names of the checkpoint.
        default_model: The name of the model that is used if the matrix sets none.
        default_data: The name of the default dataset.
        default_loss: The name of the default loss.
        score_name: What the validation loss measures. For "recall", it is 1 minus the recall.
        uses_teacher: Whether the `teacher` setting applies.
        supports_custom_loss: Whether a loss plug-in can replace the task's loss.
    """

    target: str
    example_kind: ExampleKind = "sequence"
    auto_class: str = "AutoModelForCausalLM"
    model_description: str = "a causal language model"
    table_loader: str | None = None
    default_model: str = "gpt-tiny"
    default_data: str = "python-stdlib"
    default_loss: str = "cross_entropy"
    score_name: Literal["cross_entropy", "recall"] = "cross_entropy"
    uses_teacher: bool = False
    supports_custom_loss: bool = True

    @property
    def is_classification(self) -> bool:
        """Whether the target of an example is one class."""
        return self.example_kind in ("labeled", "labeled_text")

    def count_tokens_per_example(self, seq_len: int) -> int:
        """Return what one example counts for in throughput. A labeled example counts as 1."""
        return {"labeled": 1, "pair": 2 * seq_len}.get(self.example_kind, seq_len)


DEFAULT_TASK: Final = "lm"
TASKS: Final = {
    "lm": TaskSpec("nexus_bench.workloads.tasks.base:Task"),
    "classify": TaskSpec(
        "nexus_bench.workloads.tasks.classify:ClassificationTask",
        example_kind="labeled",
        auto_class="AutoModelForImageClassification",
        model_description="an image classifier",
        default_model="resnet-tiny",
        default_data="shapes",
    ),
    "contrastive": TaskSpec(
        "nexus_bench.workloads.tasks.contrastive:ContrastiveTask",
        example_kind="pair",
        default_loss="infonce",
        score_name="recall",
        supports_custom_loss=False,
    ),
    "distill": TaskSpec(
        "nexus_bench.workloads.tasks.distill:DistillationTask",
        default_loss="distillation",
        uses_teacher=True,
        supports_custom_loss=False,
    ),
    "seq2seq": TaskSpec(
        "nexus_bench.workloads.tasks.seq2seq:Seq2SeqTask",
        example_kind="source_target",
        auto_class="AutoModelForSeq2SeqLM",
        model_description="an encoder-decoder for text",
        table_loader="nexus_bench.workloads.tasks.seq2seq:load_table",
    ),
    "classify_text": TaskSpec(
        "nexus_bench.workloads.tasks.classify_text:TextClassificationTask",
        example_kind="labeled_text",
        auto_class="AutoModelForSequenceClassification",
        model_description="a text classifier",
        table_loader="nexus_bench.workloads.tasks.classify_text:load_table",
    ),
}

if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[*TASKS]


class ModelHead(NamedTuple):
    """What the task and the data determine about a model's output layer."""

    task: str = DEFAULT_TASK
    class_names: tuple[str, ...] = ()  # in the order of their IDs, for a classification task
    pad_token_id: int | None = None  # a decoder classifies by the last token that is not padding


LM_HEAD: Final = ModelHead()


def list_tasks(predicate: Callable[[TaskSpec], bool]) -> list[str]:
    """Return the names of the tasks that satisfy `predicate`, in the order of `TASKS`."""
    return [name for name, spec in TASKS.items() if predicate(spec)]
