"""Inspects per-parameter gradients for missing gradients, zero gradients and dead units.

A unit is dead if its row of the weight gradient is nearly zero on consecutive inspections. Unlike
an activation hook, this detects `F.relu` as well as `nn.ReLU`, also in compiled and sharded models.
Each rank inspects its local shards, and ranks communicate only in `gather_report`.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nexus._torch import compute_max_norms
from nexus.training._utils.dtensor import get_local_tensor
from nexus.training._utils.host_copy import HostCopy
from nexus.training._utils.process_group import all_gather_objects
from nexus.training.checkpoint.stateful import ModuleAdapter

INSPECTION_WINDOW = 5  # consecutive inspections, so that no single batch causes a finding
_DEAD_UNIT_THRESHOLD = 1e-7  # of the layer's largest gradient; GELU and SiLU give no exact 0
_LAYER_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class ZeroGradientReport(NamedTuple):
    missing: list[str]
    zero: list[str]
    dead_fractions: dict[str, float]  # by layer name


class GradientSample:
    """The largest magnitude in each local gradient of one step, which is read on the host later.

    Attributes:
        dead_units: For each hidden weight, which of its rows had no gradient.
    """

    def __init__(self, magnitudes: dict[str, Tensor], dead_units: dict[str, Tensor]) -> None:
        scalars = list(magnitudes.values())
        self._names, self.dead_units = list(magnitudes), dead_units
        self._magnitudes = torch.stack([scalar.to(scalars[0].device) for scalar in scalars])
        self._host_copy = HostCopy(self._magnitudes)

    def has_non_finite(self) -> Tensor:
        return ~self._magnitudes.isfinite().all()

    def read_magnitudes(self) -> dict[str, float]:
        return dict(zip(self._names, self._host_copy.tolist(), strict=True))

    def read_non_finite_names(self) -> list[str]:
        return [name for name, value in self.read_magnitudes().items() if not math.isfinite(value)]


class GradientMonitor:
    """Tracks zero-gradient streaks. If `pretrained`, units that start dead are ignored."""

    def __init__(self, model: nn.Module, pretrained: bool = False) -> None:
        self._model, self._pretrained = ModuleAdapter(model), pretrained
        self.inspection_count = 0
        # The number of consecutive inspections for which each condition has held.
        self._missing_streaks: dict[str, int] = {}
        self._zero_streaks: dict[str, int] = {}
        self._dead_unit_streaks: dict[str, Tensor] = {}

    def get_trainable_parameters(self) -> dict[str, Tensor]:
        names: dict[Tensor, str] = {}
        for name, param in self._model.named_parameters():
            names.setdefault(param, name)
        return {name: param for param, name in names.items() if param.requires_grad}

    @torch.no_grad()
    def sample_magnitudes(self) -> GradientSample | None:
        """Sample only the magnitudes, in a few launches. None if there is no gradient."""
        parameters = self.get_trainable_parameters().items()
        grads = {name: get_local_tensor(p.grad) for name, p in parameters if p.grad is not None}
        grads = {name: grad for name, grad in grads.items() if grad.numel() and not grad.is_sparse}
        if not grads:
            return None
        magnitudes = compute_max_norms(list(grads.values()))
        return GradientSample(dict(zip(grads, magnitudes, strict=True)), {})

    @torch.no_grad()
    def sample_units(self) -> GradientSample | None:
        """Sample for `record_inspection`. None if optimizer-in-backward freed all gradients."""
        layers = [
            module for module in self._model.target.modules() if isinstance(module, _LAYER_TYPES)
        ]
        # The last layer's units are classes, some of which may legitimately never occur.
        hidden_weight_ids = {id(layer.weight) for layer in layers[:-1]}
        max_magnitudes, dead_units = {}, {}
        for name, param in self.get_trainable_parameters().items():
            if param.grad is None:
                continue
            grad = get_local_tensor(param.grad)
            magnitudes = (grad.coalesce().values() if grad.is_sparse else grad).abs()
            if not magnitudes.numel():
                max_magnitudes[name] = magnitudes.sum().float()
            elif id(param) in hidden_weight_ids and not grad.is_sparse:
                row_maxima = magnitudes.flatten(1).amax(1).float()
                max_magnitudes[name] = row_maxima.amax()
                dead_units[name] = row_maxima <= max_magnitudes[name] * _DEAD_UNIT_THRESHOLD
            else:
                max_magnitudes[name] = magnitudes.amax().float()
        return GradientSample(max_magnitudes, dead_units) if max_magnitudes else None

    def record_inspection(self, sample: GradientSample) -> None:
        """Update the streaks from the result of `sample_units`."""
        self.inspection_count += 1
        for name, is_dead in sample.dead_units.items():
            previous = self._dead_unit_streaks.get(name)
            streaks = 0 if previous is None else previous.to(is_dead.device)
            self._dead_unit_streaks[name] = is_dead * (streaks + 1)
        parameters, values = self.get_trainable_parameters(), sample.read_magnitudes()
        self._missing_streaks = {
            n: (self._missing_streaks.get(n, 0) + 1) * (n not in values) for n in parameters
        }
        self._zero_streaks = {
            n: (self._zero_streaks.get(n, 0) + 1) * (values.get(n, 0) == 0) for n in parameters
        }

    def gather_report(self) -> ZeroGradientReport:
        """Combine the streaks of all ranks. Call it on every rank."""
        # Zero gradients need the full window: LoRA's A has none until B becomes nonzero.
        window = min(INSPECTION_WINDOW, self.inspection_count)
        local_counts = {
            name: (
                self._missing_streaks[name] >= window,
                self._zero_streaks[name] >= INSPECTION_WINDOW,
                self._count_dead_units(name),
                len(self._dead_unit_streaks.get(name, ())),
            )
            for name in self._missing_streaks
        }
        counts_by_name = defaultdict(list)
        for rank_counts in all_gather_objects(local_counts):
            for name, shard in rank_counts.items():
                counts_by_name[name].append(shard)
        report = ZeroGradientReport([], [], {})
        for name, shards in counts_by_name.items():
            missing, zero, dead, units = zip(*shards, strict=True)
            if all(missing) or all(zero):
                (report.missing if all(missing) else report.zero).append(name)
            elif any(dead):
                report.dead_fractions[name.removesuffix(".weight")] = sum(dead) / sum(units)
        return report

    def _count_dead_units(self, name: str) -> int:
        streaks = self._dead_unit_streaks.get(name, torch.empty(0))
        is_dead = streaks >= INSPECTION_WINDOW
        if self._pretrained:
            is_dead &= streaks < self.inspection_count
        return int(is_dead.sum())

    def state_dict(self) -> dict[str, Any]:
        return {
            "inspections": self.inspection_count,
            "missing": self._missing_streaks,
            "zero": self._zero_streaks,
            "quiet": self._dead_unit_streaks,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inspection_count = state["inspections"]
        self._missing_streaks, self._zero_streaks = state["missing"], state["zero"]
        self._dead_unit_streaks = state["quiet"]
