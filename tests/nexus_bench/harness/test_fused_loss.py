"""The fused loss in the suite's records, probes and estimates."""

import pytest

from tests.support.jobs import (
    create_small_job,
    estimate_in_process,
    measure_in_process,
    measure_on_ranks,
)

MODEL = "{name: gpt-tiny, layers: 2, width: 32, vocab_size: 4096}"


def test_record_names_the_loss_and_the_probes_see_it():
    jobs = [create_small_job("memory", model=MODEL, fused_loss=f) for f in ("true", "false")]
    fused, plain = map(measure_in_process, jobs)
    assert fused.code_path["loss"] == "fused"
    assert plain.code_path["loss"] == "plain (fused_loss=False)"
    assert "fused_loss=False" in plain.code
    assert fused.memory.flops == plain.memory.flops
    assert fused.memory.activation_bytes < plain.memory.activation_bytes


@pytest.mark.slow
def test_first_pipeline_stage_records_the_loss_of_the_last(ranks):
    job = create_small_job("convergence", model=MODEL, parallelism="{name: pp, ranks: 2}", steps=1)
    assert measure_on_ranks(ranks, job).code_path["loss"] == "fused"


@pytest.mark.slow
def test_llama_1b_with_a_large_vocabulary_is_estimated_below_28_gb():
    sizes = {"model": "{name: llama-1b, vocab_size: 128256}", "batch_size": 8, "seq_len": 2048}
    job = create_small_job("memory", **sizes, checkpointing="all", precision="bf16", device="cuda")
    outcome = estimate_in_process(job)
    assert outcome.code_path["loss"] == "fused"
    assert outcome.memory.peak_bytes <= 28e9
