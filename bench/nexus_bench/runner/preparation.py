"""Prepares each cell's model and data in a worker, so that the runner does not import torch."""

from dataclasses import replace
from functools import cache

from nexus_bench.errors import RunnerError
from nexus_bench.records.scale import Scale
from nexus_bench.runner.processes.client import call_in_worker, get_fork_server
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.workload_key import WorkloadKey
from nexus_bench.techniques.models import PretrainedSpec
from nexus_bench.workloads.data.types import Corpus, PreparedWorkload


def prepare_workload(settings: Settings) -> PreparedWorkload:
    """Return the prepared model and data of `settings`, or raise InputError if invalid."""
    workload = _prepare_cached(WorkloadKey.from_settings(settings))
    if (
        workload.packed
        and not workload.skip_reason
        and (reason := _get_packing_unsupported_reason(settings))
    ):
        return replace(workload, skip_reason=f"{reason}; set `pack: false` in data")
    return workload


def get_corpus(settings: Settings) -> Corpus:
    return prepare_workload(settings).corpus


def get_input_digests(settings: Settings) -> dict[str, str | None]:
    """Return what identifies the model and data on this machine, such as a hub commit."""
    return {"model": prepare_workload(settings).model_digest, "data": get_corpus(settings).digest}


def require_same_inputs(settings: Settings, expected: dict[str, str | None]) -> None:
    """Raise RunnerError if one of the driver's `expected` digests differs on this node."""
    actual = get_input_digests(settings) if expected else {}
    for name, digest in expected.items():
        if actual[name] != digest:
            raise RunnerError(
                f"its {name} differs from the driver's. For a model from the hub, "
                "set `revision`, and install the same package versions"
            )


def count_tokens_per_step(settings: Settings) -> int:
    tokens = prepare_workload(settings).tokens_per_example
    return settings.tokens_per_step if tokens is None else tokens * settings.batch_size


def count_steps(settings: Settings) -> int:
    """Return the number of whole steps that fit in the length of a run, which may be 0."""
    if settings.tokens:
        return settings.tokens // count_tokens_per_step(settings)
    if settings.epochs:
        example_count = round(settings.epochs * prepare_workload(settings).example_count)
        return example_count // settings.batch_size
    return settings.steps


def measure_scale(settings: Settings) -> Scale:
    """Return the scale of `settings`, with the sizes of its prepared model and data."""
    parameter_count = (
        prepare_workload(settings).parameter_count or settings.model.approximate_parameter_count
    )
    return Scale.from_settings(settings.to_dict(), count_tokens_per_step(settings), parameter_count)


def clear_workload_cache() -> None:
    """Clear the prepared workloads, because files may have changed since an earlier command."""
    _prepare_cached.cache_clear()


def preload_model_modules(key: WorkloadKey) -> None:
    """Import the modules that the models of `key` need in the fork server, not in each worker."""
    for model in key.models:
        if isinstance(model, PretrainedSpec):
            get_fork_server().preload(model.preload_modules)


def _get_packing_unsupported_reason(settings: Settings) -> str | None:
    if settings.parallelism.degrees.cp > 1:
        return "context parallelism cannot keep packed examples apart"
    if settings.attention == "flash" and settings.device != "cpu":
        return "flash attention on a GPU takes no mask, which packed examples need"
    return None


@cache
def _prepare_cached(key: WorkloadKey) -> PreparedWorkload:
    if key.is_built_in:
        corpus = key.data.load_corpus(key.task)
        return PreparedWorkload(
            corpus,
            tokens_per_example=key.tokens_per_example,
            example_count=len(corpus.load_examples("train", key.seq_len)),
        )
    preload_model_modules(key)
    workload: PreparedWorkload = call_in_worker(
        "nexus_bench.harness.preflight.prepare:prepare_inputs", key
    )
    return workload
