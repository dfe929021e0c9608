"""The profile probe, on real steps, against closed-form FLOPs and the operators of each phase."""

import getpass
import json
import re
import socket

import pytest
import torch
from torch.profiler import record_function

from nexus_bench.harness.probes import profile as probe
from nexus_bench.harness.probes.profiling import utilization
from nexus_bench.harness.probes.profiling.utilization import PeakRate, find_peak_rate
from tests.support.cli import read_csv, run_cli, write_matrix
from tests.support.jobs import create_small_job, measure_in_process, measure_on_ranks

TOKEN_COUNT = 6 * 16
BLOCK_WEIGHT_COUNT = 2 * (4 * 32 * 32 + 3 * 32 * 96)
ATTENTION_FLOPS = 12 * 2 * 16 * 32 * TOKEN_COUNT
MODEL_FLOPS = 6 * (BLOCK_WEIGHT_COUNT + 256 * 32) * TOKEN_COUNT + ATTENTION_FLOPS


def step_without_optimizer(model, optimizer, batch):
    with record_function(f"{__file__} on {socket.gethostname()}"):
        loss = torch.nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.data.sub_(gradient, alpha=1e-3)
    return loss


@pytest.fixture
def skip_peak_measurement(monkeypatch):
    monkeypatch.setattr(probe, "find_peak_rate", lambda _: PeakRate(1e12, "measured"))


def measure_profile(**settings):
    return measure_in_process(create_small_job("profile", **settings)).profile


def list_phases(profile, name):
    """Return the phase of each event of the trace whose name starts with `name`."""
    events = [e for e in json.loads(profile.decode_trace())["traceEvents"] if e["ph"] == "X"]
    phases = [event for event in events if event["cat"] == "phase"]
    (step,) = [event for event in events if event["name"] == "nexus::step"]
    assert sum(phase["dur"] for phase in phases) == pytest.approx(step["dur"], abs=1)
    return [
        next(p["name"] for p in reversed(phases) if p["ts"] <= event["ts"])
        for event in events
        if event["name"].startswith(name)
    ]


@pytest.mark.usefixtures("skip_peak_measurement")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"checkpointing": "all"}, marks=pytest.mark.slow),
        {"step_in_backward": True},
        pytest.param({"accumulation": 3}, marks=pytest.mark.slow),
        pytest.param({"attention": "math"}, marks=pytest.mark.slow),
        pytest.param({"checkpointing": "heavy_ops"}, marks=pytest.mark.slow),
        pytest.param({"checkpointing": "all", "precision": "fp8"}, marks=pytest.mark.slow),
        pytest.param({"optimizer": "{name: sophia, hessian_interval: 2}"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_recipe_changes_neither_model_flops_nor_phases(settings):
    profile = measure_profile(**settings)
    assert profile.model_flops == MODEL_FLOPS
    if settings.get("checkpointing") != "heavy_ops":  # it may recompute no matmul
        assert (profile.recomputed_flops > 0) == ("checkpointing" in settings)
    if "optimizer" not in settings:  # a Hessian pass is the optimizer's
        assert set(list_phases(profile, "aten::embedding_dense_backward")) == {"backward"}
        assert set(list_phases(profile, "aten::nll_loss_forward")) == {"forward"}
        assert set(list_phases(profile, "aten::_fused_adamw")) == {"optimizer"}
    used_phases = {phase for phase, time in profile.phases.items() if time.busy_s}
    assert used_phases == {"data", "forward", "backward", "optimizer"}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.usefixtures("skip_peak_measurement")
def test_custom_step_has_phases_and_an_anonymous_trace():
    profile = measure_profile(step=f"{__file__}:step_without_optimizer")
    assert profile.model_flops == MODEL_FLOPS
    assert list_phases(profile, "aten::nll_loss_forward") == ["forward"]
    assert list_phases(profile, "aten::nll_loss_backward") == ["backward"]
    assert list_phases(profile, "aten::sub_")[-3:] == ["optimizer"] * 3
    text = profile.decode_trace().decode()
    assert "test_profile.py on this machine" in text
    assert not any(word in text for word in ("/", socket.gethostname(), f'"{getpass.getuser()}"'))


@pytest.mark.usefixtures("skip_peak_measurement")
@pytest.mark.slow
def test_gradient_matmuls_of_fused_head_are_backward(monkeypatch):
    plain = measure_profile()
    monkeypatch.setattr("nexus.training.losses._head_interception.MIN_FUSED_CLASSES", 256)
    outcome = measure_in_process(create_small_job("profile"))
    assert outcome.code_path["loss"] == "fused"
    assert outcome.profile.model_flops == MODEL_FLOPS
    assert sorted(list_phases(outcome.profile, "aten::mm")) == sorted(
        list_phases(plain, "aten::mm")
    )


@pytest.mark.slow
@pytest.mark.usefixtures("skip_peak_measurement")
def test_compiled_step_has_phases():
    profile = measure_profile(compile="default", model="{name: gpt-tiny, layers: 1, width: 32}")
    assert set(list_phases(profile, "CompiledFunctionBackward")) == {"backward"}
    assert profile.model_flops == MODEL_FLOPS - 3 * BLOCK_WEIGHT_COUNT * TOKEN_COUNT - (
        ATTENTION_FLOPS // 2
    )


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp2", "pp", "tp"])
def test_ranks_add_up_to_the_model_and_communicate(ranks, parallelism):
    model = "{name: gpt-tiny, layers: 2, width: 32, heads: 2}"
    job = create_small_job("profile", parallelism=parallelism, batch_size=24, model=model)
    profile = measure_on_ranks(ranks, job).profile
    assert profile.model_flops == 4 * MODEL_FLOPS
    assert all(time.busy_s > 0 for time in profile.phases.values())
    assert list_phases(profile, "gloo:")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", PeakRate(989e12, "data sheet, dense bf16")),
        ("NVIDIA H100 PCIe", PeakRate(756e12, "data sheet, dense bf16")),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", PeakRate(2.0, "measured bf16 matmul")),
        ("NVIDIA A10G", PeakRate(2.0, "measured bf16 matmul")),
    ],
)
def test_only_an_exact_name_has_a_data_sheet(monkeypatch, name, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(
        utilization, "_measure_matmul_rate", lambda _, d: 1.0 + (d == torch.bfloat16)
    )
    assert find_peak_rate(torch.device("cuda")) == expected


def test_cpu_without_bf16_is_measured_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(utilization, "_SAMPLE_COUNT", 1)
    assert find_peak_rate(torch.device("cpu")).source == "measured fp32 matmul"


def run_profile(directory, matrix):
    path = write_matrix(directory, f"{matrix}\nmeasure: [profile]\nseeds: 1\nrounds: 1\n")
    result = run_cli("run", path, "--out", directory / "out")
    assert result.exit_code == 0, result.output
    rows = read_csv(directory / "out/results.csv")
    traces = [json.loads(path.read_bytes()) for path in (directory / "out/traces").iterdir()]
    assert len(traces) == len(rows)
    for row in rows:
        assert 0 < float(row["mfu"]) < 1
        assert 0 < float(row["forward_s"]) + float(row["backward_s"]) < float(row["step_s"])
    return (directory / "out/report.md").read_text(), traces


@pytest.mark.slow
def test_command_writes_columns_section_and_trace(tmp_path):
    report, _ = run_profile(tmp_path, "matrix: {optimizer: adamw}")
    assert "Bottleneck" in report
    assert "](traces/" in report


@pytest.mark.gpu
def test_tiny_model_on_gpu_is_bound_by_launches_or_update(tmp_path):
    report, traces = run_profile(tmp_path, "matrix: {device: cuda, cuda_graph: [false, true]}")
    assert re.search(r"\| (kernel launches|optimizer)<br>", report)
    assert "GPU idle" in report
    assert all("kernel" in {event.get("cat") for event in t["traceEvents"]} for t in traces)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{}, {"checkpointing": "all"}, {"compile": "default"}], ids=str
)
def test_gpu_time_belongs_to_the_phase_that_launched_it(settings):
    model = "{name: gpt-tiny, layers: 2, width: 2048}"
    profile = measure_profile(device="cuda", model=model, batch_size=16, seq_len=512, **settings)
    forward, backward = profile.phases["forward"], profile.phases["backward"]
    recomputed_passes = 3 * profile.recomputed_flops / profile.model_flops
    assert backward.busy_s / forward.busy_s == pytest.approx(2 + recomputed_passes, rel=0.25)
    assert forward.idle_s + backward.idle_s < 0.1 * backward.busy_s
    assert next(iter(profile.operator_seconds)) == "aten::mm"
    assert profile.operator_bytes
    assert profile.model_flops / (forward.busy_s + backward.busy_s) < profile.peak_flops_per_s
