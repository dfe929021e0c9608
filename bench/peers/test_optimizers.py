"""The step time of each optimizer and of its peers, with equal settings and interleaved steps.

heavyball compiles for minutes when there are many shapes, so on models other than the 28M one it is
only in the slow runs.
"""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import heavyball
import lion_pytorch
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import timm.optim
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from nexus.training._utils.device_profile import get_device_profile
from nexus.training.optimizers import SOAP, Lion, Muon, Prodigy, ScheduleFreeAdamW, Sophia
from nexus.training.schedulers import WarmupCosineScheduler

PERIOD = 10  # of SOAP's refresh


def make_transformer_shapes(layers, width):
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return layers * [*matrices, (width,), (width,)]


def make_resnet_shapes(blocks):
    shapes, in_channels = [], 3
    for channels in [16] + 2 * blocks * [16] + 2 * blocks * [32] + 2 * blocks * [64]:
        shapes += [(channels, in_channels, 3, 3), (channels,), (channels,)]
        in_channels = channels
    return [*shapes, (10, 64), (10,)]


def make_language_model_shapes(layers, width, vocabulary):
    """Return untuned shapes, with grouped queries, biases and sizes that no tile divides."""
    hidden, shared = 8 * width // 3, width // 5
    matrices = [(width, width), (shared, width), (shared, width), (width, width)]
    matrices += [(hidden, width), (hidden, width), (width, hidden)]
    return [(vocabulary, width), *layers * [*matrices, *[shape[:1] for shape in matrices]]]


LARGE, UNALIGNED = "28M weights", "5M weights, odd shapes"
MODELS = {
    LARGE: make_transformer_shapes(4, 768),
    UNALIGNED: make_language_model_shapes(3, 330, 5003),
    "1M weights": make_transformer_shapes(5, 128),
    "130k weights": [*make_transformer_shapes(2, 64), (256, 64), (256, 64), (64,)],
    "ResNet-56": make_resnet_shapes(9),
}


def build_sophia(params, **options):
    optimizer = Sophia(params, **options)
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer.update_hessian(tokens=1)
    return optimizer


def set_train_mode(optimizer):
    optimizer.train()
    return optimizer


class TorchMuon:
    """torch's Muon takes only matrices, so kernels are flattened and vectors use fused AdamW."""

    def __init__(self, params, **options):
        for param in params:
            param.data = param.data.flatten(1) if param.ndim > 2 else param.data
        self.muon = torch.optim.Muon([p for p in params if p.ndim == 2], **options)
        self.adamw = torch.optim.AdamW([p for p in params if p.ndim == 1], fused=True)

    def step(self):
        self.muon.step()
        self.adamw.step()


@pytest.fixture(autouse=True)
def patch_peer_matmul_dtype():
    """Replace the peers' hard-coded bf16, which would be unfairly slow where it is emulated."""
    dtype = get_device_profile(torch.device("cpu")).matmul_dtype
    iterate = timm.optim.muon.zeropower_via_newtonschulz
    with (
        mock.patch("timm.optim.muon.zeropower_via_newtonschulz", partial(iterate, dtype=dtype)),
        mock.patch("torch.Tensor.bfloat16", lambda tensor: tensor.to(dtype)),
    ):
        yield


@dataclass(frozen=True)
class Benchmark:
    settings: dict
    ours: Callable
    peers: dict[str, Callable]  # by package
    speedups: dict[str, float]  # the targets at 28M, over a named peer or the "fastest"
    other_speedup: float | None = 1.0  # over the fastest, on the other models
    rounds: tuple[int, int] = (20, 100)  # at 28M, and on the other models
    warmup: int = 3
    period: int = 1  # of steps that are timed together
    baseline_name: str | None = None  # the peer's name, if it is another algorithm


BENCHMARKS = {
    "Lion": Benchmark(
        {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.1},
        Lion,
        {
            "lion-pytorch": lion_pytorch.Lion,
            "timm": timm.optim.Lion,
            "pytorch-optimizer": pytorch_optimizer.Lion,
        },
        {"fastest": 2},
    ),
    "Prodigy": Benchmark(
        {"lr": 1.0, "weight_decay": 0.1},
        Prodigy,
        {"prodigyopt": prodigyopt.Prodigy},
        {"fastest": 2},
    ),
    "Schedule-Free": Benchmark(
        {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1},
        ScheduleFreeAdamW,
        {
            "schedulefree": lambda p, **o: set_train_mode(schedulefree.AdamWScheduleFree(p, **o)),
            "heavyball": lambda p, **o: set_train_mode(heavyball.SFAdamW(p, **o)),
        },
        {"fastest": 3},
    ),
    # Sophia has no peer to install. Its target holds where nexus compiles too.
    "Sophia": Benchmark(
        {"lr": 1e-4, "weight_decay": 0.1},
        build_sophia,
        {"torch": partial(torch.optim.AdamW, fused=True)},
        {"fastest": 1 / 1.1},
        other_speedup=None,
        baseline_name="fused AdamW",
    ),
    "Muon": Benchmark(
        {"lr": 0.02, "weight_decay": 0.1, "nesterov": True, "adjust_lr_fn": "original"},
        Muon,
        {"torch": TorchMuon, "timm": timm.optim.Muon},
        {"torch": 2, "fastest": 1.5},
        rounds=(5, 20),
        warmup=1,
    ),
    "SOAP": Benchmark(
        {"lr": 3e-3, "betas": (0.95, 0.95), "weight_decay": 0.01, "precondition_frequency": PERIOD},
        partial(SOAP, max_precond_dim=1024),
        {
            "heavyball": partial(heavyball.SOAP, max_precond_dim=1024, merge_dims=False),
            "pytorch-optimizer": partial(pytorch_optimizer.SOAP, max_precondition_dim=1024),
        },
        {"fastest": 2},
        rounds=(1, 3),
        warmup=PERIOD + 1,  # heavyball compiles again at its first refresh
        period=PERIOD,
    ),
}

EAGER = "below 4M weights it runs eagerly, with as many passes as the peer and a fixed cost on top"
MATMULS = (
    "nearly all of it is bf16 matmuls, symmetry saves only a quarter of them, and "
    "the Gram form, which saves more, had up to 1.6 times torch's error in bf16"
)
MEMORY = "it needs a sum over all weights before it moves one, so it reads memory twice"
ONE_PASS = "it is one pass over memory, and takes about as long as fused AdamW's"
ROTATIONS = "its time is fp32 matmuls and QR factorizations, and 16 bits would change the steps"

# The cause of a missed target, and the fraction of that target that is still required.
CAUSES = {
    ("Prodigy", LARGE): (MEMORY, 0.8),
    ("Schedule-Free", LARGE): (ONE_PASS, 0.95),
    ("Muon", LARGE): (MATMULS, 0.5),
    ("Muon", UNALIGNED): (MATMULS, 0.8),
    ("SOAP", LARGE): (ROTATIONS, 0.7),
    **{
        (method, model): (EAGER, 0.7)
        for method in ("Lion", "Prodigy", "Schedule-Free")
        for model in ("1M weights", "130k weights")
    },
}


class StepTimer:
    def __init__(self, build, shapes, settings):
        torch.manual_seed(0)
        self.params = [torch.randn(shape).mul_(0.02).requires_grad_() for shape in shapes]
        self.optimizer = build(self.params, **settings)
        self.grads = [torch.empty_like(param) for param in self.params]
        self.noise = 0.01 * torch.randn(2 * max(param.numel() for param in self.params))
        self.random = random.Random(0)

    def time_step(self):
        """Time one step with fresh gradients, since some peers overwrite or free theirs."""
        for param, grad in zip(self.params, self.grads, strict=True):
            start = self.random.randrange(grad.numel())
            param.grad = grad.copy_(self.noise[start : start + grad.numel()].view_as(grad))
        start = time.perf_counter()
        self.optimizer.step()
        return time.perf_counter() - start


def measure_step_times(benchmark, shapes, builders, rounds):
    """Return, for each builder, the mean step time of each period."""
    timers = [StepTimer(build, shapes, benchmark.settings) for build in builders]
    steps = range(benchmark.warmup + rounds * benchmark.period)
    seconds = torch.tensor([[timer.time_step() for timer in timers] for _ in steps])
    return seconds[benchmark.warmup :].view(rounds, benchmark.period, -1).mean(1).T.tolist()


def run_benchmark(compare, method, model, packages):
    benchmark, is_large = BENCHMARKS[method], model == LARGE
    builders = [benchmark.ours, *(benchmark.peers[package] for package in packages)]
    ours, *other_times = measure_step_times(
        benchmark, MODELS[model], builders, benchmark.rounds[not is_large]
    )
    peer_times = dict(zip(packages, other_times, strict=True))
    fastest = min(peer_times, key=lambda package: statistics.median(peer_times[package]))
    cause, min_fraction = CAUSES.get((method, model), (None, 1))
    targets = benchmark.speedups if is_large else {"fastest": benchmark.other_speedup}
    for peer, target in targets.items():
        package = fastest if peer == "fastest" else peer
        row = f"{method} step", model, ours, peer_times[package], benchmark.baseline_name or package
        compare(
            *row,
            package=package,
            at_least=target,
            cause=cause,
            tolerated=min_fraction * (target or 0),
        )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("method", BENCHMARKS)
def test_step(compare, method, model):
    packages = [name for name in BENCHMARKS[method].peers if model == LARGE or name != "heavyball"]
    run_benchmark(compare, method, model, packages)


@pytest.mark.slow
@pytest.mark.parametrize("model", [model for model in MODELS if model != LARGE])
@pytest.mark.parametrize(
    "method", [name for name in BENCHMARKS if "heavyball" in BENCHMARKS[name].peers]
)
def test_step_against_heavyball(compare, method, model):
    run_benchmark(compare, method, model, ["heavyball"])


def test_prodigy_against_memory_bandwidth(time_interleaved, compare):
    """Each of its two passes reads four tensors, as a step of fused AdamW does."""
    builders = Prodigy, partial(torch.optim.AdamW, fused=True)
    ours, fused = (StepTimer(build, MODELS[LARGE], {}) for build in builders)
    for timer in (ours, fused):
        timer.time_step()
    prodigy_times, peer_times = time_interleaved(
        ours.optimizer.step, fused.optimizer.step, rounds=9
    )
    twice = [2 * seconds for seconds in peer_times]
    compare("Prodigy step", LARGE, prodigy_times, twice, "two fused AdamW steps", cause=MEMORY)


def test_muon_against_peak_matmul_throughput(time_interleaved, compare):
    timer = StepTimer(Muon, MODELS[LARGE], BENCHMARKS["Muon"].settings)
    with FlopCounterMode(display=False) as counter:
        timer.time_step()
    left = torch.randn(3072, 768).to(get_device_profile(torch.device("cpu")).matmul_dtype)
    count = round(counter.get_total_flops() / (2 * left.numel() * 768))

    def run_matmuls():
        for _ in range(count):
            left @ left[:768]

    seconds = time_interleaved(timer.optimizer.step, run_matmuls, rounds=3)
    compare("Muon step", LARGE, *seconds, "its FLOPs as large plain matmuls", cause=MATMULS)


def test_schedule(time_interleaved, compare):
    def make_stepper(schedule):
        optimizer = torch.optim.SGD([{"params": torch.zeros(1)}, {"params": torch.zeros(1)}])
        scheduler = schedule(optimizer, 1000, 100_000)
        optimizer.step()
        return lambda: [scheduler.step() for _ in range(1000)]

    schedules = WarmupCosineScheduler, transformers.get_cosine_schedule_with_warmup
    compare(
        "Cosine schedule",
        "1,000 steps",
        *time_interleaved(*map(make_stepper, schedules), rounds=20),
        "transformers",
        package="transformers",
    )
