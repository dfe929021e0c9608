"""The recipes that a search may choose: the matrix's values, or else those that suit the device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nexus_bench.errors import InputError
from nexus_bench.runner.machine import Machine
from nexus_bench.runner.planning.plan import get_cell_skip_reason
from nexus_bench.runner.preparation import count_steps
from nexus_bench.spec.compatibility import resolve_device
from nexus_bench.spec.gpus import COMPUTE_CAPABILITIES
from nexus_bench.spec.labels import label_cells
from nexus_bench.spec.matrix import Matrix
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.sweeps import SettingValue
from nexus_bench.techniques.checkpointing import AllBlocksSpec, HeavyOpsSpec, NoCheckpointingSpec
from nexus_bench.techniques.optimizers import OPTIMIZERS, AdamWSpec
from nexus_bench.techniques.parallelism import DdpSpec, ParallelismSpec, SingleProcessSpec
from nexus_bench.techniques.precision import Bf16Spec, Fp8Spec, Fp16Spec, Fp32Spec, PrecisionSpec
from nexus_bench.techniques.schedules import CosineScheduleSpec, WsdScheduleSpec
from nexus_bench.techniques.sharding import Fsdp2Spec, ZeroPlusPlusSpec

# These define what is trained and where, so all recipes of a search share them.
WORKLOAD_SETTINGS = (
    *("model", "data", "task", "teacher", "loss", "batch_size", "seq_len"),
    *("tokens", "epochs", "steps", "device", "estimate"),
)
_BF16_CPU_FLAGS = frozenset({"avx512_bf16", "amx_bf16", "bf16"})


class RecipeSpace:
    """The values of each setting, and which of their combinations can run on `machine`.

    Attributes:
        axes: The settings for which the matrix lists several values.
        free_settings: The settings that the matrix omits, and that the device gives a choice of.
        listed: The matrix's cells that can run, with the device's defaults, baseline first.

    Raises:
        InputError: If the cells differ in their workload, or none of them can run.
    """

    def __init__(self, matrix: Matrix, machine: Machine) -> None:
        self._machine, self._explicit_keys = machine, matrix.explicit_keys
        cells = sorted(matrix.cells, key=lambda cell: cell.settings.optimizer.name != "adamw")
        if matrix.baseline_settings:
            cells.sort(key=lambda cell: cell.baseline != cell.label)
        self._template = cells[0]
        written = [resolve_device(cell.settings, machine.gpus) for cell in cells]
        self._values = {
            name: list(dict.fromkeys(getattr(settings, name) for settings in written))
            for name in Settings.model_fields
        }
        self.axes = [
            name
            for name, values in self._values.items()
            if len(values) > 1 and name in matrix.explicit_keys
        ]
        if name := next((name for name in WORKLOAD_SETTINGS if name in self.axes), None):
            raise InputError(
                f"{name} has {len(self._values[name])} values, and optimize searches recipes for "
                f"one workload. Choose one with --set {name}=VALUE."
            )
        self._combinations = set(map(self._get_axis_values, written))
        suited = _list_suited_values(written[0], machine)
        self.free_settings = [name for name in suited if name not in matrix.explicit_keys]
        self._values |= {name: list(suited[name]) for name in self.free_settings}
        self.listed = [
            self._apply_device_defaults(settings.with_steps(count_steps(settings) or 1))
            for settings in written
            if not self._get_skip_reason(settings)
        ]
        if not self.listed:
            raise InputError(f"no recipe can run: {self._get_skip_reason(written[0])}.")

    def list_variants(self, settings: Settings, name: str) -> list[Settings]:
        """Return `settings` with each value of the setting `name`. Some may be invalid."""
        if name not in (*self.axes, *self.free_settings):
            return [settings]
        return [self.set_value(settings, name, value) for value in self._values[name]]

    def list_accumulations(self, settings: Settings) -> list[Settings]:
        """Return the valid variants of `settings` in `accumulation`, in ascending order."""
        variants = filter(self.is_valid, self.list_variants(settings, "accumulation"))
        return sorted(variants, key=lambda variant: variant.accumulation)

    def set_value(self, settings: Settings, name: str, value: Any) -> Settings:
        """Return `settings` with one value changed, and with the defaults that depend on it."""
        dependent = {"optimizer": {"schedule"}, "step_in_backward": {"clip"}}.get(name, set())
        dependent -= self._explicit_keys
        defaults = {key: Settings.model_fields[key].default for key in dependent}
        changed = settings.replace(**defaults, **{name: value})
        return changed.with_dependent_defaults(Settings.model_fields.keys() - dependent)

    def is_valid(self, settings: Settings) -> bool:
        """Return whether the matrix allows `settings`, and the machine can run them."""
        is_allowed = self._get_axis_values(settings) in self._combinations
        return is_allowed and not self._get_skip_reason(settings)

    def _get_skip_reason(self, settings: Settings) -> str | None:
        return get_cell_skip_reason(replace(self._template, settings=settings), self._machine)

    def _get_axis_values(self, settings: Settings) -> tuple[Any, ...]:
        return tuple(getattr(settings, name) for name in self.axes)

    def _apply_device_defaults(self, settings: Settings) -> Settings:
        """Use a GPU's 16-bit matmuls and all GPUs, because a slow baseline flatters any recipe."""
        for name in () if settings.estimate else ("precision", "parallelism"):
            if name in self.free_settings:
                settings = next(filter(self.is_valid, self.list_variants(settings, name)), settings)
        return settings


def format_recipe(settings: Settings) -> str:
    """Return a label with the optimizer, and each technique that differs from its default."""
    shared = {name: getattr(settings, name) for name in (*WORKLOAD_SETTINGS, "threads", "timeout")}
    plain = Settings.model_construct(**shared, optimizer=settings.optimizer)
    changes = format_changes(plain.with_dependent_defaults(shared), settings)
    return " / ".join([settings.optimizer.name, *changes])


def format_changes(original: Settings, changed: Settings) -> list[str]:
    """Return the label of each setting in which `changed` differs from `original`."""
    return [
        label_cells([{name: SettingValue(v)} for v in (getattr(original, name), value)], [name])[1]
        for name, value in changed
        if value != getattr(original, name)
    ]


def _list_suited_values(settings: Settings, machine: Machine) -> dict[str, Sequence[Any]]:
    """Return the values worth trying on the device of `settings`. The first is the baseline's."""
    batch_size = settings.batch_size
    values: dict[str, Sequence[Any]] = {
        "optimizer": [OPTIMIZERS[name]() for name in dict.fromkeys([AdamWSpec.name, *OPTIMIZERS])],
        "schedule": [CosineScheduleSpec(), WsdScheduleSpec()],
        "precision": _list_native_precisions(settings, machine),
        "state_bits": [32, 8],
        "step_in_backward": [False, True],
        "checkpointing": [NoCheckpointingSpec(), HeavyOpsSpec(), AllBlocksSpec()],
        # The divisors of the batch size, and the powers of two for a batch size that has few.
        "accumulation": [
            count
            for count in range(1, batch_size + 1)
            if batch_size % count == 0 or count.bit_count() == 1
        ],
        "compile": [None, "default"],
    }
    if settings.device == "cuda" and not settings.estimate:
        values |= {
            "attention": ["auto", "flash"],
            "cuda_graph": [False, True],
            "offload": [False, True],
            "parallelism": _list_parallelisms(machine),
        }
    return values


def _list_native_precisions(settings: Settings, machine: Machine) -> list[PrecisionSpec]:
    bf16: list[PrecisionSpec] = [Bf16Spec(), Bf16Spec(master_weights=False)]
    if settings.device == "cpu":
        has_bf16 = not _BF16_CPU_FLAGS.isdisjoint(machine.instructions.split())
        return [Fp32Spec(), *bf16] if has_bf16 else [Fp32Spec()]
    capability = COMPUTE_CAPABILITIES.get(settings.device)
    capability = capability or (machine.gpus[0].capability if machine.gpus else (0, 0))
    if capability < (8, 0):
        return [Fp16Spec(), Fp32Spec()]
    return [*bf16, Fp8Spec(), Fp8Spec(master_weights=False)] if capability >= (8, 9) else bf16


def _list_parallelisms(machine: Machine) -> list[ParallelismSpec]:
    ranks = len(machine.gpus)
    if ranks < 2:
        return [SingleProcessSpec()]
    strategies: list[ParallelismSpec] = [DdpSpec(ranks=ranks), Fsdp2Spec(ranks=ranks)]
    if ranks % 2 == 0:
        strategies += [Fsdp2Spec(ranks=ranks, tp=2), Fsdp2Spec(ranks=ranks, cp=2)]
    if (machine.ranks_per_node or ranks) < ranks:
        strategies.append(ZeroPlusPlusSpec(ranks=ranks, ranks_per_node=machine.ranks_per_node))
    return [*strategies, SingleProcessSpec()]
