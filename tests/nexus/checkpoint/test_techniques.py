"""Every stateful technique resumes, rolls back, reshards and exports."""

import math
import warnings

import pytest

from nexus.training import (
    Checkpoints,
    HealthMonitor,
    Rollback,
    RollbackConfig,
    TrainingState,
    export_state_dict,
)
from nexus.training._utils.dtensor import get_local_tensor
from nexus.training.checkpoint.serialization import copy_to_host
from nexus_bench.harness.training import TrainingRun
from nexus_bench.runner.preparation import get_corpus
from tests.support.jobs import create_small_job

QUANTIZED = "{name: mxfp8, master_weights: false}"
TWO_NODES = "ranks: 4, ranks_per_node: 2"
HYBRID = f"{{name: fsdp2, sharding_strategy: hybrid, {TWO_NODES}}}"
TEACHER = {"teacher": "{name: gpt-tiny, layers: 1, width: 16}"}
LEARNED = "{name: distillation, learnable: true, teacher_steps: 2}"

QUICK = [
    {"precision": "{name: mxfp4, master_weights: false}", "state_bits": 8},
    {"parallelism": "zero++", "precision": "bf16"},
    {"parallelism": "tp", "optimizer": "muon"},
    {"parallelism": "pp", "model": "{name: gpt-tiny, width: 32, tied: true}"},
]
SLOW = [
    *({"precision": format_settings} for format_settings in ("fp8", "mxfp8", "fp4")),
    *(
        {"precision": QUANTIZED, "optimizer": format_settings}
        for format_settings in ("schedule_free", "soap", "prodigy")
    ),
    *(
        {"state_bits": 8, "optimizer": format_settings}
        for format_settings in ("lion", "sophia", "muon", "soap")
    ),
    {"step_in_backward": True},
    {"checkpointing": "all", "precision": "fp4"},
    {**TEACHER, "loss": LEARNED},
    {**TEACHER, "loss": LEARNED, "parallelism": "fsdp2"},
    {"loader": "{workers: 1}"},
    {"parallelism": "fsdp2", "precision": "{name: fp4, master_weights: false}", "state_bits": 8},
    {"parallelism": "fsdp2", "precision": "fp8"},
    {"parallelism": "{name: fsdp2, sharding_strategy: shard_grad_op}"},
    {"optimizer": "soap", "parallelism": HYBRID},
    {"parallelism": f"{{name: zero++, {TWO_NODES}}}"},
    {"parallelism": f"{{name: zero++, {TWO_NODES}, difference_bits: 2}}"},
    {"parallelism": "cp"},
    *({"parallelism": format_settings, "optimizer": "soap"} for format_settings in ("tp", "pp")),
    {"parallelism": "pp", "optimizer": "prodigy"},
    {"parallelism": "{name: fsdp2, ranks: 4, tp: 2}"},
    {"parallelism": "{name: zero++, ranks: 4, cp: 2}"},
]


def build_run(job):
    training = TrainingRun(job, get_corpus(job.settings), lambda fraction: None)
    health = HealthMonitor.of(training.step)
    return training, TrainingState.of(training.step, data=training.batches, health=health), health


def train_and_get_shards(training, state, until):
    for _ in state.steps(until):
        training.run_step()
    return [get_local_tensor(copy_to_host(p)).tolist() for p in training.step.model.parameters()]


def check_resume_and_rollback(job, directory):
    """Return the score at the checkpoint and at the end."""
    training, state, health = build_run(job)
    train_and_get_shards(training, state, 3)
    scores = [training.score()]
    Checkpoints(directory, state).save()
    expected = train_and_get_shards(training, state, 6)
    scores.append(training.score())
    assert health.findings() == []

    # Resume into a new run, and into one that has continued and so holds stale caches.
    for other, other_state, _ in (build_run(job), (training, state, health)):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*saved by")
            Checkpoints(directory, other_state).resume()
        assert train_and_get_shards(other, other_state, 6) == expected

    rollback = Rollback(state, RollbackConfig(every=99))
    if training.rank == 0:
        get_local_tensor(next(training.step.model.parameters())).detach().fill_(math.nan)
    state.step += 1
    assert rollback.undoes(training.run_step().loss)
    assert training.score() == scores[1]
    assert math.isfinite(training.run_step().loss + training.run_step().loss)
    assert "non_finite" in dict(health.findings())
    return scores


def format_settings(settings):
    return " ".join(map(str, settings.values())).replace("name: ", "")


@pytest.mark.parametrize(
    "settings",
    [*QUICK, *(pytest.param(s, marks=pytest.mark.slow) for s in SLOW)],
    ids=format_settings,
)
def test_technique_resumes_rolls_back_reshards_and_exports(ranks, tmp_path, settings):
    job = create_small_job("convergence", batch_size=8, steps=9, **settings)
    if job.settings.ranks == 1:
        at_save, at_end = check_resume_and_rollback(job, tmp_path)
    else:
        at_save, at_end = ranks.run(job.settings.ranks, check_resume_and_rollback, job, tmp_path)[0]

    single_process_job = create_small_job(
        "convergence", batch_size=8, steps=9, **settings | {"parallelism": "single"}
    )
    training, state, _ = build_run(single_process_job)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*saved by")
        Checkpoints(tmp_path, state).resume()
    is_exact = "zero++" not in format_settings(settings) and "precision" not in settings
    tolerance = 1e-5 if is_exact else 1e-3
    assert training.score() == pytest.approx(at_save, rel=tolerance)
    train_and_get_shards(training, state, 6)
    assert training.score() == pytest.approx(at_end, rel=10 * tolerance)

    unwrapped = training.workload.model()
    unwrapped.load_state_dict(export_state_dict(*tmp_path.iterdir()))
