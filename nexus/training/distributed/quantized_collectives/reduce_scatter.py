"""qgZ: a reduce-scatter that sends quantized gradients and sums them after decoding.

In a ring, the running sum would be rounded again at every rank. Two all-to-alls round it only
twice: to 8 bits within the node, where the link is fast, and to `gradient_bits` on the last hop.
The local chunk is never rounded. With error feedback, the rounding error of the last hop is added
to the next gradient, so the errors cancel over time. Seide et al. 2014, "1-bit stochastic gradient
descent".
"""

from torch import Tensor

from nexus.training.distributed.quantized_collectives.codec import ShardCodec
from nexus.training.distributed.quantized_collectives.config import ZeroPlusPlusConfig
from nexus.training.distributed.quantized_collectives.hierarchical_groups import (
    CommGroup,
    HierarchicalGroups,
)
from nexus.training.optimizers._state_storage import get_compute_dtype
from nexus.training.quantization.quantizer import Quantizer


class QuantizedReduceScatter:
    """Reduces one bucket of gradients. `error` is this rank's error feedback."""

    def __init__(self, groups: HierarchicalGroups, config: ZeroPlusPlusConfig) -> None:
        self._groups, self._config = groups, config
        self.error: Tensor | None = None

    def __call__(self, rows: Tensor, codec: ShardCodec) -> Tensor:
        """Given one row per rank, return the sum over all ranks of this rank's row."""
        intra_node, inter_node = self._groups.intra_node, self._groups.inter_node
        if intra_node.size > 1 and inter_node.size > 1:
            by_local_rank = rows.unflatten(0, (inter_node.size, intra_node.size)).transpose(0, 1)
            int8_quantizer = self._config.build_quantizer("int8")
            encoded = codec.encode(intra_node.drop_local_chunk(by_local_rank), int8_quantizer)
            rows = _exchange_and_sum(by_local_rank, encoded, intra_node, codec, int8_quantizer)
        last_hop = inter_node if inter_node.size > 1 else intra_node
        if last_hop.size == 1:
            return rows[0]
        quantizer = self._config.gradient_quantizer
        encoded = self._encode_with_feedback(last_hop.drop_local_chunk(rows), codec, quantizer)
        return _exchange_and_sum(rows, encoded, last_hop, codec, quantizer)

    def _encode_with_feedback(
        self, rows: Tensor, codec: ShardCodec, quantizer: Quantizer
    ) -> Tensor:
        if not (self._config.error_feedback and codec.quantized_width):
            return codec.encode(rows, quantizer)
        rows = rows.to(get_compute_dtype(rows.dtype))
        # The shape changes when parameters are frozen or unfrozen.
        if self.error is not None and self.error.shape == rows.shape:
            rows += self.error.to(rows.device)
        encoded = codec.encode(rows, quantizer)
        # Keep non-finite values out of the feedback, so that only this step overflows.
        self.error = rows.sub_(codec.decode(encoded, quantizer)).nan_to_num_(0, 0, 0).bfloat16()
        return encoded


def _exchange_and_sum(
    chunks: Tensor, encoded: Tensor, group: CommGroup, codec: ShardCodec, quantizer: Quantizer
) -> Tensor:
    received = codec.decode(group.all_to_all(encoded), quantizer)
    return received.sum(0, dtype=get_compute_dtype(chunks.dtype)).add_(chunks[group.rank])
