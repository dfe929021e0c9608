"""Counter-based random numbers for stochastic rounding, computed from a key and an element index.

No generator is read or advanced. Rounding is therefore reproducible under a seed, after a resume
and under recomputation, replicas agree, and the model's own RNG stream is unaffected.

Element i gets the top bits of `a * i + b` modulo 2^32, where the key determines a and b. Each
number is uniform, which makes rounding unbiased, and any two are nearly independent, so errors
average out in a sum as fast as with a full generator. It costs one multiplication per element.
Dietzfelbinger 1996, "Universal hashing and k-wise independent random variables via integer
arithmetic without primes".
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nexus.kernels.compile import is_being_compiled

Word = int | Tensor  # from 0 to 2^32 - 1; as a tensor, an int64 scalar

_WORD_MASK = (1 << 32) - 1
_DITHER_LEVELS = 1 << 16


class HashCoefficients(NamedTuple):
    """The int32 multiplier a and offset b of a key, precomputed so that kernels need not hash."""

    stride: int | Tensor
    start: int | Tensor


RoundingKey = Word | HashCoefficients


def derive_hash_coefficients(key: RoundingKey) -> HashCoefficients:
    """Hash `key` into coefficients. Consecutive keys give unrelated sequences."""
    if isinstance(key, HashCoefficients):
        return key
    stride = _hash_word((key + 0x3C6EF372) & _WORD_MASK)
    return HashCoefficients(
        _convert_to_int32(stride | 1), _convert_to_int32(_hash_word(stride ^ 0x5BE0CD19))
    )


def fold_key(key: Word, *numbers: Word) -> Word:
    """Derive an independent key for each step, tensor or rank: `fold_key(seed, step, index)`."""
    for number in numbers:
        key = _hash_word((_hash_word(key & _WORD_MASK) + number) & _WORD_MASK)
    return key


def generate_random_bits(like: Tensor, key: RoundingKey) -> Tensor:
    """Return an int32 from -2^15 to 2^15 - 1 for each element of `like`."""
    stride, start = derive_hash_coefficients(key)
    index = torch.arange(like.numel(), dtype=torch.int32, device=like.device).view(like.shape)
    bits = index.mul_(stride).add_(start).bitwise_right_shift_(16)
    # Inductor gives `arange` the index dtype of its Triton kernel. If that is int64, the product
    # does not wrap, so the cast must drop the high bits.
    return bits.short().int() if is_being_compiled() and not like.is_cpu else bits


def generate_dither(like: Tensor, key: RoundingKey) -> Tensor:
    """Return uniform fp32 noise in the open interval (-1/2, 1/2), with the shape of `like`.

    Adding it, in units of the spacing, before rounding to nearest gives unbiased stochastic
    rounding and leaves representable values unchanged.
    """
    return generate_random_bits(like, key).float().add_(0.5).mul_(1 / _DITHER_LEVELS)


def _hash_word(word: Word) -> Word:
    # The multiplier is below 2^31, so the product cannot overflow an int64.
    for _ in range(2):
        word = ((word ^ (word >> 16)) * 0x45D9F3B) & _WORD_MASK
    return word ^ (word >> 16)


def _convert_to_int32(word: Word) -> Word:
    centered = word - (1 << 31)
    return centered.int() if isinstance(centered, Tensor) else centered
