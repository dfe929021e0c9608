"""Times a training step under each policy against no checkpointing and torch's checkpointing."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from nexus.training import Recipe, SelectiveCheckpointConfig, apply_recipe
from nexus.training.gradient_methods.recompute.verification import INITIAL_PASS_COUNT
from nexus_bench.workloads.decoder import Decoder

MATMUL_OPS = [
    torch.ops.aten.mm.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
]
NEXUS_POLICIES = {
    "none": None,
    "all": SelectiveCheckpointConfig("all"),
    "heavy_ops": SelectiveCheckpointConfig("heavy_ops"),
    "auto": SelectiveCheckpointConfig("auto"),
    "custom": SelectiveCheckpointConfig("custom", keep_ops=MATMUL_OPS),
}
TORCH_VARIANTS = {
    "`checkpoint`": {},
    "selective `checkpoint`": {
        "context_fn": partial(create_selective_checkpoint_contexts, MATMUL_OPS)
    },
}
SMALL_WIDTH_CAUSE = (
    "it adds 12% of FLOPs, but at this width the recomputed norms and activation functions and "
    "the Python overhead cost more"
)
VERIFICATION_CAUSE = "it also restores module state, and verifies each recomputed tensor"


def build_step(baseline, name):
    model = copy.deepcopy(baseline)
    for block in model.blocks if name in TORCH_VARIANTS else ():
        block.forward = partial(
            checkpoint, block.forward, use_reentrant=False, **TORCH_VARIANTS[name]
        )
    recipe = Recipe(
        lambda model: torch.optim.AdamW(model.parameters(), fused=True),
        checkpointing=NEXUS_POLICIES.get(name),
    )
    return apply_recipe(model, recipe)


def time_steps(time_interleaved, names, layers, width, batch_shape, rounds):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    baseline = Decoder(layers, width, heads=4, vocab_size=256, tied=False)
    batch = tuple(torch.randint(256, (2, *batch_shape)))
    steps = [partial(build_step(baseline, name), batch) for name in names]
    seconds = time_interleaved(*steps, rounds=rounds, warmup=INITIAL_PASS_COUNT)
    return dict(zip(names, seconds, strict=True))


@pytest.mark.parametrize(
    ("layers", "width", "batch_size"), [(12, 128, 8), (12, 256, 4), (2, 768, 4)]
)
def test_step_time_of_each_policy(time_interleaved, compare, layers, width, batch_size):
    names = NEXUS_POLICIES | TORCH_VARIANTS
    seconds = time_steps(time_interleaved, names, layers, width, (batch_size, 128), rounds=9)

    def compare_policy(policy, other, peer, **options):
        title = f"Step with checkpointing `{policy}`"
        size = f"{layers} layers of {width}, one thread"
        compare(title, size, seconds[policy], seconds[other], peer, **options)

    compare_policy(
        "heavy_ops", "none", "no checkpointing", at_most=1.3, cause=SMALL_WIDTH_CAUSE, tolerated=1.4
    )
    compare_policy("auto", "none", "no checkpointing")
    compare_policy("heavy_ops", "all", "policy `all`", at_least=1)
    whole, selective = TORCH_VARIANTS
    peer = {"package": "torch", "cause": VERIFICATION_CAUSE}
    compare_policy("heavy_ops", whole, whole, at_least=1, tolerated=0.97, **peer)
    compare_policy("all", whole, whole, at_least=1, tolerated=0.94, **peer)
    compare_policy("custom", selective, selective, **peer)


def test_host_time(time_interleaved, compare):
    """With tiny tensors the step is all host time, as it is on a launch-bound GPU."""
    pairs = dict(zip(("all", "custom"), TORCH_VARIANTS, strict=True))
    seconds = time_steps(time_interleaved, [*pairs, *TORCH_VARIANTS], 12, 16, (1, 4), rounds=30)
    for policy, variant in pairs.items():
        title, size = f"Host time with checkpointing `{policy}`", "12 layers of 16, 4 tokens"
        options = {"package": "torch", "cause": VERIFICATION_CAUSE}
        compare(title, size, seconds[policy], seconds[variant], variant, **options)
