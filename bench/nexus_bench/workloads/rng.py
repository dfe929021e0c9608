"""The global RNGs of torch, NumPy and `random`, which a user's code may use."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_global_rngs(seed: int) -> None:
    """Seed the CPU RNGs. Neither the data nor the initial weights use a CUDA generator."""
    torch.default_generator.manual_seed(seed % 2**32)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the global RNG states on exit, so that data loading does not change dropout masks."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
