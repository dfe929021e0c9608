"""Options for which parts of ZeRO++ are enabled, and for their quantization formats."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

from nexus.training._utils.mesh import require_degree
from nexus.training.distributed.quantized_collectives.hierarchical_groups import HierarchicalGroups
from nexus.training.quantization.quantizer import Quantizer

_CHOICES: dict[str, tuple[object, ...]] = {
    "quantize_weights": (True, False),
    "quantize_gradients": (True, False),
    "hierarchical_partition": (True, False),
    "weight_format": ("int8", "fp8"),
    "difference_bits": (None, 4, 2),
    "gradient_bits": (8, 4),
    "block_size": (64, 128),
    "error_feedback": (True, False),
}


@dataclass(frozen=True)
class ZeroPlusPlusConfig:
    """Options of ZeRO++. The defaults enable the paper's three parts, which are independent.

    Args:
        quantize_weights: Whether to all-gather weights in `weight_format` (qwZ).
        quantize_gradients: Whether to reduce-scatter quantized gradients (qgZ).
        hierarchical_partition: Whether each node caches the gathered weights, so that the backward
            pass communicates only within the node (hpZ).
        weight_format: The format of the gathered weights, "int8" or "fp8".
        difference_bits: If 4 or 2, send only the change of each weight, in that many bits.
        gradient_bits: The bits per gradient element on the last hop, 4 or 8.
        block_size: The number of elements that share a scale, 64 or 128.
        error_feedback: Whether a gradient's rounding error is added to the next gradient.
        ranks_per_node: The number of ranks on a node. None takes it from torchrun, or else from the
            host names.
    """

    quantize_weights: bool = True
    quantize_gradients: bool = True
    hierarchical_partition: bool = True
    weight_format: Literal["int8", "fp8"] = "int8"
    difference_bits: Literal[4, 2] | None = None
    gradient_bits: Literal[8, 4] = 4
    block_size: Literal[64, 128] = 128
    error_feedback: bool = True
    ranks_per_node: int | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if (type(value), value) not in [(type(choice), choice) for choice in choices]:
                raise ValueError(
                    f"ZeroPlusPlusConfig: {name} cannot be {value!r}; choose from {list(choices)}"
                )
        if self.ranks_per_node is not None:
            require_degree("ranks_per_node", self.ranks_per_node)
        if self.difference_bits and not (self.quantize_weights and self.hierarchical_partition):
            raise ValueError(
                "ZeroPlusPlusConfig: difference_bits quantizes the change to each node's copy "
                "of the weights, so it needs quantize_weights and hierarchical_partition"
            )

    @property
    def weight_quantizer(self) -> Quantizer:
        """The quantizer for weights."""
        if self.weight_format == "int8":
            return self.build_quantizer("int8")
        # A power-of-two scale is lossless for weights that are stored in FP8.
        return Quantizer("e4m3", self.block_size, scale="e8m0")

    @property
    def difference_quantizer(self) -> Quantizer:
        """The quantizer for weight differences."""
        return self.build_quantizer(f"int{self.difference_bits}")

    @property
    def gradient_quantizer(self) -> Quantizer:
        """The quantizer for gradients on the last hop."""
        return self.build_quantizer(f"int{self.gradient_bits}")

    def build_quantizer(self, format: str) -> Quantizer:
        """Return a blockwise quantizer with bf16 scales.

        Args:
            format: The element format, such as "int8".
        """
        return Quantizer(format, self.block_size, scale="bf16")

    def describe(self, groups: HierarchicalGroups) -> str:
        """Return the settings that error feedback and weight copies depend on, for checkpoints.

        Args:
            groups: The intra-node and inter-node process groups.
        """
        return f"{self} on {groups.inter_node.size} x {groups.intra_node.size} ranks"

    def can_resume(self, state: dict[str, Any], groups: HierarchicalGroups) -> bool:
        """Return whether saved buffers match the current settings, and warn if they do not.

        Args:
            state: The saved per-rank state.
            groups: The intra-node and inter-node process groups.
        """
        current, saved = self.describe(groups), state.get("made_by")
        if saved not in (current, None):
            warnings.warn(
                f"ZeRO++ resets its error feedback, because it was saved with {saved} and this run "
                f"uses {current}",
                stacklevel=2,
            )
        return current == saved
