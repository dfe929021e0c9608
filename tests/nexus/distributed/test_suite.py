"""The suite's model-parallel matrix entries: measurements, skip reasons and estimates."""

import pytest

from nexus.training.distributed import build_mesh
from nexus_bench.harness.estimation.trace import estimate_job
from nexus_bench.runner.provenance import get_corpus
from nexus_bench.spec.compatibility import get_skip_reason
from tests.support.cli import read_csv, run_cli, write_matrix
from tests.support.jobs import create_small_job, measure_on_ranks

slow = pytest.mark.slow


def measure_final_loss(ranks, parallelism):
    job = create_small_job(
        "convergence", parallelism=parallelism, accumulation=2, seq_len=15, steps=3
    )
    return measure_on_ranks(ranks, job).convergence.val_loss


@pytest.mark.parametrize(
    "parallelism", ["cp", "tp", "pp", pytest.param("{name: fsdp2, ranks: 4, tp: 2}", marks=slow)]
)
def test_a_cell_trains_on_the_same_data(ranks, parallelism):
    assert measure_final_loss(ranks, parallelism) == pytest.approx(
        measure_final_loss(ranks, "single"), rel=1e-5
    )


def _get_data_rank(cp, tp):
    return build_mesh("cpu", cp=cp, tp=tp).data_rank


@pytest.mark.parametrize(("cp", "tp"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_suite_and_mesh_compute_the_same_data_rank(ranks, cp, tp):
    job = create_small_job("memory", parallelism=f"{{name: fsdp2, ranks: 4, cp: {cp}, tp: {tp}}}")
    expected = [job.settings.parallelism.get_data_rank(rank) for rank in range(4)]
    assert ranks.run(4, _get_data_rank, cp, tp) == expected


def test_activation_memory_is_inversely_proportional_to_cp_degree(ranks):
    def measure_activation_bytes(parallelism):
        job = create_small_job("memory", parallelism=parallelism, seq_len=128, batch_size=2)
        return measure_on_ranks(ranks, job).memory.activation_bytes

    single_process = measure_activation_bytes("single")
    for count in (2, 4):
        assert measure_activation_bytes(f"{{name: cp, ranks: {count}}}") == pytest.approx(
            single_process / count, rel=0.1
        )


def test_1f1b_holds_fewer_micro_batches_than_gpipe(ranks):
    jobs = [
        create_small_job("memory", parallelism=f"{{name: pp, schedule: {name}}}", batch_size=8)
        for name in ("gpipe", "1f1b")
    ]
    gpipe, one_f_one_b = (measure_on_ranks(ranks, job).memory.activation_bytes for job in jobs)
    assert 0 < one_f_one_b <= gpipe * 2 / 8


@pytest.mark.parametrize(
    "parallelism",
    ["cp", "pp", pytest.param("tp", marks=slow), "{name: fsdp2, ranks: 4, cp: 2, tp: 2}"],
)
def test_estimated_communication_matches_real_ranks(ranks, parallelism):
    job = create_small_job("communication", parallelism=parallelism)
    traced = estimate_job(job, get_corpus(job.settings), lambda _: None).communication
    assert traced.comm_bytes == pytest.approx(
        measure_on_ranks(ranks, job).communication.comm_bytes, rel=1e-3
    )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"parallelism": "{name: tp, ranks: 4}"}, "on 4 ranks cannot divide 2 heads"),
        ({"parallelism": "{name: pp, ranks: 3}"}, "3 stages needs as many layers, and there are 2"),
        ({"parallelism": "{name: ddp, ranks: 65}", "batch_size": 65}, "nexus-bench estimate"),
        ({"parallelism": "{name: ddp, ranks: 65}", "batch_size": 65, "estimate": True}, None),
        ({"parallelism": "cp", "compile": "default", "checkpointing": "auto"}, "one graph"),
        ({"parallelism": "cp", "attention": "math"}, "always uses the fused"),
        ({"parallelism": "{name: fsdp2, cp: 2}", "checkpointing": "auto"}, None),
        ({"parallelism": "pp", "optimizer": "{name: sophia, estimator: hutchinson}"}, "second"),
        ({"parallelism": "{name: cp, ranks: 4}", "batch_size": 1}, None),
    ],
)
def test_unsupported_settings_have_a_skip_reason(settings, reason):
    actual = get_skip_reason(create_small_job("memory", **settings).settings, ())
    assert reason in actual if reason else actual is None


MODEL_SOURCE = """
from torch import nn

def bigram(vocab_size):
    return nn.Sequential(nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size))
"""


@slow
def test_custom_model_that_cannot_be_parallelized_is_skipped(tmp_path):
    (tmp_path / "mine.py").write_text(MODEL_SOURCE)
    text = """
        matrix: {model: 'mine.py:bigram', parallelism: [single, cp, tp]}
        measure: memory
        seeds: 1
    """
    result = run_cli("run", write_matrix(tmp_path, text), "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    _, context, tensor = read_csv(tmp_path / "out/results.csv")
    assert (context["status"], tensor["status"]) == ("skipped", "skipped")
    assert "`positions`" in context["reason"]
    assert "nothing to split" in tensor["reason"]
