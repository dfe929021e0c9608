"""Scales a cell's profile to its step time, computes its MFU, and finds its bottleneck.

The profiler slows the host, so a profile gives only proportions, and the timed runs give the total.
It does not slow a GPU's kernels, so on a GPU only the idle time is scaled.
"""

from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from nexus_bench.analysis.cell import CellResults
from nexus_bench.records.record import Phase, Profile

Bottleneck = Literal["data", "communication", "optimizer", "kernel launches", "computation"]

MIN_BOTTLENECK_FRACTION: Final = 0.2  # of a step, for anything but the model's computation
_MIN_RECOMPUTED_FRACTION: Final = 0.1


@dataclass(frozen=True)
class StepBreakdown:
    """The seconds of one unprofiled step. `phase_seconds` add up to `step_s`."""

    profile: Profile
    step_s: float
    phase_seconds: dict[Phase, float]
    idle_seconds: dict[Phase, float]  # the part of each phase in which the GPU runs nothing
    operator_seconds: dict[str, float]

    @property
    def mfu(self) -> float | None:
        """None if no matmul was counted, or if the step shows that a measured peak is too low."""
        profile = self.profile
        mfu = profile.model_flops / (self.step_s * profile.peak_flops_per_s)
        return None if not mfu or (mfu > 1 and profile.is_peak_measured) else mfu


class Diagnosis(NamedTuple):
    bottleneck: Bottleneck
    fraction: float  # of the step
    remedy: str


def compute_breakdown(cell: CellResults) -> StepBreakdown | None:
    """Return the breakdown of the cell's step, or None without both a profile and a step time."""
    if cell.profile is None or cell.normalized_step_time is None:
        return None
    phases, step_s = cell.profile.phases, cell.normalized_step_time.step_s.value
    busy_s = sum(time.busy_s for time in phases.values())
    host_idle_s = sum(time.idle_s for phase, time in phases.items() if phase != "data")
    busy_scale = min(1, step_s / busy_s) if host_idle_s else step_s / busy_s
    # Loading a batch calls few operators, so the profiler does not lengthen that wait.
    idle_s = max(0, step_s - busy_scale * busy_s)
    data_idle_s = min(phases["data"].idle_s, idle_s)
    idle_scale = host_idle_s and (idle_s - data_idle_s) / host_idle_s
    idle = {phase: idle_scale * time.idle_s for phase, time in phases.items()}
    idle["data"] = data_idle_s
    return StepBreakdown(
        cell.profile,
        step_s,
        {phase: busy_scale * time.busy_s + idle[phase] for phase, time in phases.items()},
        idle,
        {name: busy_scale * seconds for name, seconds in cell.profile.operator_seconds.items()},
    )


def diagnose_step(cell: CellResults, breakdown: StepBreakdown) -> Diagnosis:
    """Return the largest overhead that is significant, or else the model's computation."""
    seconds, idle = breakdown.phase_seconds, breakdown.idle_seconds
    overheads: dict[Bottleneck, float] = {
        "data": seconds["data"],
        "communication": seconds["communication"],
        "optimizer": seconds["optimizer"],
        "kernel launches": idle["forward"] + idle["backward"],
    }
    bottleneck = max(overheads, key=overheads.__getitem__)
    fraction = overheads[bottleneck] / breakdown.step_s
    if fraction < MIN_BOTTLENECK_FRACTION:
        bottleneck, fraction = "computation", 1 - sum(overheads.values()) / breakdown.step_s
    remedies = _list_remedies(cell, breakdown.profile)[bottleneck]
    return Diagnosis(bottleneck, fraction, next(text for applies, text in remedies if applies))


def _list_remedies(cell: CellResults, profile: Profile) -> dict[Bottleneck, list[tuple[bool, str]]]:
    """Return the remedies in order of preference, each with whether it applies to `cell`."""
    get = cell.settings.get
    on_gpu, optimizer, parallelism = get("device") == "cuda", get("optimizer"), get("parallelism")
    accumulates, is_compiled = get("accumulation", 1) > 1, bool(get("compile"))
    is_graphed = bool(get("cuda_graph")) or get("compile") not in (None, "default")
    is_graphable = (parallelism, get("checkpointing"), get("step")) == ("single", "none", "nexus")
    is_graphable &= get("zero_grad") == "set_to_none"
    is_graphable &= not (is_graphed or get("offload") or get("step_in_backward"))
    recomputes = profile.recomputed_flops > _MIN_RECOMPUTED_FRACTION * profile.model_flops
    has_32_bit_matmuls = on_gpu and get("precision") in ("fp32", "tf32")
    larger_batch = (True, "a larger batch_size, if memory allows")
    fewer_passes = (accumulates, "a smaller accumulation, if memory allows")

    def double_option(setting: str, option: str, default: int = 1) -> str:
        return f"{setting}.{option}: {2 * (get(f'{setting}.{option}') or default)}"

    return {
        "data": [(True, double_option("loader", "workers"))],
        "communication": [
            (parallelism == "pp", "a larger parallelism.micro_batches"),
            (accumulates and get("parallelism.no_sync") is False, "parallelism.no_sync: true"),
            (parallelism in ("tp", "cp"), "parallelism: fsdp2"),
            (get("parallelism.tp", 1) * get("parallelism.cp", 1) > 1, "a smaller tp or cp"),
            (parallelism == "fsdp2", "parallelism: ddp if memory allows, or else zero++"),
            larger_batch,
        ],
        "optimizer": [
            (
                get("optimizer.implementation", "fused") != "fused",
                "optimizer.implementation: fused",
            ),
            (bool(get("parallelism.cpu_offload")), "parallelism.cpu_offload: false, if it fits"),
            (bool(get("step_in_backward")), "step_in_backward: false, if memory allows"),
            (optimizer == "soap", double_option("optimizer", "precondition_frequency")),
            (optimizer == "sophia", double_option("optimizer", "hessian_interval")),
            larger_batch,
        ],
        "kernel launches": [
            (is_graphable, "cuda_graph: true"),
            (not is_compiled, "compile: default"),
            fewer_passes,
            larger_batch,
        ],
        "computation": [
            (cell.basis == "emulated", f"precision: {'bf16' if on_gpu else 'fp32'}"),
            (has_32_bit_matmuls, "precision: bf16, or fp16 on a GPU without it"),
            (get("attention") == "math", "attention: auto"),
            (
                recomputes and get("checkpointing") != "none",
                "checkpointing: none, if memory allows",
            ),
            (bool(get("offload")), "offload: false, if memory allows"),
            (not is_compiled, "compile: default"),
            (on_gpu and get("precision") == "bf16", "precision: fp8, on a GPU that has it"),
            (True, "more ranks, each with its own GPU" if on_gpu else "device: cuda"),
        ],
    }
