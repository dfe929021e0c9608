"""The distill and classify tasks, through the harness and the command line."""

import json
import math
import os
from unittest.mock import patch

import numpy as np
import pytest
import torch

from nexus.training import TrainingStep
from nexus_bench.errors import InputError
from nexus_bench.harness.estimation.trace import estimate_job
from nexus_bench.runner.preparation import get_corpus
from nexus_bench.spec.compatibility import get_skip_reason
from nexus_bench.spec.matrix import load_matrix
from nexus_bench.workloads.data.builtin_images import SHAPES_ENTROPY, generate_shapes
from nexus_bench.workloads.models import teachers
from tests.support.cli import read_csv, run_cli, write_matrix
from tests.support.data_samples import save_tiny_model
from tests.support.jobs import (
    SMALL_PARAMETER_COUNT,
    create_small_job,
    measure_in_process,
    measure_on_ranks,
)

TEACHER = "{name: gpt-tiny, layers: 1, width: 32}"
TEACHER_PARAMETERS = SMALL_PARAMETER_COUNT - (2 * 32 + 4 * 32 * 32 + 3 * 32 * 96)


def create_job(probe, options="", **settings):
    loss = f"{{name: distillation, teacher_steps: 40, teacher_lr: 0.02, {options}}}"
    return create_small_job(probe, **{"teacher": TEACHER, "loss": loss} | settings)


def test_a_built_in_teacher_is_trained_once_for_all_seeds_and_recipes(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXUS_BENCH_CACHE", str(tmp_path))
    with patch.object(teachers, "_train_teacher", wraps=teachers._train_teacher) as train:
        first = measure_in_process(create_job("convergence")).convergence
        other = measure_in_process(
            create_job("convergence", "learnable: true", seed=1, optimizer="lion")
        )
        assert train.call_count == 1
        measure_in_process(create_job("convergence", seq_len=8))
        assert train.call_count == 2
    perplexity = first.figures["teacher_perplexity"]
    assert perplexity == other.convergence.figures["teacher_perplexity"] < 200  # chance is 256
    assert other.convergence.figures["temperature"] != 2
    assert "correlation" in [finding.check for finding in first.findings]


def test_hard_weight_of_one_equals_training_without_teacher():
    alone = measure_in_process(create_small_job("convergence")).convergence
    distilled = measure_in_process(create_job("convergence", "hard_weight: 1")).convergence
    assert distilled.val_loss == pytest.approx(alone.val_loss, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("cache: whole", {"accumulation": 2}),
        ("cache: top_k, top_k: 255", {"parallelism": "fsdp2"}),
        ("shard_teacher: true", {"parallelism": "ddp"}),
        pytest.param("shard_teacher: true", {"parallelism": "fsdp2"}, marks=pytest.mark.slow),
        pytest.param("", {"parallelism": "tp"}, marks=pytest.mark.slow),
        pytest.param("", {"checkpointing": "heavy_ops"}, marks=pytest.mark.slow),
        pytest.param("cache: whole", {"loader": "{workers: 1}"}, marks=pytest.mark.slow),
        pytest.param("cache: whole", {"compile": "default"}, marks=pytest.mark.slow),
    ],
)
def test_caching_and_parallelism_do_not_change_result(ranks, options, settings):
    expected = measure_in_process(create_job("convergence", "learnable: true")).convergence
    other = measure_on_ranks(
        ranks, create_job("convergence", f"learnable: true, {options}", **settings)
    )
    assert other.convergence.val_loss == pytest.approx(expected.val_loss, rel=1e-4)
    assert other.convergence.figures == pytest.approx(expected.figures, rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *({"optimizer": name} for name in ("sophia", "muon", "schedule_free", "soap", "prodigy")),
        *({"precision": name} for name in ("bf16", "fp16", "mxfp8")),
        {"precision": "{name: bf16, master_weights: false}"},
        {"checkpointing": "auto"},
        {"parallelism": "zero++"},
    ],
    ids=str,
)
def test_other_techniques_train_a_student(ranks, settings):
    outcome = measure_on_ranks(
        ranks, create_job("convergence", "learnable: true, cache: top_k", **settings)
    )
    assert outcome.status == "ok"
    assert outcome.convergence.val_loss != outcome.convergence.curve[0].val_loss


def test_only_online_teacher_uses_memory_and_estimates_agree():
    jobs = create_job("memory"), create_job("memory", "cache: top_k", steps=1)
    live, cached = (measure_in_process(memory_job).memory for memory_job in jobs)
    assert live.param_bytes == cached.param_bytes == 4 * SMALL_PARAMETER_COUNT
    logit_bytes = 4 * 6 * 16 * 256
    assert 0 < live.peak_bytes - cached.peak_bytes - 4 * TEACHER_PARAMETERS < 2 * logit_bytes
    assert live.flops > cached.flops
    for memory_job, measured in zip(jobs, (live, cached), strict=True):
        estimated = estimate_job(
            memory_job, get_corpus(memory_job.settings), lambda fraction: None
        ).memory
        assert estimated.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05)


def test_cache_larger_than_free_disk_space_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXUS_BENCH_CACHE", str(tmp_path))
    with patch("shutil.disk_usage") as usage:
        usage.return_value.free = 1000
        with pytest.raises(InputError, match="Use cache: top_k"):
            measure_in_process(create_job("convergence", "cache: whole"))


def test_cache_entries_unused_for_a_month_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXUS_BENCH_CACHE", str(tmp_path))
    cached = create_job("convergence", "cache: top_k", steps=1)
    measure_in_process(cached)
    used = set(tmp_path.glob("*/*/*"))
    old, recent = "0" * 20, f"logits/{'1' * 20}"
    for name in (f"teachers/{old}", f"logits/{old}", recent):
        (tmp_path / name).mkdir()
    (tmp_path / "teachers" / old / "sizes").touch()  # which marks an entry that Nexus wrote
    for entry in set(tmp_path.glob("*/*")) - {tmp_path / recent}:
        os.utime(entry, (0, 0))
    with patch.object(teachers, "_train_teacher", side_effect=AssertionError):
        measure_in_process(cached)
    assert set(tmp_path.glob("*/*/*")) == used
    assert not list(tmp_path.glob(f"*/{old}"))
    assert (tmp_path / recent).exists()


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        ("shard_teacher: true", {}, "needs several ranks"),
        ("", {"teacher": "resnet-tiny"}, "does not predict tokens"),
        ("", {"optimizer": "{name: sophia, estimator: hutchinson}"}, "second derivative"),
    ],
)
def test_unsupported_combinations_are_skipped(options, settings, reason):
    assert reason in get_skip_reason(create_job("memory", options, **settings).settings, ())


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("teacher: gpt-tiny", ("distill", "gpt-tiny", "python-stdlib", "distillation")),
        ("task: distill", ("distill", "gpt-tiny", "python-stdlib", "distillation")),
        ("task: classify", ("classify", "resnet-tiny", "shapes", "cross_entropy")),
        ("model: resnet-tiny", ("classify", "resnet-tiny", "shapes", "cross_entropy")),
    ],
)
def test_one_setting_implies_task_model_data_and_loss(tmp_path, written, expected):
    (tmp_path / "m.yaml").write_text(f"base: {{{written}}}")
    (settings,) = (cell.settings for cell in load_matrix(tmp_path / "m.yaml").cells)
    assert (settings.task, settings.model.name, settings.data.name, settings.loss.name) == expected


def test_report_includes_custom_teacher_metrics(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n\ndef teacher(vocab_size):\n"
        "    return torch.nn.Embedding.from_pretrained(torch.zeros(vocab_size, vocab_size))\n"
    )
    matrix = """\
      teacher: mine.py:teacher
    matrix:
      loss: [cross_entropy, {name: distillation, cache: whole}]
    measure: [convergence]
    seeds: 1
    """
    result = run_cli("run", write_matrix(tmp_path, matrix), "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    alone, distilled = rows = read_csv(tmp_path / "out/results.csv")
    for row in rows:
        assert float(row["perplexity"]) == pytest.approx(math.exp(float(row["val_loss"])), rel=1e-4)
    assert alone["teacher_perplexity"] == ""
    assert float(distilled["teacher_perplexity"]) == pytest.approx(256, rel=1e-4)
    report = (tmp_path / "out/report.md").read_text()
    assert "Correlation with the teacher" in report
    assert "under 0.9" in report
    assert "low teacher correlation" in report


@pytest.mark.slow
def test_hugging_face_models_as_teacher_and_student(tmp_path):
    save_tiny_model(tmp_path / "big")
    classes = json.loads((tmp_path / "big/config.json").read_text())["vocab_size"]
    (tmp_path / "text.txt").write_text(" ".join(f"line {n} of {n % 7}" for n in range(2000)))
    base = {"teacher": "hf:big", "data": "text.txt", "steps": 3, "seq_len": 8, "batch_size": 2}
    students = [{"name": "hf:big", "pretrained": False}, {"layers": 1, "vocab_size": classes + 5}]
    losses = ["distillation", {"name": "distillation", "cache": "top_k"}]
    matrix = {"model": students, "loss": losses}
    (tmp_path / "m.yaml").write_text(
        json.dumps({"base": base, "matrix": matrix, "measure": ["convergence"], "seeds": 1})
    )
    result = run_cli("run", tmp_path / "m.yaml", "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    perplexities = [
        float(row["teacher_perplexity"]) for row in read_csv(tmp_path / "out/results.csv")
    ]
    assert perplexities == pytest.approx([classes] * 4, rel=0.1)  # it has random weights


def test_shapes_dataset_is_deterministic():
    assert generate_shapes().digest == "1689fe1c2f1b9b29"
    assert np.bincount(generate_shapes().train.targets).min() > 700
    assert pytest.approx(0.500, abs=5e-4) == SHAPES_ENTROPY


def create_classify_job(model="", **settings):
    model = f"{{name: resnet-tiny, width: 8, {model}}}"
    data = "{name: shapes, validation_tokens: 128}"
    return create_small_job("convergence", model=model, data=data, **settings)


def test_a_resnet_learns_the_shapes():
    resnet_job = create_classify_job(
        steps=150, batch_size=16, eval_interval=150, optimizer="{lr: 0.01}"
    )
    run = measure_in_process(resnet_job).convergence
    assert run.curve[0].val_loss == pytest.approx(math.log(10), rel=0.05)
    assert SHAPES_ENTROPY < run.val_loss < 2
    assert 0.3 < run.figures["accuracy"] < 1


def test_group_norm_makes_a_resnet_independent_of_the_split(ranks):
    unsplit, split = (
        measure_on_ranks(ranks, create_classify_job("norm: group", steps=2, **settings)).convergence
        for settings in ({}, {"parallelism": "fsdp2", "accumulation": 2})
    )
    assert split.val_loss == pytest.approx(unsplit.val_loss, rel=1e-4)
    assert split.figures == unsplit.figures


def test_batch_norm_is_refreshed_at_schedule_frees_averaged_weights():
    resnet_job = create_classify_job(steps=1, optimizer="schedule_free")
    with patch.object(
        TrainingStep, "evaluate", autospec=True, side_effect=TrainingStep.evaluate
    ) as evaluate:
        measure_in_process(resnet_job)
    step = evaluate.call_args.args[0]
    stem = step.model.stem
    inputs = torch.cat([inputs for inputs, _ in step.running_statistics.batches])
    with step.evaluating():
        mean = stem.convolution(inputs).mean((0, 2, 3))
        torch.testing.assert_close(stem.norm.running_mean, mean, rtol=0, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "{name: bf16, master_weights: false}"},
        {"precision": "bf16", "parallelism": "fsdp2"},
        {"parallelism": "ddp", "optimizer": "schedule_free"},
        {"optimizer": "muon", "checkpointing": "all"},
        {"optimizer": "sophia"},
    ],
    ids=str,
)
def test_other_techniques_train_a_resnet(ranks, settings):
    run = measure_on_ranks(ranks, create_classify_job(steps=3, **settings)).convergence
    assert run.curve[-1].val_loss != run.curve[0].val_loss
    assert math.isfinite(run.curve[-1].val_loss)
