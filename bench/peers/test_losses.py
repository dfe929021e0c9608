"""The forward and backward time of each loss and of its peer, interleaved on the same features.

Extra memory is the allocator's peak above the two inputs, so it includes their gradients.
"""

from functools import partial

import pytest
import torch

from nexus.training.losses import InfoNCELoss, SigmoidContrastiveLoss, VICRegLoss
from tests.support.peak_memory import measure_peak
from tests.support.reference_losses import (
    CONTRASTIVE,
    assert_near,
    compute_loss_and_gradients,
    create_reference_loss,
    make_features,
)

NAMES = {InfoNCELoss: "InfoNCE", SigmoidContrastiveLoss: "SigLIP", VICRegLoss: "VICReg"}


@pytest.fixture
def benchmark_loss(time_interleaved, compare):
    def run(loss_class, rows, width, rounds, min_speedup=1, min_memory_ratio=None, **peer_options):
        a, b = make_features(rows, width, torch.float32)
        losses = loss_class(), create_reference_loss(loss_class, **peer_options)
        calls = [partial(compute_loss_and_gradients, loss.float(), a, b) for loss in losses]
        results, peaks = zip(*map(measure_peak, calls), strict=True)  # also the warm-up
        assert_near(*results, 1e-3)
        times = time_interleaved(*calls, rounds=rounds, warmup=0)

        label, size = f"{NAMES[loss_class]} loss", f"{rows:,} x {width:,}"
        name = "lightly" if loss_class is VICRegLoss else "open_clip"
        against = {
            "peer": f"{name}, in chunks" if peer_options else name,
            "package": name.replace("open_clip", "open-clip-torch"),
        }
        compare(label, size, *times, **against, at_least=min_speedup)
        if min_memory_ratio:
            compare(
                f"{label}, memory", size, *peaks, **against, unit="bytes", at_least=min_memory_ratio
            )

    return run


@pytest.mark.parametrize("loss_class", CONTRASTIVE)
def test_large_batch(benchmark_loss, loss_class):
    benchmark_loss(loss_class, 16_384, 512, rounds=2, min_speedup=2, min_memory_ratio=20)


@pytest.mark.parametrize("loss_class", CONTRASTIVE)
@pytest.mark.parametrize(
    ("rows", "width", "rounds"), [(256, 512, 200), (1500, 768, 9), (5000, 128, 3)]
)
def test_other_batches(benchmark_loss, loss_class, rows, width, rounds):
    benchmark_loss(loss_class, rows, width, rounds)


def test_siglip_against_chunked_open_clip(benchmark_loss):
    benchmark_loss(
        SigmoidContrastiveLoss, 16_384, 512, rounds=2, min_memory_ratio=1, chunk_size=256
    )


@pytest.mark.parametrize(
    ("rows", "width", "rounds"), [(256, 512, 100), (4096, 512, 9), (512, 4096, 3)]
)
def test_vicreg(benchmark_loss, rows, width, rounds):
    benchmark_loss(VICRegLoss, rows, width, rounds)
