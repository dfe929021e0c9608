"""Estimates compared with real runs of the same cells."""

import json
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from nexus.training._utils.device_profile import create_cpu_profile, override_device_profile
from nexus_bench.harness._torch import UntraceableError, use_fake_tensors
from nexus_bench.harness.estimation.fake_cuda import emulate_cuda_memory
from nexus_bench.harness.probes.memory_tracker import StorageTracker
from nexus_bench.techniques import REGISTRIES
from tests.support.data_samples import generate_chats, save_tiny_model, write_lines
from tests.support.jobs import create_small_job, estimate_in_process, measure_on_ranks

NODES = "ranks: 4, ranks_per_node: 2"
CONTRASTIVE_SETTINGS = {
    "data": "python-stdlib",
    "model": "{layers: 1, width: 16}",
    "batch_size": 65,
    "seq_len": 8,
}
OPTIMIZERS = [
    *("adamw", "lion", "prodigy", "schedule_free", "muon"),
    *("{name: sophia, hessian_interval: 2}", "{name: soap, precondition_frequency: 2}"),
]
PRECISIONS = [
    *(name for name in REGISTRIES["precision"] if name != "tf32"),
    *(f"{{name: {n}, master_weights: false}}" for n in ("bf16", "fp8", "mxfp8", "fp4", "mxfp4")),
]
PARALLELISMS = [
    *("cp", "tp", "pp", "{name: pp, schedule: gpipe}", "{name: fsdp2, ranks: 3}"),
    *(f"{{name: {name}, {NODES}}}" for name in ("ddp", "fsdp2", "zero++", "cp")),
    *(f"{{name: fsdp2, {NODES}, {split}: 2}}" for split in ("cp", "tp")),
    *(f"{{name: fsdp2, {NODES}, sharding_strategy: {s}}}" for s in ("shard_grad_op", "hybrid")),
]
DEFAULT_CASES = [
    {"precision": "fp16", "optimizer": "prodigy"},
    {"precision": "{name: mxfp8, master_weights: false}", "state_bits": 8},
    {"optimizer": "{name: sophia, hessian_interval: 2}", "checkpointing": "heavy_ops"},
    {"optimizer": "{name: soap, precondition_frequency: 2}", "checkpointing": "auto"},
    {"loss": "siglip", **CONTRASTIVE_SETTINGS},
    {"parallelism": "ddp", "accumulation": 2, "optimizer": "schedule_free"},
    {"parallelism": "{name: fsdp2, ranks: 3}", "optimizer": "lion", "precision": "bf16"},
    {"parallelism": f"{{name: fsdp2, {NODES}}}", "optimizer": "muon"},
    {"parallelism": f"{{name: zero++, {NODES}}}", "precision": "bf16"},
    {"parallelism": "pp"},
]
SLOW_CASES = [
    *({"optimizer": name, "parallelism": p} for name in OPTIMIZERS for p in ("single", "fsdp2")),
    *({"precision": name} for name in PRECISIONS),
    *({"checkpointing": name} for name in REGISTRIES["checkpointing"]),
    *({"parallelism": name} for name in PARALLELISMS),
    *({"loss": name, **CONTRASTIVE_SETTINGS} for name in ("infonce", "vicreg")),
    {"step_in_backward": True},
    {"task": "classify", "model": "resnet-tiny", "data": "shapes"},
]


@pytest.mark.parametrize(
    "settings",
    [*DEFAULT_CASES, *(pytest.param(settings, marks=pytest.mark.slow) for settings in SLOW_CASES)],
    ids=lambda settings: " ".join(map(str, settings.values())),
)
def test_estimate_matches_real_run(ranks, settings):
    memory = measure_on_ranks(ranks, create_small_job("memory", **settings)).memory
    traffic = measure_on_ranks(ranks, create_small_job("communication", **settings)).communication
    estimate = estimate_in_process(create_small_job("memory", **settings))
    assert estimate.basis == "estimated"
    assert estimate.communication == traffic
    exact_fields = {"param_bytes", "grad_bytes", "optimizer_bytes", "flops"}
    assert estimate.memory.model_dump(include=exact_fields) == memory.model_dump(
        include=exact_fields
    )
    assert estimate.memory.activation_bytes == pytest.approx(memory.activation_bytes, rel=0.02)
    assert estimate.memory.peak_bytes == pytest.approx(memory.peak_bytes, rel=0.02)


@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        ("llama", {}, {}),
        pytest.param("llama", {}, {"parallelism": "cp"}, marks=pytest.mark.slow),
        pytest.param("llama", {}, {"data": "chats.jsonl"}, marks=pytest.mark.slow),
        pytest.param("llama", {"lora_rank": 4}, {"parallelism": "fsdp2"}, marks=pytest.mark.slow),
        pytest.param("gpt2", {}, {"precision": "bf16"}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_hugging_face_estimate_matches_real_run(
    ranks, tmp_path, monkeypatch, kind, options, settings
):
    """The sequences are long enough to expose a square mask, which only packed chats need."""
    model_directory = save_tiny_model(tmp_path / "model", kind, num_key_value_heads=1)
    write_lines(tmp_path / "chats.jsonl", generate_chats(200))
    monkeypatch.chdir(tmp_path)
    model = json.dumps({"name": f"hf:{model_directory}", **options})
    test_estimate_matches_real_run(ranks, {"model": model, "seq_len": 128, **settings})


@pytest.mark.parametrize(
    "settings",
    [
        {"parallelism": "{name: cp, ranks: 6, ranks_per_node: 3}", "model": "{layers: 1}"},
        {"parallelism": "{name: ddp, ranks: 5}", "loss": "siglip", **CONTRASTIVE_SETTINGS},
    ],
)
def test_three_traced_ring_steps_match_full_ring(monkeypatch, settings):
    job = create_small_job("memory", **settings)
    shortened = estimate_in_process(job)
    monkeypatch.setattr(
        "nexus_bench.harness.estimation.trace.patch_ring_steps", lambda *_: nullcontext()
    )
    full = estimate_in_process(job)
    assert "send" in full.communication.by_collective
    assert (shortened.memory, shortened.communication) == (full.memory, full.communication)


def test_traced_operator_count_is_independent_of_rank_count():
    """torch copies one chunk per rank, in operators whose names change between versions."""

    def count_operators(ranks):
        job = create_small_job(
            "memory", parallelism=f"{{name: fsdp2, ranks: {ranks}}}", batch_size=ranks
        )
        estimate_in_process(job)  # fills DTensor's cache, as an earlier test may have for one mesh
        calls, dispatch = count(), FakeTensorMode.dispatch

        def count_and_dispatch(*args):
            next(calls)
            return dispatch(*args)

        with patch.object(FakeTensorMode, "dispatch", count_and_dispatch):
            estimate_in_process(job)
        return next(calls)

    assert count_operators(32) < 1.1 * count_operators(4)


def measure_added_memory(layer, *shape, dtype=torch.float32, autocast=False):
    """Return the memory that a layer's forward pass adds on a GPU, relative to its input size."""
    with emulate_cuda_memory(), use_fake_tensors(), StorageTracker() as tracker:
        function, x = layer(), torch.zeros(shape, dtype=dtype, requires_grad=True)
        before = tracker.live
        with torch.autocast("cpu", enabled=autocast):
            output = function(x)
        added = tracker.live - before
        output.sum().backward()
    assert x.grad.shape == x.shape
    return added / x.nbytes


def create_attention_with_dropout():
    return lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)


def test_cuda_emulation_saves_what_cuda_kernels_save():
    bf16 = {"dtype": torch.bfloat16}
    assert (
        measure_added_memory(lambda: nn.RMSNorm(64, **bf16), 8, 64, **bf16) == 1 + 2 / 64
    )  # and each row's rstd
    assert (
        measure_added_memory(lambda: nn.RMSNorm(64, elementwise_affine=False), 8, 64) == 1 + 1 / 64
    )
    assert measure_added_memory(lambda: nn.Dropout(0.1), 8, 64) == 1 + 1 / 4  # and a mask of bytes
    assert (
        measure_added_memory(create_attention_with_dropout, 1, 1, 4096, 64) == 1 + 1 / 64
    )  # and a log-sum-exp
    assert measure_added_memory(lambda: nn.Softmax(-1), 8, 64, **bf16, autocast=True) == 2


def test_gpu_estimate_is_independent_of_cpu_matmul_dtype():
    job = create_small_job("memory", optimizer="muon", parallelism="fsdp2", device="h100")
    estimates = []
    for dtype in (torch.float32, torch.bfloat16):
        profile = replace(create_cpu_profile(), matmul_dtype=dtype)
        with override_device_profile(torch.device("cpu"), profile):
            estimates.append(estimate_in_process(job))
    assert estimates[0] == estimates[1]


def test_cuda_emulation_restores_kernels_on_exit():
    with emulate_cuda_memory():
        pass
    x = torch.tensor([3.0, 4.0])
    torch.testing.assert_close(nn.RMSNorm(2, eps=0)(x), x / 12.5**0.5)


@pytest.mark.parametrize(
    ("operation", "operator_name"),
    [
        (lambda x: x if x.sum() > 0 else -x, "_local_scalar_dense"),
        (lambda x: x[x > 0], "nonzero"),
        (torch.unique, "unique"),
        (torch.Tensor.numpy, "numpy"),
    ],
)
def test_data_dependent_operator_is_named_in_error(operation, operator_name):
    with pytest.raises(UntraceableError, match=operator_name), use_fake_tensors():
        operation(torch.rand(4))


def create_truncated_normal_layer():
    layer = nn.Linear(8, 8)
    nn.init.trunc_normal_(layer.weight, std=0.02)
    return layer


@pytest.mark.parametrize(
    "build",
    [
        create_truncated_normal_layer,
        lambda: nn.Linear(8, 8).to("cpu"),
        lambda: nn.Linear(8, 8).bfloat16(),
        lambda: nn.Linear(8, 8, device="meta").to_empty(device="cpu"),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2),
    ],
)
@pytest.mark.filterwarnings("ignore:Accessing the data pointer")  # torch's own deepcopy
def test_common_model_constructors_work_on_fake_tensors(build):
    def measure_live_bytes():
        with StorageTracker() as tracker:
            model = build()
            model(next(model.parameters()).new_zeros(2, 4, 8)).sum().backward()
            return tracker.live

    with use_fake_tensors():
        fake_bytes = measure_live_bytes()
    assert fake_bytes == measure_live_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8"])
def test_estimated_peak_matches_cuda_allocator(precision):
    settings = {"model": "gpt2-124m", "seq_len": 512, "precision": precision, "device": "cuda"}
    job = create_small_job("memory", **settings)
    real = measure_on_ranks(None, job).memory
    assert estimate_in_process(job).memory.peak_bytes == pytest.approx(real.peak_bytes, rel=0.05)
