"""Times offloading against torch's `save_on_cpu`. Needs a GPU."""

import statistics
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from nexus.training import ActivationOffloader
from nexus.training.loop import cross_entropy
from nexus_bench.workloads.decoder import Decoder

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_half_the_activations_for_half_the_added_time(time_interleaved, compare, dtype):
    torch.manual_seed(0)
    model = Decoder(layers=12, width=2048, heads=16, vocab_size=256, tied=False).to("cuda", dtype)
    batch = tuple(torch.randint(256, (2, 2, 2048), device="cuda"))
    contexts = {
        "baseline": nullcontext,
        "nexus": ActivationOffloader().offload_context,
        "save_on_cpu": partial(torch.autograd.graph.save_on_cpu, pin_memory=True),
    }
    retained = {}

    def run_step(name):
        model.zero_grad()
        before = torch.cuda.memory_allocated()
        with contexts[name]():
            loss = cross_entropy(model, batch)
        retained[name] = torch.cuda.memory_allocated() - before
        loss.backward()
        torch.cuda.synchronize()

    times = time_interleaved(*(partial(run_step, name) for name in contexts), rounds=9, warmup=2)
    baseline_time, nexus_time, peer_time = map(statistics.median, times)
    size = f"12 layers of 2,048, {dtype}"
    retained_bytes = retained["nexus"], retained["baseline"]
    compare(
        "Offloaded activations", size, *retained_bytes, "no offloading", unit="bytes", at_least=2
    )
    added = nexus_time - baseline_time, peer_time - baseline_time
    compare("Time added by offloading", size, *added, "`save_on_cpu`", package="torch", at_most=0.5)
