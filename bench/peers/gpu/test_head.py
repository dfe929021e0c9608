"""The output head and the cross-entropy, forward and backward, on bf16 tensors.

Every contender is exact. Cut Cross-Entropy's gradient filter is therefore off: on random weights it
would skip most of the backward pass.
"""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from nexus.training import losses
from nexus.training._utils.device_profile import get_device_profile, override_device_profile
from peers.gpu.cases import Case, Row
from peers.gpu.processes import Contender, Workload

TIME_CAUSE = (
    "each of its 8 chunks reads and writes the weight's fp32 gradient, which is 17 GB of traffic"
)
MEMORY_CAUSE = (
    "it accumulates the weight's gradient in fp32, which takes 1.05 GB, and a chunk takes 0.54 GB"
)


def create_nexus_loss(**overrides):
    def compute_loss(hidden, weight, targets):
        profile = replace(get_device_profile(hidden.device), **overrides)
        with override_device_profile(hidden.device, profile):
            return losses.linear_cross_entropy(hidden, weight, targets)

    return compute_loss


def create_compiled_loss():
    def compute_loss(hidden, weight, targets):
        return F.cross_entropy(F.linear(hidden, weight).float(), targets)

    return torch.compile(compute_loss)


def create_liger_loss(**options):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss(**options)
    return lambda hidden, weight, targets: loss(weight, hidden, targets)


def create_cut_loss():
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, filter_eps=None)


def build_workload(create_loss, shape, device, **options):
    token_count, width, vocab_size = shape
    hidden = torch.randn(token_count, width, device=device).bfloat16().requires_grad_()
    # Logits with a standard deviation of 3 make the softmax a visible part of the gradients.
    weight = torch.randn(vocab_size, width, device=device).mul_(3 / width**0.5)
    weight = weight.bfloat16().requires_grad_()
    targets = torch.randint(vocab_size, (token_count,), device=device)
    compute_loss = create_loss(**options)

    def run():
        loss = compute_loss(hidden, weight, targets)
        return loss, *torch.autograd.grad(loss, (hidden, weight))

    loss, hidden_grad, weight_grad = run()
    outputs = {
        "loss": [loss.item()],
        "input gradient": hidden_grad[::7, -1].tolist(),
        "weight gradient": weight_grad[::7, -1].tolist(),
    }
    return Workload(run, outputs)


def test_head(run_part, is_tiny):
    shape = (48, 32, 300) if is_tiny else (16_384, 2_048, 128_256)

    def create_contender(create_loss, package=None, needs_cuda=False, **options):
        build = partial(build_workload, create_loss, shape, **options)
        return Contender(build, package, needs_cuda)

    peers = {
        "compiled torch": create_contender(create_compiled_loss, "torch"),
        "Liger": create_contender(create_liger_loss, "liger-kernel", True),
        "Liger with fp32 accumulation": create_contender(
            create_liger_loss, "liger-kernel", True, accum_dtype=torch.float32
        ),
        "Cut Cross-Entropy": create_contender(create_cut_loss, "cut-cross-entropy", True),
    }
    ours = {"Nexus": create_contender(create_nexus_loss)}
    rows = [
        Row("Head and loss", "Nexus", tuple(peers), at_least=1, cause=TIME_CAUSE),
        Row(
            "Memory of head and loss",
            "Nexus",
            ("compiled torch",),
            4,
            "temporary_bytes",
            MEMORY_CAUSE,
        ),
        Row("Memory of head and loss", "Nexus", tuple(peers)[1:], None, "temporary_bytes"),
    ]
    for exponent in (27, 29):
        name = f"chunks of 2^{exponent} logits"
        ours[name] = create_contender(create_nexus_loss, head_chunk_numel=2**exponent)
        rows.append(Row(f"Head and loss, {name}", name, ("Nexus",)))
        rows.append(
            Row(f"Memory of head and loss, {name}", name, ("Nexus",), metric="temporary_bytes")
        )
    # Liger and Cut Cross-Entropy accumulate gradients in bf16.
    tolerances = {"loss": 0.005, "input gradient": 0.1, "weight gradient": 0.1}
    size = " x ".join(f"{length:,}" for length in shape)
    run_part(Case(size, peers | ours, "compiled torch", tolerances, rows, gigabytes=10))
