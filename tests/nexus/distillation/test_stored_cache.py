"""Logit caches of format 1 that the first release wrote open with all of their logits."""

from pathlib import Path

import torch

from nexus.training import LogitCache
from tests.nexus.distillation.stored_teacher import LOGITS, TOKENS, create_teacher

DATA = Path(__file__).with_name("data")
EXPECTED = (LOGITS - LOGITS.amax(-1, keepdim=True))[TOKENS]


def test_a_stored_cache_of_full_logits_accepts_its_teacher_and_returns_every_example():
    cache = LogitCache(DATA / "full", create_teacher())
    assert len(cache) == len(TOKENS)
    assert torch.equal(cache(TOKENS).float(), EXPECTED)


def test_a_stored_top_k_cache_accepts_its_teacher_and_returns_every_example():
    values, indices, *_ = LogitCache(DATA / "top-k", create_teacher())(TOKENS)
    assert torch.equal(values.float().sort(descending=True).values, EXPECTED.topk(3).values)
    assert torch.equal(EXPECTED.gather(-1, indices), values.float())
