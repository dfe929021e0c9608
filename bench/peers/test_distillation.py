"""A step on cached logits against the student alone, and the loss against the plain torch formula.

Extra memory is the allocator's peak above the two sets of logits, so it includes the gradient.
"""

import statistics
from functools import partial
from itertools import cycle

import pytest
import torch
import torch.nn.functional as F

from nexus.training import Objective, Recipe, apply_recipe
from nexus.training.distillation import Distillation, LogitCache, Teacher
from nexus.training.losses import DistillationLoss
from nexus_bench.workloads.decoder import Decoder
from tests.support.distillation_references import (
    compute_loss_and_gradient,
    compute_reference_loss,
    create_logits,
)
from tests.support.peak_memory import measure_peak

STUDENTS = {  # layers, width, classes, rounds
    "gpt-tiny": (2, 64, 256, 150),
    "gpt-small": (4, 128, 256, 40),
    "2 layers, 32,000 classes": (2, 128, 32_000, 7),
}
CACHES = {
    "all logits": (None, {}),
    "top 32": (32, {}),
    "learned temperature and hard targets": (None, {"learnable": True, "hard_weight": 0.5}),
}
MORE_CALLS = "it never materializes a full softmax, which costs about 30 torch calls, or 0.1 ms"
FULL_LOGITS = {
    "cause": "it reads 64 kB of logits for each token and takes their softmax, and only the "
    "student alone uses the fused loss",
    "tolerated": 1.7,
}


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("model", STUDENTS)
def test_a_step_on_cached_logits(time_interleaved, compare, tmp_path, model, kind):
    def create_step(model, objective):
        recipe = Recipe(lambda m: torch.optim.AdamW(m.parameters(), fused=True), max_grad_norm=1.0)
        step, stream = apply_recipe(model, recipe, objective=objective), cycle(batches)
        return lambda: step(next(stream))

    (layers, width, classes, rounds), (top_k, options) = STUDENTS[model], CACHES[kind]
    student = partial(Decoder, layers, width, 2, classes, tied=False)
    tokens = torch.randint(classes, (min(rounds, 2**26 // 1024 // classes), 16, 65))
    batches = [(part[:, :-1], part[:, 1:]) for part in tokens]
    # The teacher's logits do not affect the time, so it need not be trained.
    cache = LogitCache.build(tmp_path, Teacher(student()), batches, top_k=top_k)
    distillation = Distillation(student(), cache, DistillationLoss(**options))
    cached = create_step(distillation.model, distillation.objective)
    times = time_interleaved(cached, create_step(student(), Objective()), rounds=rounds, warmup=2)
    row = f"Step on cached logits, {kind}", model, *times, "the student alone"
    compare(*row, at_most=1.15, **(FULL_LOGITS if classes > 10_000 and not top_k else {}))


def compute_kl_div_loss(student, teacher):
    return 4 * F.kl_div(
        (student / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean"
    )


@pytest.mark.parametrize(
    ("tokens", "classes", "rounds"),
    [(32, 10, 200), (128, 1000, 200), (1024, 256, 200), (1024, 32_000, 5), (256, 128_256, 5)],
)
def test_the_loss(time_interleaved, compare, tokens, classes, rounds):
    student, teacher = (create_logits(tokens, classes, seed=s, dtype=torch.float32) for s in (0, 1))
    losses = DistillationLoss(), compute_kl_div_loss, compute_reference_loss
    calls = [partial(compute_loss_and_gradient, loss, student, teacher) for loss in losses]
    (result, *expected), (peak, *their_peaks) = zip(*map(measure_peak, calls), strict=True)
    torch.testing.assert_close([result] * 2, expected, rtol=1e-3, atol=1e-7)
    ours, *theirs = time_interleaved(*calls, rounds=rounds, warmup=2)

    size, peer = f"{tokens:,} x {classes:,}", {"peer": "`kl_div`", "package": "torch"}
    target = {"at_least": 2}
    if classes < 10_000:  # on 32 x 10 nothing but the calls is timed, so it has no target
        target = {"cause": MORE_CALLS} | ({"at_least": 1, "tolerated": 0.67} if tokens > 32 else {})
    compare("Distillation loss", size, ours, min(theirs, key=statistics.median), **peer, **target)
    if classes > 10_000:
        compare("Distillation loss, memory", size, peak, min(their_peaks), **peer, unit="bytes")
