"""Stochastic rounding of updates to 16-bit weights, and the random keys for all rounded updates.

Round-to-nearest discards every update below half a unit in the last place, which is 0.4% of a bf16
value and 6% of an FP8 value. Stochastic rounding applies the update in expectation.

An element's random threshold depends only on its index and the step. Replicas therefore stay equal,
a resumed run is bitwise reproducible, and the global RNG state is unaffected.
"""

import torch
from torch import Tensor

from nexus.training.quantization.stochastic_rounding import (
    HashCoefficients,
    derive_hash_coefficients,
    fold_key,
    generate_random_bits,
)


def get_rounding_key(step: int, operand_index: int) -> HashCoefficients:
    """Return the random key for the tensor at `operand_index` in an update rule's arguments."""
    return derive_hash_coefficients(fold_key(step, operand_index))


def round_stochastically(values: Tensor, dtype: torch.dtype, key: HashCoefficients) -> Tensor:
    """Round each fp32 element to one of its two neighbours in a 16-bit dtype, without bias."""
    if dtype == torch.bfloat16:
        return _round_low_bits(values, 16, key)
    # fp16 subnormals have the spacing of the smallest normal binade, so shift them into it.
    smallest = torch.finfo(dtype).smallest_normal
    shift = (values.abs() < smallest) * values.sign() * smallest
    return _round_low_bits(values + shift, 13, key).sub_(shift)


def _round_low_bits(values: Tensor, bit_count: int, key: HashCoefficients) -> Tensor:
    """Add random values to the lowest `bit_count` bits, and then truncate those bits."""
    bits = (
        generate_random_bits(values, key)
        .bitwise_and_((1 << bit_count) - 1)
        .add_(values.view(torch.int32))
    )
    is_number = values == values  # Inductor does not vectorize `isnan` on a CPU
    return torch.where(is_number, bits.bitwise_and_(-1 << bit_count).view(torch.float32), values)
