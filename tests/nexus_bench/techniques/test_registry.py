"""Every registered technique trains, is measured correctly, or is skipped with a reason."""

import pytest

from nexus.kernels import compile as switch
from nexus_bench.spec.compatibility import Gpu, get_skip_reason
from nexus_bench.spec.component_lookup import list_built_in_classes
from nexus_bench.techniques import REGISTRIES
from tests.support.jobs import create_small_job, measure_in_process, measure_on_ranks

CONTRASTIVE_SETTINGS = {
    "data": "python-stdlib",
    "model": "{layers: 1, width: 16}",
    "batch_size": 65,
    "seq_len": 8,
}
TRAINING_CASES = [
    *({"optimizer": name} for name in list_built_in_classes("optimizer") if name != "prodigy"),
    {"optimizer": "{name: prodigy, d0: 1e-3}"},
    {"optimizer": "{name: sophia, estimator: hutchinson}"},
    *({"schedule": name} for name in REGISTRIES["schedule"] if name != "cosine"),
    {"precision": "{name: bf16, master_weights: false}"},
]


@pytest.mark.parametrize("settings", TRAINING_CASES, ids=str)
def test_loss_decreases(settings):
    curve = measure_in_process(
        create_small_job("convergence", steps=40, eval_interval=40, **settings)
    ).convergence.curve
    assert curve[-1].val_loss < curve[0].val_loss - 0.01


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp2"])
@pytest.mark.parametrize("loss", ["infonce", "siglip", "vicreg"])
@pytest.mark.slow
def test_contrastive_loss_uses_global_batch(ranks, loss, parallelism):
    settings = CONTRASTIVE_SETTINGS | {"loss": loss, "steps": 3, "eval_interval": 3}
    single_process = measure_in_process(create_small_job("convergence", **settings)).convergence
    distributed = measure_on_ranks(
        ranks, create_small_job("convergence", parallelism=parallelism, **settings)
    ).convergence
    assert distributed.curve[-1].train_loss == pytest.approx(
        single_process.curve[-1].train_loss, rel=1e-4
    )
    assert distributed.recall == pytest.approx(1 - single_process.val_loss, abs=0.005)


def test_checkpointing_trades_activations_for_flops_and_keeps_the_loss():
    def run_probes(policy):
        jobs = (
            create_small_job(probe, checkpointing=policy) for probe in ("memory", "convergence")
        )
        return [measure_in_process(job) for job in jobs]

    (baseline, baseline_run), (checkpointed, checkpointed_run) = (
        run_probes("none"),
        run_probes("all"),
    )
    tokens, weights = 6 * 16, 256 * 32 + 2 * (4 * 32 * 32 + 3 * 32 * 96)
    attention = 2 * tokens * 16 * 32 * 2  # one matmul over all scores, in each of two layers
    assert baseline.memory.flops == 6 * tokens * weights + (2 + 5) * attention
    assert 1.15 < checkpointed.memory.flops / baseline.memory.flops < 4 / 3
    assert checkpointed.memory.activation_bytes < 0.3 * baseline.memory.activation_bytes
    assert checkpointed_run.convergence.val_loss == baseline_run.convergence.val_loss


def test_flops_are_averaged_over_optimizer_period():
    every_step, every_fourth = (
        measure_in_process(
            create_small_job("memory", optimizer=f"{{name: sophia, hessian_interval: {n}}}")
        )
        for n in (1, 4)
    )
    assert every_fourth.memory.flops / every_step.memory.flops == 1.25 / 2


H100, T4 = Gpu("H100", (9, 0)), Gpu("T4", (7, 5))


@pytest.mark.parametrize(
    ("settings", "gpus", "reason"),
    [
        ({"device": "cuda", "precision": "tf32", "offload": True}, (H100,), None),
        ({"device": "cuda"}, (), "needs a GPU"),
        ({"device": "cuda", "parallelism": "ddp"}, (H100,), "needs 2 GPUs, and this machine has 1"),
        ({"device": "cuda", "precision": "tf32"}, (T4,), "capability 8.0"),
        ({"offload": True}, (H100,), "nowhere to offload to"),
        ({"accumulation": 4, "parallelism": "ddp"}, (), "cannot fill"),
        ({"loss": "siglip", "task": "lm"}, (), "is for task contrastive"),
        ({"task": "contrastive"}, (), "synthetic has no examples"),
        (CONTRASTIVE_SETTINGS | {"loss": "vicreg", "accumulation": 2}, (), "would not enlarge"),
        (CONTRASTIVE_SETTINGS | {"loss": "vicreg", "optimizer": "sophia"}, (), "Sophia"),
    ],
)
def test_unsupported_cell_has_skip_reason(settings, gpus, reason):
    actual = get_skip_reason(create_small_job("memory", **settings).settings, gpus)
    assert reason in actual if reason else actual is None


def test_quantizer_compile_failure_appears_in_code_path(monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(switch, "_FUSION_DISPATCHER", switch.KernelDispatcher(compile=True))
    monkeypatch.setattr(switch, "MIN_ELEMENTS_TO_FUSE", 1)
    monkeypatch.setattr(switch, "find_missing_toolchain", lambda device: None)
    monkeypatch.setattr(switch, "_compile_blockwise_kernel", raise_disk_full)
    with pytest.warns(UserWarning, match="No space left"):
        outcome = measure_in_process(create_small_job("convergence", precision="mxfp8", steps=1))
    assert outcome.code_path["quantizer"] == "eager (the compiler failed)"
