"""ZeRO++'s communication and memory, against hand calculations and Linux interface counters."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nexus.training.distributed.quantized_collectives.codec import ShardCodec, ShardLayout
from nexus.training.mixed_precision import Quantizer
from tests.nexus.distributed import network_link as link
from tests.support.jobs import (
    SMALL_PARAMETER_COUNT,
    create_small_job,
    estimate_in_process,
    measure_on_ranks,
)

VECTOR_ELEMENTS = 5 * 32
MATRIX_ELEMENTS = SMALL_PARAMETER_COUNT - VECTOR_ELEMENTS
BLOCK_ELEMENTS = SMALL_PARAMETER_COUNT - (2 * 256 * 32 + 32)


def make_job(probe, options="", name="zero++", ranks=4, ranks_per_node=2, **settings):
    layout = f"name: {name}, ranks: {ranks}, ranks_per_node: {ranks_per_node}, reduce_dtype: bf16"
    return create_small_job(
        probe, parallelism=f"{{{layout}, {options}}}", precision="bf16", **settings
    )


def compute_encoded_bytes(bits, block=128, scale=2):
    return MATRIX_ELEMENTS * (bits / 8 + scale / block) + 2 * VECTOR_ELEMENTS


@pytest.mark.parametrize(
    ("options", "gathered", "reduced"),
    [
        ("", compute_encoded_bytes(8), compute_encoded_bytes(4)),
        (
            "weight_format: fp8, gradient_bits: 8, block_size: 64",
            compute_encoded_bytes(8, 64, 1),
            compute_encoded_bytes(8, 64),
        ),
        ("difference_bits: 2", compute_encoded_bytes(2), compute_encoded_bytes(4)),
        ("quantize_weights: false", compute_encoded_bytes(16, scale=0), compute_encoded_bytes(4)),
        (
            "quantize_weights: false, quantize_gradients: false, hierarchical_partition: false",
            2 * (SMALL_PARAMETER_COUNT + BLOCK_ELEMENTS),
            2 * SMALL_PARAMETER_COUNT,
        ),
    ],
)
def test_each_of_two_nodes_sends_half_of_the_encoded_model(ranks, options, gathered, reduced):
    sent = measure_on_ranks(ranks, make_job("communication", options)).communication
    scalars = sent.by_collective["all_reduce"].bytes  # the count of tokens, and the norms
    assert sent.cross_node_bytes == (gathered + reduced) / 2 + scalars


def test_at_least_3_8_times_fewer_bytes_than_16_bit_fsdp2(ranks):
    actual, baseline = (
        measure_on_ranks(ranks, make_job("communication", name=name)).communication
        for name in ("zero++", "fsdp2")
    )
    assert baseline.cross_node_bytes >= 3.8 * actual.cross_node_bytes


@pytest.mark.slow
def test_error_feedback_and_weight_copies_count_as_state(ranks):
    without, feedback, copies = (
        measure_on_ranks(ranks, make_job("memory", options)).memory.optimizer_bytes
        for options in ("error_feedback: false", "", "difference_bits: 2")
    )
    assert feedback - without == 2 * SMALL_PARAMETER_COUNT / 4  # bf16, for the peer's shard
    assert copies - feedback == 2 * SMALL_PARAMETER_COUNT / 2  # a 16-bit model on each node


@pytest.mark.slow
def test_difference_bits_send_eight_times_fewer_bytes_on_64_ranks():
    def count_inter_node_bytes(options="", name="zero++"):
        large = make_job("communication", options, name, 64, 8, model="llama-7b", batch_size=64)
        return estimate_in_process(large).communication.cross_node_bytes

    assert count_inter_node_bytes(name="fsdp2") >= 8 * count_inter_node_bytes("difference_bits: 2")


@pytest.mark.slow
def test_collective_counter_matches_network_interface_counters(tmp_path):
    result = link.measure_link(tmp_path, layers=3, width=192, rounds=1)
    for name in ("unquantized", "zero++", "beyond"):
        assert result["counter"][name] <= result["kernel"][name] <= 1.05 * result["counter"][name]
    assert result["kernel"]["fsdp2"] >= result["counter"]["fsdp2"]  # FSDP2 is not overcounted


@given(
    layouts=st.lists(
        st.builds(ShardLayout, st.integers(1, 300), st.booleans()), min_size=1, max_size=5
    ),
    format=st.sampled_from(["int8", "int4", "int2", "e4m3"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    rows=st.integers(1, 3),
)
def test_codec_quantizes_each_shard_independently(layouts, format, dtype, rows):
    quantizer = Quantizer(format, 64, "e8m0" if format == "e4m3" else "bf16")
    codec = ShardCodec(layouts, 64, dtype)
    shards = [(torch.randn(rows, f.size) * 100.0**i).to(dtype) for i, f in enumerate(layouts)]
    decoded = codec.unpack_rows(
        codec.decode(codec.encode(codec.pack_rows(shards), quantizer), quantizer)
    )
    for layout, shard, actual in zip(layouts, shards, decoded, strict=True):
        expected = quantizer.round(shard.float()) if layout.is_quantized else shard
        assert torch.equal(actual.float(), expected.float())
