"""The models of the GPU benchmarks, which have random weights and need no download."""

import torch

from nexus_bench.workloads.decoder import Decoder
from peers.gpu.processes import Workload

DECODERS = {
    "tiny": {"layers": 2, "width": 32, "heads": 2, "vocab_size": 4096, "tied": False},
    "gpt-small": {"layers": 4, "width": 128, "heads": 4, "vocab_size": 256, "tied": False},
    "gpt2-124m": {"layers": 12, "width": 768, "heads": 12, "vocab_size": 50304, "tied": True},
    "llama-1b": {"layers": 18, "width": 2048, "heads": 16, "vocab_size": 32000, "tied": False},
}
TRAINING_TOLERANCES = {"first loss": 0.005, "decrease of the loss": 0.2}


def build_decoder(name, device, **overrides):
    with torch.device(device):
        return Decoder(**DECODERS[name] | overrides)


def start_training(run_step):
    """Run the first steps of `run_step`, which trains on one batch and returns its loss."""
    first, *_, last = (float(run_step()) for _ in range(4))
    return Workload(run_step, {"first loss": [first], "decrease of the loss": [first - last]})
