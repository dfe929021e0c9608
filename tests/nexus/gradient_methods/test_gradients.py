"""Checkpointing gives the same gradients, module state and RNG state as plain autograd."""

import copy
import gc
import inspect
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nexus.training import CheckpointPolicy, SelectiveCheckpoint, SelectiveCheckpointConfig
from nexus.training.gradient_methods import apply_selective_checkpointing
from nexus_bench.harness.probes.memory_tracker import StorageTracker
from tests.support.checkpointing import (
    POLICIES,
    BlockStack,
    InputMutatingBlock,
    RandomInPlaceBlock,
    assert_bitwise_equal,
    build_decoder,
    copy_with_checkpointing,
    count_step_flops,
    generate_tokens,
    run_passes,
)

each_policy = pytest.mark.parametrize("config", POLICIES.values(), ids=POLICIES)


def build_random_stack(layers=4):
    torch.manual_seed(0)
    return BlockStack(RandomInPlaceBlock(8) for _ in range(layers)), torch.randn(32, 8)


@each_policy
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["fp32", "autocast"])
def test_dropout_mutations_and_batch_norm_match_autograd(config, dtype):
    model, x = build_random_stack()
    assert_bitwise_equal(
        run_passes(copy_with_checkpointing(model, config), x, dtype=dtype),
        run_passes(model, x, dtype=dtype),
    )


@each_policy
def test_decoder_matches_autograd(config):
    model = build_decoder()
    assert_bitwise_equal(
        run_passes(copy_with_checkpointing(model, config), generate_tokens()),
        run_passes(model, generate_tokens()),
    )


LINEAR_CALLS = {
    "3-d": lambda layer, x: layer(x),
    "4-d": lambda layer, x: layer(x[None])[0],
    "strided": lambda layer, x: layer(x.transpose(0, 1)).transpose(0, 1),
    "mutated": lambda layer, x: layer(x).mul_(2),
    "vmap": lambda layer, x: torch.vmap(layer)(x[None])[0],
}


class LinearBlock(nn.Module):
    def __init__(self, call, bias):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias) for _ in range(3))
        self.layers[1].weight.requires_grad_(False)
        self.call = call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x).sin()
        return x


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["fp32", "autocast"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("call", LINEAR_CALLS)
def test_cached_linear_layers_match_autograd_and_are_not_recomputed(call, bias, dtype):
    model = nn.Sequential(*(LinearBlock(LINEAR_CALLS[call], bias) for _ in range(2)))
    x = torch.randn(2, 5, 8)
    config = SelectiveCheckpointConfig("heavy_ops", max_recompute=0)
    checkpointed = copy_with_checkpointing(model, config)
    assert_bitwise_equal(
        run_passes(checkpointed, x, dtype=dtype), run_passes(model, x, dtype=dtype)
    )
    assert count_step_flops(checkpointed, x) == count_step_flops(model, x)


def test_cached_result_of_a_no_grad_linear_may_be_mutated_with_gradients():
    def add_to_frozen_result(layer, x):
        with torch.no_grad():
            y = layer(x)
        return y.add_(x * layer.weight[0])

    model = nn.Sequential(*(LinearBlock(add_to_frozen_result, False) for _ in range(2)))
    x = torch.randn(2, 5, 8)
    assert_bitwise_equal(
        run_passes(copy_with_checkpointing(model, POLICIES["custom"]), x), run_passes(model, x)
    )


def test_frozen_attention_runs_the_same_kernels_in_both_passes():
    """Without a function mode, torch selects a fused kernel for such a layer."""
    torch.manual_seed(0)
    frozen = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)
    layers, x = nn.Sequential(frozen, nn.Linear(16, 16)), torch.randn(2, 8, 16)
    inputs = []
    layers[1].register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    SelectiveCheckpoint(POLICIES["all"])(layers, x).sum().backward()
    assert_bitwise_equal(*inputs)


@settings(max_examples=15)
@given(st.sets(st.sampled_from(["mm", "addmm", "rand_like", "tanh", "add", "mul"]), min_size=1))
def test_any_operators_can_be_cached(names):
    """Skipping `rand_like` must not shift the masks of the dropouts after it."""
    model, x = build_random_stack(layers=2)
    config = SelectiveCheckpointConfig("custom", keep_ops=[f"aten.{name}" for name in names])
    assert_bitwise_equal(
        run_passes(copy_with_checkpointing(model, config), x), run_passes(model, x)
    )


@each_policy
def test_input_mutation_matches_autograd(config):
    model, x = BlockStack(InputMutatingBlock(8, 8, False) for _ in range(4)), torch.randn(32, 8)
    assert_bitwise_equal(
        run_passes(copy_with_checkpointing(model, config), x), run_passes(model, x)
    )


def test_caller_may_mutate_a_cached_result():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)

    def block(x):
        y = layer(x)
        return y, (2 * y).sin()

    def compute_gradient(y, z):
        return torch.autograd.grad((y.add_(1) * z).sum(), layer.weight)

    checkpoint = SelectiveCheckpoint(SelectiveCheckpointConfig("custom", keep_ops="aten.addmm"))
    assert_bitwise_equal(compute_gradient(*checkpoint(block, x)), compute_gradient(*block(x)))


@each_policy
def test_repeated_and_second_order_backward_match_autograd(config):
    def compute_derivatives(model, x):
        model(x)
        torch.manual_seed(1)
        loss, weights = model(x).square().sum(), list(model.parameters())
        first = torch.autograd.grad(loss, weights, create_graph=True)
        again = torch.autograd.grad(loss, weights, retain_graph=True)
        return first, again, torch.autograd.grad(sum(g.square().sum() for g in first), weights)

    model, x = build_random_stack()
    assert_bitwise_equal(
        compute_derivatives(copy_with_checkpointing(model, config), x),
        compute_derivatives(model, x),
    )


@each_policy
def test_frozen_layers_match_autograd(config):
    model = build_decoder()
    nn.ModuleList([model.embedding, model.blocks[0], model.blocks[2]]).requires_grad_(False)
    assert_bitwise_equal(
        run_passes(copy_with_checkpointing(model, config), generate_tokens()),
        run_passes(model, generate_tokens()),
    )


@pytest.mark.parametrize("policy", CheckpointPolicy)
def test_single_calls_match_autograd(policy):
    options = {"keep_ops": [torch.ops.aten.bmm.default]} if policy == "custom" else {}
    checkpoint = SelectiveCheckpoint(SelectiveCheckpointConfig(policy=policy, **options))
    attention = nn.MultiheadAttention(16, 2, dropout=0.2)
    x, other = torch.randn(2, 6, 3, 16, requires_grad=True)

    def compute_gradients(call):
        torch.manual_seed(0)
        y, _ = call(attention, x, x, x)
        y, _ = call(attention, y, other, value=other, need_weights=False)
        return torch.autograd.grad(y.square().sum(), [x, other, *attention.parameters()])

    assert_bitwise_equal(
        compute_gradients(checkpoint),
        compute_gradients(lambda f, *args, **kwargs: f(*args, **kwargs)),
    )


def test_single_layer_segments_and_nested_checkpoints_match_autograd():
    inner = SelectiveCheckpoint()

    class Nested(nn.Sequential):
        def forward(self, x):
            return inner(super().forward, x)

    def build_network(container_class):
        torch.manual_seed(0)
        layers = [nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(inplace=True), nn.Dropout(0.2)]
        return nn.Sequential(
            *layers, container_class(*copy.deepcopy(2 * layers)), *copy.deepcopy(layers)
        )

    x = torch.randn(2, 4, 6, 6)
    for name in ("segments", "heavy_ops"):
        model = apply_selective_checkpointing(build_network(Nested), POLICIES[name])
        assert_bitwise_equal(run_passes(model, x), run_passes(build_network(nn.Sequential), x))


@pytest.mark.parametrize("name", ["segments", "heavy_ops", "auto"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_hugging_face_model_matches_autograd_and_disables_its_cache(family, name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 32}
    llama = {"intermediate_size": 48, "num_key_value_heads": 1, "attention_dropout": 0.1}
    config = transformers.AutoConfig.for_model(
        family, **sizes, **(llama if family == "llama" else {}), bos_token_id=0, eos_token_id=0
    )
    baseline = transformers.AutoModelForCausalLM.from_config(config).train()
    model = copy_with_checkpointing(baseline, POLICIES[name])
    baseline.config.use_cache = False  # the cache copies the keys, which changes the last bits
    assert_bitwise_equal(
        run_passes(model, generate_tokens()), run_passes(baseline, generate_tokens())
    )
    assert inspect.signature(model.forward) == inspect.signature(baseline.forward)
    with torch.no_grad():
        assert model(generate_tokens()).past_key_values.get_seq_length() == 16
    with pytest.raises(ValueError, match="use_cache=False"):
        model(generate_tokens(), use_cache=True)


@each_policy
def test_copies_train_their_own_weights(config):
    baseline = build_decoder()
    model = copy_with_checkpointing(baseline, config)
    model(generate_tokens())
    expected = run_passes(baseline, generate_tokens())
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_bitwise_equal(run_passes(duplicate, generate_tokens()), expected)
    assert all(p.grad is None for p in model.parameters())


@each_policy
@pytest.mark.parametrize("backward", [True, False], ids=["after backward", "abandoned"])
def test_memory_is_freed_with_the_graph_without_garbage_collection(config, backward):
    gc.disable()
    try:
        with StorageTracker() as tracker:
            model, inputs = (
                apply_selective_checkpointing(build_decoder(), config),
                generate_tokens(),
            )
            before = tracker.live
            for _ in range(2):
                loss = model(inputs).sum()
                if backward:
                    loss.backward()
                    model.zero_grad()
                else:
                    loss = loss.detach()
                assert tracker.live == before + loss.nbytes
    finally:
        gc.enable()


@pytest.mark.gpu
@each_policy
def test_fused_attention_with_dropout_matches_autograd_on_a_gpu(config):
    """Recomputation skips a cached attention kernel's random numbers, but not later ones."""
    layers = [nn.TransformerEncoderLayer(64, 2, 256, batch_first=True) for _ in range(4)]
    model, x = nn.Sequential(*layers).cuda(), torch.randn(2, 128, 64, device="cuda")
    actual = run_passes(copy_with_checkpointing(model, config), x, dtype=torch.bfloat16)
    # The attention's backward kernel sums in an order that changes from run to run.
    torch.testing.assert_close(
        actual, run_passes(model, x, dtype=torch.bfloat16), rtol=0.02, atol=1e-4
    )
