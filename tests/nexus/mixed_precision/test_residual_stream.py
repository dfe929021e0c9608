"""The cost of a bf16 step, against FSDP2's mixed precision, which is what torchtitan uses."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from nexus.training import Recipe, apply_recipe
from nexus.training._utils.module_tree import find_blocks
from nexus.training.gradient_methods import SelectiveCheckpointConfig
from nexus.training.loop import cross_entropy
from nexus.training.mixed_precision import PrecisionConfig
from nexus_bench.techniques.precision import Bf16Spec, Fp8Spec
from nexus_bench.workloads.decoder import Decoder

CPU = torch.device("cpu")
LENGTH = 35  # no weight has an axis of this size
BATCH = tuple(torch.randint(64, (2, 1, LENGTH), generator=torch.Generator().manual_seed(0)))


def build_model(name):
    torch.manual_seed(0)
    if name == "decoder":
        return Decoder(2, 32, 2, 64, tied=False)
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(name, **sizes, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config)


def build_step(model, checkpointing=None, **options):
    precision = PrecisionConfig("bf16", **options)
    optimizer = lambda model: torch.optim.AdamW(model.parameters(), 3e-3)  # noqa: E731
    return apply_recipe(model, Recipe(optimizer, precision=precision, checkpointing=checkpointing))


def record_stream_dtypes(model, dtype=torch.bfloat16):
    dtypes = set()
    for block in find_blocks(model):
        block.register_forward_hook(
            lambda _, args, output: dtypes.add(tree_leaves(output)[0].dtype)
        )
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        model(BATCH[0])
    return dtypes


class CostCounter(TorchDispatchMode):
    """Counts the bytes of activations that operators move, and the weights that they downcast."""

    def __init__(self):
        super().__init__()
        self.activation_bytes = self.cast_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, output)) if isinstance(t, torch.Tensor)]
        if not func.is_view:
            self.activation_bytes += sum(t.nbytes for t in tensors if LENGTH in t.shape)
        if "copy" in str(func) and {t.dtype for t in tensors} == {torch.float32, torch.bfloat16}:
            source = tensors[0] if "_to_copy" in str(func) else tensors[-1]
            if source.dtype == torch.float32 and LENGTH not in source.shape:
                self.cast_count += sum(t.numel() for t in tensors if t.dtype == torch.bfloat16)
        return output


@pytest.fixture
def world_size():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield 2
    dist.destroy_process_group()


@pytest.mark.parametrize("policy", ["none", "all"])
@pytest.mark.parametrize("name", ["decoder", "llama"])
def test_step_costs_no_more_than_fsdp2_mixed_precision(world_size, name, policy):
    reference = build_model(name)
    mesh = dist.init_device_mesh("cpu", (world_size,))
    for module in [*find_blocks(reference), reference]:
        if policy == "all" and module is not reference:
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
        fully_shard(
            module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        )
    with CostCounter() as expected:
        for _ in range(2):
            cross_entropy(reference, BATCH).backward()

    costs = {}
    for fp32_residual in (False, True):
        model = build_model(name)
        step = build_step(model, SelectiveCheckpointConfig(policy), fp32_residual=fp32_residual)
        with CostCounter() as costs[fp32_residual]:
            step(BATCH, BATCH)
    # The embedding is read in fp32, and checkpointing computes checksums.
    limit = 1.03 * expected.activation_bytes
    assert costs[False].activation_bytes <= limit < costs[True].activation_bytes
    # Each rank of FSDP2 casts only its shard.
    assert 0 < costs[False].cast_count <= world_size * expected.cast_count
    if policy == "none":
        assert costs[False].cast_count <= 2 * sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("name", ["decoder", "llama", "gpt2", "qwen3", "gemma2"])
def test_bf16_stream_keeps_the_loss_and_the_gradients(name):
    reference = build_model(name).eval()
    model = copy.deepcopy(reference)
    PrecisionConfig("bf16").apply(model, CPU)
    assert record_stream_dtypes(copy.deepcopy(model)) == {torch.bfloat16}
    expected = cross_entropy(reference, BATCH)
    assert torch.equal(cross_entropy(model, BATCH), expected)  # no effect without autocast
    with torch.autocast("cpu"):
        loss = cross_entropy(model, BATCH)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)
    actual, exact = (
        torch.cat([grad.flatten() for grad in torch.autograd.grad(value, list(owner.parameters()))])
        for value, owner in ((loss, model), (expected, reference))
    )
    assert actual.dtype == torch.float32
    assert (actual - exact).norm() < 0.02 * exact.norm()


def test_stream_stays_in_fp32_where_bf16_is_unsafe_or_declined():
    with_experts, with_parameter, declined, for_fp16 = (build_model("decoder") for _ in range(4))
    with_experts.blocks[0].experts = nn.ModuleList([nn.Linear(32, 32)])
    with_parameter.blocks[0].gain = nn.Parameter(torch.ones(32))
    for model in (with_experts, with_parameter, for_fp16):
        PrecisionConfig("bf16").apply(model, CPU)
    PrecisionConfig("bf16", fp32_residual=True).apply(declined, CPU)
    for model in (with_experts, with_parameter, declined):
        assert record_stream_dtypes(model) == {torch.float32}
    assert record_stream_dtypes(for_fp16, torch.float16) == {torch.float32}


class SinusoidalModel(nn.Module):
    """A model whose positions take the dtype of the stream."""

    def __init__(self):
        super().__init__()
        decoder = build_model("decoder")
        self.embedding, self.head = decoder.embedding, decoder.head
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32)) for _ in range(2)
        )

    def forward(self, tokens):
        x = self.embedding(tokens)
        x = x + torch.arange(x.shape[1], dtype=x.dtype)[:, None].sin()
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


@pytest.mark.parametrize("is_declared", [False, True])
def test_user_model_keeps_plain_autocast_unless_it_declares_support(is_declared):
    model, tokens = SinusoidalModel(), torch.zeros(1, 300, dtype=torch.long)
    if is_declared:
        model.supports_bf16_residual = True
    with torch.autocast("cpu"):
        expected = model(tokens)
        PrecisionConfig("bf16").apply(model, CPU)
        assert torch.equal(model(tokens), expected) != is_declared


def test_fp64_model_stays_in_fp64():
    model = build_model("decoder").double()
    PrecisionConfig("bf16").apply(model, CPU)
    assert record_stream_dtypes(model) == {torch.float64}


@pytest.mark.parametrize("spec_class", [Bf16Spec, Fp8Spec])
def test_matrix_option_keeps_the_stream_in_fp32(spec_class):
    model, spec = build_model("decoder"), spec_class(fp32_residual=True)
    spec.build().apply(model, CPU)
    assert record_stream_dtypes(model) == {torch.float32}
    assert spec.model_dump()["fp32_residual"]
    assert "fp32_residual" not in spec_class().model_dump()


@pytest.mark.parametrize("name", ["decoder", pytest.param("llama", marks=pytest.mark.slow)])
def test_bf16_stream_compiles_without_a_graph_break(name):
    model = build_model(name)
    PrecisionConfig("bf16").apply(model, CPU)
    torch.compiler.reset()
    with torch.autocast("cpu"):
        loss = cross_entropy(torch.compile(model, backend="eager", fullgraph=True), BATCH)
        assert loss.item() == pytest.approx(cross_entropy(model, BATCH).item(), rel=1e-3)


@pytest.mark.slow
def test_training_reaches_the_loss_of_an_fp32_stream():
    text = torch.tensor(list(b"".join(map(str.encode, [torch.nn.Conv2d.__doc__, nn.LSTM.__doc__]))))
    windows = (text % 64).unfold(0, 33, 1)
    final_losses = []
    for fp32_residual in (False, True):
        step = build_step(build_model("decoder"), fp32_residual=fp32_residual)
        batches = windows[torch.randint(len(windows), (300, 8))]
        losses = [step((batch[:, :-1], batch[:, 1:])).loss for batch in batches]
        final_losses.append(torch.stack(losses[-50:]).mean().item())
    assert final_losses[0] == pytest.approx(final_losses[1], rel=0.01)
    assert final_losses[0] < 0.6 * losses[0]
