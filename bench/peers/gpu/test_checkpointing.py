"""An eager bf16 training step under each checkpointing policy, and under torch's checkpoint."""

from functools import partial

from torch.utils.checkpoint import checkpoint

from nexus.training import SelectiveCheckpointConfig
from peers.gpu.cases import Case, Row
from peers.gpu.models import TRAINING_TOLERANCES
from peers.gpu.test_step import BF16, create_contender, create_nexus_step


def create_step_with_torch_checkpoint(model, device, **options):
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return create_nexus_step(model, device, **options)


def build_case(model, batch_shape, gigabytes):
    create = partial(create_contender, model, batch_shape, precision=BF16)
    contenders = {
        "no checkpointing": create(create_nexus_step),
        "`checkpoint`": create(create_step_with_torch_checkpoint, "torch"),
    }
    for policy in ("all", "heavy_ops"):
        config = SelectiveCheckpointConfig(policy)
        contenders[f"policy `{policy}`"] = create(create_nexus_step, checkpointing=config)
    heavy_ops = partial(Row, "Step with checkpointing `heavy_ops`", "policy `heavy_ops`")
    rows = [
        heavy_ops(("no checkpointing",), at_least=1 / 1.3),
        heavy_ops(("policy `all`", "`checkpoint`"), at_least=1),
        Row("Step with checkpointing `all`", "policy `all`", ("`checkpoint`",), at_least=1),
        Row("Memory with `all`", "policy `all`", ("`checkpoint`",), metric="peak_bytes"),
    ]
    size = f"{model}, {batch_shape[0]} x {batch_shape[1]:,} tokens"
    return Case(size, contenders, "no checkpointing", TRAINING_TOLERANCES, rows, gigabytes)


def test_eager_checkpointing(run_part, is_tiny):
    workload = ("tiny", (2, 16)) if is_tiny else ("llama-1b", (4, 2048))
    run_part(build_case(*workload, gigabytes=45))
