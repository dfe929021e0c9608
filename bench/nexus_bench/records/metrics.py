"""The metric registry: how each metric is measured, read from a record, and displayed.

A metric that a probe stores in its result needs one entry in `METRICS`. It is then available in
claims, in the results table and in results.csv.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Final, Literal

Measure = Literal[
    "memory", "throughput", "communication", "convergence", "time_to_target", "profile"
]


@dataclass(frozen=True)
class MetricSpec:
    """The definition of one metric.

    Args:
        title: The column and axis title.
        measure: The value of the matrix key `measure` that runs the metric's probe.
        unit: The kind of quantity, which selects its display format.
        accessor: Reads the value from the probe's result, and returns None if it is absent. A
            metric that `analysis.metrics` derives from several runs has no accessor.
        higher_is_better: Whether an increase is an improvement.
        is_gated: Whether the regression gate compares it as an exact count.
        is_tabulated: Whether the results table and results.csv show it. If not, only claims do.
        needs_baseline: Whether a claim compares it with another cell's value.
        requirement: What a training run needs in order to record it.
    """

    title: str
    measure: Measure
    unit: Literal["bytes", "flops", "seconds", "fraction", "loss", "steps", "count"]
    accessor: Callable[[Any], float | None] | None = None
    higher_is_better: bool = False
    is_gated: bool = False
    is_tabulated: bool = True
    needs_baseline: bool = True
    requirement: str = ""

    @property
    def is_exact(self) -> bool:
        """Whether it is a deterministic count, which has no confidence interval."""
        return self.measure in ("memory", "communication")

    @property
    def is_timed(self) -> bool:
        """Whether it depends on the speed of the machine."""
        return self.measure == "throughput" or self.unit == "seconds"

    @property
    def needs_training(self) -> bool:
        """Whether it comes from complete training runs, one for each seed."""
        return self.measure in ("convergence", "time_to_target")


def _define_byte_count(title: str, field: str, measure: Measure = "memory") -> MetricSpec:
    return MetricSpec(title, measure, "bytes", attrgetter(field), is_gated=True)


def _define_accuracy(title: str, key: str, requirement: str) -> MetricSpec:
    return MetricSpec(
        title,
        "convergence",
        "fraction",
        lambda training: training.figures.get(key),
        higher_is_better=True,
        requirement=requirement,
    )


def _define_quantization_error(title: str, key: str) -> MetricSpec:
    return MetricSpec(
        title,
        "convergence",
        "fraction",
        lambda training: training.figures.get(key),
        requirement="8- or 4-bit layers in one process, neither compiled nor checkpointed",
    )


# In the order of the columns of the results table.
METRICS: Final[dict[str, MetricSpec]] = {
    "val_loss": MetricSpec("Validation loss", "convergence", "loss", attrgetter("val_loss")),
    "accuracy": _define_accuracy("Accuracy", "accuracy", "a classification task"),
    "token_accuracy": _define_accuracy("Token accuracy", "token_accuracy", "task seq2seq"),
    "first_loss_ratio": MetricSpec(
        "First loss over ln(classes)",
        "convergence",
        "count",
        lambda training: training.first_loss_ratio or None,
        is_tabulated=False,
        needs_baseline=False,
        requirement="a built-in model, which starts untrained, and a cross-entropy loss",
    ),
    "same_weights": MetricSpec(
        "Fraction of seeds with the same final weights", "convergence", "count", is_tabulated=False
    ),
    "seconds_to_target": MetricSpec("Time to target", "time_to_target", "seconds"),
    "steps_to_target": MetricSpec("Steps to target", "time_to_target", "steps"),
    "step_s": MetricSpec("Step time", "throughput", "seconds", attrgetter("step_s")),
    "tokens_per_s": MetricSpec("Tokens per second", "throughput", "count", higher_is_better=True),
    "peak_bytes": _define_byte_count("Peak memory per rank", "peak_bytes"),
    "param_bytes": _define_byte_count("Weights", "param_bytes"),
    # A record stores 0 for `layer_bytes` and `flops` if they were not counted.
    "layer_bytes": MetricSpec(
        "Converted layers", "memory", "bytes", lambda memory: memory.layer_bytes or None
    ),
    "grad_bytes": _define_byte_count("Gradients", "grad_bytes"),
    "optimizer_bytes": _define_byte_count("Optimizer state", "optimizer_bytes"),
    "state_bytes": MetricSpec(
        "All state",
        "memory",
        "bytes",
        lambda memory: memory.param_bytes + memory.grad_bytes + memory.optimizer_bytes,
        is_tabulated=False,
    ),
    "activation_bytes": _define_byte_count("Activations", "activation_bytes"),
    "flops": MetricSpec(
        "FLOPs per step", "memory", "flops", lambda memory: memory.flops or None, is_gated=True
    ),
    # The first is the mean of the other three.
    "quantization_error": _define_quantization_error("Quantization error", "quantization_error"),
    "weight_error": _define_quantization_error("Error in weights", "weight_error"),
    "activation_error": _define_quantization_error("Error in activations", "activation_error"),
    "gradient_error": _define_quantization_error("Error in gradients", "gradient_error"),
    "comm_bytes": _define_byte_count("Sent per step", "comm_bytes", "communication"),
    "cross_node_bytes": _define_byte_count(
        "Sent across nodes", "cross_node_bytes", "communication"
    ),
    "update_s": MetricSpec("Optimizer step", "throughput", "seconds", attrgetter("update_s")),
    "wait_share": MetricSpec(
        "Waiting for data", "throughput", "fraction", attrgetter("wait_share")
    ),
    "eval_s": MetricSpec("One evaluation", "throughput", "seconds", attrgetter("eval_s")),
    "eval_share": MetricSpec(
        "Time in evaluation", "throughput", "fraction", attrgetter("eval_share")
    ),
}

# They are at most 1, and are scored on the same examples as the validation loss.
ACCURACY_METRICS: Final = ("accuracy", "token_accuracy")

# pydantic validates a metric's name against the registry. A type checker cannot evaluate this.
if TYPE_CHECKING:
    Metric = str
else:
    Metric = Literal[tuple(METRICS)]
