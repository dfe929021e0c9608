"""Whatever changes before the backward pass, the gradient is right or `backward()` raises."""

import copy
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointError

from nexus.training import (
    ActivationOffloader,
    CompileConfig,
    Recipe,
    SelectiveCheckpoint,
    apply_recipe,
)
from nexus.training.distributed import (
    ContextParallelConfig,
    FSDP2Config,
    TensorParallelConfig,
)
from nexus.training.gradient_methods import apply_selective_checkpointing
from nexus.training.gradient_methods.recompute import mismatch, verification
from nexus.training.mixed_precision import PrecisionConfig
from tests.support.checkpointing import (
    POLICIES,
    assert_bitwise_equal,
    build_decoder,
    copy_with_checkpointing,
    generate_tokens,
    run_passes,
)
from tests.support.graph_counter import GraphCounter

DIFFERS = "differs from the forward pass"
RECOMPUTING_POLICIES = [name for name in POLICIES if name != "none"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GLOBALS = {}
INITIAL_PASSES = verification.INITIAL_PASS_COUNT  # samples replace checksums after these


@pytest.fixture
def asynchronous_cpu(monkeypatch):
    """The CPU takes a GPU's code path: its tolerances, and results that are read later."""
    monkeypatch.setattr(mismatch, "HOST_DEVICE_TYPES", set())


class ExternalStateBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64, False), nn.Linear(64, 16, False)
        self.config, self.array = SimpleNamespace(scale=1.0), np.ones(64, np.float32)

    def forward(self, x):
        hidden = self.up(x) * GLOBALS["scale"] * self.config.scale
        hidden = hidden + torch.from_numpy(self.array).to(x.device)
        return x + self.down(hidden.sin().tanh())


CHANGES = {
    "global": lambda _: GLOBALS.update(scale=3.0),
    "config": lambda block: setattr(block.config, "scale", 3.0),
    "numpy": lambda block: block.array.fill(3),
    "hook": lambda block: block.up.register_forward_hook(lambda _, __, y: y.flip(0)),
    "weight data": lambda block: block.up.weight.data.neg_(),
}


def compute_gradients(change, configure=lambda model: model, device="cpu"):
    """Return the gradients of a second pass, with `change` between its forward and backward."""
    GLOBALS["scale"] = 1.0
    torch.manual_seed(0)
    model = nn.Sequential(*(ExternalStateBlock() for _ in range(3))).to(device)
    x = torch.randn(32, 16, device=device)
    configure(model)
    model(x)
    loss = model(x).square().sum()
    for block in model:
        change(block)
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("policy", RECOMPUTING_POLICIES)
@pytest.mark.parametrize("change", CHANGES)
def test_change_before_backward_gives_the_right_gradient_or_an_error(change, policy, device):
    configure = partial(apply_selective_checkpointing, config=POLICIES[policy])
    try:
        actual = compute_gradients(CHANGES[change], configure, device)
    except CheckpointError as error:
        assert f"ExternalStateBlock {DIFFERS}" in str(error)  # noqa: PT017
    else:
        assert_bitwise_equal(actual, compute_gradients(CHANGES[change], device=device))


@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize("policy", ["all", "heavy_ops"])
def test_compiled_graph_recomputes_from_the_forward_values(policy):
    def change(block):
        for name in ("global", "config", "numpy", "hook"):
            CHANGES[name](block)

    def configure(model):
        CompileConfig().apply(apply_selective_checkpointing(model, POLICIES[policy]))

    with GraphCounter():
        actual = compute_gradients(change, configure)
    torch.testing.assert_close(actual, compute_gradients(change))


@pytest.mark.parametrize(
    ("change", "policy"), [*((change, "all") for change in CHANGES), ("hook", "heavy_ops")]
)
def test_samples_detect_a_change_that_starts_after_the_initial_passes(change, policy):
    def configure(model):
        apply_selective_checkpointing(model, POLICIES[policy])
        run_passes(model, torch.randn(32, 16), INITIAL_PASSES)

    with pytest.raises(CheckpointError, match=f"ExternalStateBlock {DIFFERS}"):
        compute_gradients(CHANGES[change], configure)


def run_with_transform(x, transform, function=torch.sin):
    """Run a checkpointed `function(x)` whose recomputation gets `transform(x)`, and backward."""
    transforms = iter([torch.clone, transform])
    y = SelectiveCheckpoint(POLICIES["all"])(lambda x: function(next(transforms)(x)), x)
    return torch.autograd.grad(y.abs().sum(), x)


class SaveSecond(torch.autograd.Function):
    """The identity of its first argument, which saves its second."""

    @staticmethod
    def forward(ctx, x, saved):
        ctx.save_for_backward(saved)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        assert len(ctx.saved_tensors) == 1
        return grad, None


def set_element(value, x):
    x = x.clone()
    x[-1, -1] = value
    return x


TRANSFORMS = {
    "negation": torch.neg,
    "permuted rows": lambda x: x.roll(1, 0),
    "permuted columns": lambda x: x.roll(1, 1),
    "one element": partial(set_element, 9.0),
    "nan": partial(set_element, torch.nan),
}


@settings(max_examples=60)
@given(
    st.integers(2, 300),
    st.integers(2, 300),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.cfloat]),
    st.sampled_from(list(TRANSFORMS)),
)
def test_checksum_detects_changes_that_a_norm_misses(row_count, column_count, dtype, transform):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(row_count, column_count, dtype=dtype, generator=generator).requires_grad_()
    run_with_transform(x, torch.clone)
    with pytest.raises(CheckpointError, match=DIFFERS):
        run_with_transform(x, TRANSFORMS[transform])


class SavingBlock(nn.Module):
    """Saves the next tensor of `tensors`, so each pass can save another."""

    def forward(self, x):
        return SaveSecond.apply(x, next(self.tensors))


def create_verified_pass(initial_tensor):
    """Return a function that runs a pass of a block whose initial passes are over."""
    block = SavingBlock()
    model = apply_selective_checkpointing(nn.Sequential(block), POLICIES["all"])

    def run_pass(forward_tensor, recomputed_tensor):
        block.tensors = iter([forward_tensor, recomputed_tensor])
        model(torch.ones(1, device=forward_tensor.device, requires_grad=True)).backward()

    for _ in range(INITIAL_PASSES):
        run_pass(initial_tensor, initial_tensor)
    return run_pass


LAYOUTS = {
    "contiguous": torch.clone,
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.cat([x, x.flip(0)], 1)[:, : x.shape[1]],
}
SAMPLED_DTYPES = [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool]


@settings(max_examples=40)
@given(
    st.tuples(st.integers(128, 300), st.integers(128, 300)),
    st.sampled_from(SAMPLED_DTYPES),
    st.tuples(*2 * [st.sampled_from(list(LAYOUTS))]),
    st.integers(0, 1),
    st.integers(0, 127),
)
def test_samples_detect_a_change_to_any_row_or_column(shape, dtype, layouts, dim, index):
    x = torch.randint(2, shape, generator=torch.Generator().manual_seed(0)).float()
    changed = x.clone()
    changed.select(dim, index).logical_not_()
    forward_layout, recomputed_layout = (LAYOUTS[name] for name in layouts)
    run_pass = create_verified_pass(saved := forward_layout(x.to(dtype)))
    run_pass(saved, recomputed_layout(x.to(dtype)))
    with pytest.raises(CheckpointError, match=DIFFERS):
        run_pass(saved, recomputed_layout(changed.to(dtype)))


def test_periodic_checksums_detect_an_element_that_no_sample_contains():
    x = torch.ones(128, 129)
    run_pass, changed = create_verified_pass(x), set_element(9.0, x)
    for _ in range(verification.CHECKSUM_INTERVAL - INITIAL_PASSES):
        run_pass(x, changed)
    with pytest.raises(CheckpointError, match=DIFFERS):
        run_pass(x, changed)


def test_tensor_that_is_saved_twice_is_compared_in_both_positions():
    x = torch.randn(8, 8, requires_grad=True)

    def run_with_second_use(transform):
        transforms = iter([lambda x: x, transform])
        checkpoint = SelectiveCheckpoint(POLICIES["all"])
        checkpoint(lambda x: x.sin() + next(transforms)(x).cos(), x).sum().backward()

    run_with_second_use(torch.clone)
    with pytest.raises(CheckpointError, match=DIFFERS):
        run_with_second_use(torch.t)


def test_saved_tensor_whose_storage_is_freed_in_the_block_is_not_read():
    """FSDP2 frees a gathered weight after its module has run, and refills it for backward."""
    weight, x = torch.full((256,), 2.0), torch.ones(256, requires_grad=True)

    def block(x):
        y = x * weight
        weight.untyped_storage().resize_(0)
        return y

    y = SelectiveCheckpoint(POLICIES["all"])(block, x)
    weight.untyped_storage().resize_(weight.nbytes)
    weight.fill_(2)
    assert_bitwise_equal(torch.autograd.grad(y.sum(), x)[0], weight)


def test_values_are_compared_by_index_and_not_by_memory_layout():
    x = torch.randn(64, 64, requires_grad=True)
    run_with_transform(x, lambda x: x.T.contiguous().T)
    with pytest.raises(CheckpointError, match=DIFFERS):
        run_with_transform(x, torch.t)


def test_checksum_does_not_materialize_an_expanded_tensor():
    """Fused attention saves its mask expanded to all heads."""
    x = torch.randn(64, 64, requires_grad=True)

    def save_expanded(x):
        return SaveSecond.apply(x, x.detach()[:, None].expand(64, 2**40, 64))

    run_with_transform(x, torch.clone, save_expanded)
    with pytest.raises(CheckpointError, match=DIFFERS):
        run_with_transform(x, torch.neg, save_expanded)


def test_nan_in_both_passes_is_no_error():
    x = set_element(torch.nan, torch.randn(64, 64)).requires_grad_()
    assert run_with_transform(x, torch.clone)[0].isnan().sum() == 1


def test_masked_logits_do_not_hide_a_change():
    def reduce_masked(x):
        return x.masked_fill(torch.arange(64) % 2 == 0, -torch.inf).logsumexp(-1)

    x = torch.randn(64, 64, requires_grad=True)
    with pytest.raises(CheckpointError, match=DIFFERS):
        run_with_transform(x, lambda x: x.roll(2, 1), reduce_masked)


def test_changed_scalar_that_no_saved_tensor_shows_gives_the_right_gradient():
    x, scales = torch.randn(8, requires_grad=True), iter([2.0, 5.0])
    y = SelectiveCheckpoint(POLICIES["all"])(lambda x: x.pow(scale := next(scales)) * scale, x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 4 * x)


@pytest.mark.parametrize(
    ("second", "message"), [(torch.neg, "saved 0 tensors, not 1"), (lambda x: x[:2].sin(), "Size")]
)
def test_different_operators_are_an_error_in_every_backward_pass(second, message):
    functions, x = iter([torch.sin, second, second]), torch.ones(4, requires_grad=True)
    y = SelectiveCheckpoint(POLICIES["all"])(lambda x: next(functions)(x), x)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=message):
            y.sum().backward(retain_graph=True)


def test_mutating_a_saved_tensor_is_an_error_as_without_checkpointing():
    x = torch.ones(4, requires_grad=True)
    y = SelectiveCheckpoint(POLICIES["all"])(lambda x: x.exp().add_(1).sin(), x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_kernel_that_overwrites_a_cached_result_is_an_error():
    def block(x):
        y = x @ x
        y.detach().numpy()[:] *= 2  # as a custom kernel does, outside torch's operators
        return y.sin()

    y = SelectiveCheckpoint(POLICIES["custom"])(block, torch.randn(8, 8, requires_grad=True))
    with pytest.raises(CheckpointError, match=DIFFERS):
        y.sum().backward()


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def compute_ctc_loss(x):
    targets = torch.ones(4, 2, dtype=torch.long, device=x.device)
    return F.ctc_loss(x.log_softmax(-1), targets, [8, 5, 6, 4], [2, 1, 2, 1])


def compute_unreduced_loss(x):
    return F.cross_entropy(x, x.new_zeros(8, 16, dtype=torch.long), reduction="none")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "build_function",
    [
        lambda device: Recurrent(16, 16, device=device),
        lambda device: nn.BatchNorm1d(4, device=device),
        lambda device: nn.InstanceNorm1d(4, track_running_stats=True, device=device),
        lambda device: nn.TransformerEncoderLayer(16, 2, 32, 0.0, device=device),
        lambda device: lambda x: F.embedding_bag(x[0].argmax(1).view(2, 2), x.view(-1, 16)),
        lambda device: lambda x: torch.eye(32, device=device).to_sparse() @ x.view(32, 16),
        lambda device: torch.vmap(torch.sin),
        lambda _: compute_ctc_loss,
        lambda _: compute_unreduced_loss,
    ],
    ids=["lstm", "batch norm", "instance norm", "mha", "bag", "sparse", "vmap", "ctc", "nll"],
)
@pytest.mark.parametrize("needs_checksums", [True, False], ids=["checksums", "samples"])
def test_workspaces_and_other_layouts_cause_no_false_error(
    monkeypatch, needs_checksums, build_function, device
):
    monkeypatch.setattr(verification.VerificationSchedule, "needs_checksums", needs_checksums)
    function, x = build_function(device), torch.randn(8, 4, 16, device=device, requires_grad=True)
    y = SelectiveCheckpoint(POLICIES["all"])(lambda x: function(x).sin(), x)
    torch.full((4096,), torch.nan, device=device)  # leaves other values in freed memory
    actual = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(actual, torch.autograd.grad(function(x).sin().sum(), x))


class MixtureOfExperts(nn.Module):
    """Sums four experts for each token with one `index_add`, and normalizes the sum."""

    def __init__(self, width, shuffle=False):
        super().__init__()
        self.router, self.norm = nn.Linear(width, 8), nn.LayerNorm(width)
        self.experts = nn.Parameter(torch.randn(8, width, width) / width**0.5)
        self.shuffle = np.random.default_rng(0).permutation if shuffle else None

    def forward(self, x):
        weights, experts = self.router(x).softmax(-1).topk(4)
        token_indices = torch.arange(len(x), device=x.device).repeat(4)
        outputs = (x @ self.experts).tanh()[experts.T.flatten(), token_indices]
        outputs = outputs * weights.T.reshape(-1, 1)
        combined = UnorderedSum.apply(outputs, token_indices, len(x), self.shuffle)
        return self.norm(x + combined)


class UnorderedSum(torch.autograd.Function):
    """`index_add`. With `shuffle` it adds in a new order at each call, as a GPU may."""

    @staticmethod
    def forward(ctx, rows, indices, count, shuffle):
        ctx.save_for_backward(indices)
        total = rows.new_zeros(count, rows.shape[1])
        for part in torch.from_numpy(shuffle(len(rows))).chunk(16) if shuffle else [slice(None)]:
            total.index_add_(0, indices[part], rows[part])
        return total

    @staticmethod
    def backward(ctx, grad):
        return grad[ctx.saved_tensors[0]], None, None, None


def check_mixture_of_experts(policy, dtype, device, token_count):
    torch.manual_seed(0)
    blocks = (MixtureOfExperts(64, shuffle=device == "cpu") for _ in range(3))
    model = apply_selective_checkpointing(nn.Sequential(*blocks).to(device, dtype), policy)
    x = torch.randn(token_count, 64, device=device, dtype=dtype)
    run_passes(model, x)
    loss = model(x).square().mean()
    model[0].norm.register_forward_pre_hook(lambda _, args: args[0].roll(1, 0))
    with pytest.raises(CheckpointError, match=DIFFERS):
        loss.backward()


@pytest.mark.usefixtures("asynchronous_cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("policy", ["segments", "heavy_ops"])
def test_order_of_additions_causes_no_false_error(policy, dtype):
    check_mixture_of_experts(POLICIES[policy], dtype, "cpu", 256)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("policy", ["all", "segments", "heavy_ops"])
def test_atomic_additions_cause_no_false_error_on_a_gpu(policy, dtype):
    check_mixture_of_experts(POLICIES[policy], dtype, "cuda", 8192)


@pytest.mark.usefixtures("asynchronous_cpu")
def test_mean_of_a_centered_sum_causes_no_false_error():
    torch.manual_seed(0)
    block = nn.Sequential(MixtureOfExperts(64, shuffle=True), nn.LayerNorm(64))
    SelectiveCheckpoint(POLICIES["all"])(block, torch.randn(256, 64)).square().sum().backward()
    assert block[0].experts.grad.isfinite().all()


def test_float64_below_the_range_of_float32_causes_no_false_error():
    x = set_element(torch.nan, torch.full((64, 64), 1e-60, dtype=torch.float64)).requires_grad_()
    run_with_transform(x, torch.clone)
    with pytest.raises(CheckpointError, match=DIFFERS):
        run_with_transform(x, torch.neg)


class AccumulatingLayer(nn.Linear):
    def forward(self, x):
        return x.index_add(0, torch.arange(len(x)), super().forward(x).sin())


@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_atomic_additions_end_a_segment_only_on_a_gpu(monkeypatch, is_compiled):
    def count_saved_inputs():
        model = nn.Sequential(*(AccumulatingLayer(8, 8) for _ in range(3)))
        if is_compiled:
            CompileConfig().apply_for_recomputation(model)
        apply_selective_checkpointing(model, POLICIES["segments"])
        inputs, x = [], torch.ones(4, 8, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: inputs.append(t) or t, lambda t: t):
            model(x).sum().backward()
        return sum(tensor.nbytes for tensor in inputs) // x.nbytes

    with GraphCounter():
        assert count_saved_inputs() == 1
        monkeypatch.setattr(mismatch, "HOST_DEVICE_TYPES", set())
        assert count_saved_inputs() == 3


def check_step_raises_before_the_update(
    device="cpu", error=CheckpointError, good_step_count=1, **options
):
    """Good steps, then one in which a hook's scale changes between the two passes."""
    model, scales = build_decoder(layers=2), [1.0]

    def change_scale(_, __, output):
        if is_armed and output.requires_grad:
            output.register_hook(lambda _: scales.append(scales[-1] + 1))

    for block in model.blocks:
        block.mlp_norm.register_forward_hook(lambda _, __, output: output * scales[-1])
        block.register_forward_hook(change_scale)
    is_armed, batch = False, (generate_tokens().to(device), generate_tokens(seed=1).to(device))
    options.setdefault("checkpointing", POLICIES["all"])
    recipe = Recipe(lambda model: torch.optim.SGD(model.parameters(), lr=0.1), **options)
    step = apply_recipe(model, recipe, device)
    for _ in range(good_step_count):
        step(batch)
    is_armed, weights = True, copy.deepcopy(dict(model.blocks.named_parameters()))
    with pytest.raises(error, match=r"differs? from the forward pass"):
        step(batch)
    return weights, dict(model.blocks.named_parameters())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8"])
def test_step_raises_before_the_update(precision, device):
    assert_bitwise_equal(
        *check_step_raises_before_the_update(device, precision=PrecisionConfig(precision))
    )


@pytest.mark.usefixtures("asynchronous_cpu")
@pytest.mark.parametrize("step_in_backward", [False, True])
def test_deferred_error_comes_before_the_update(step_in_backward):
    error = RuntimeError if step_in_backward else CheckpointError
    assert_bitwise_equal(
        *check_step_raises_before_the_update("cpu", error, step_in_backward=step_in_backward)
    )
    check_step_raises_before_the_update()  # its first step finds no result of the failed one


@pytest.mark.usefixtures("asynchronous_cpu")
def test_deferred_results_are_read_after_all_blocks_have_run(monkeypatch):
    model, gradient_counts = copy_with_checkpointing(build_decoder(), POLICIES["all"]), []

    def count_gradients(_):
        gradient_counts.append(sum(p.grad is not None for p in model.parameters()))

    monkeypatch.setattr(torch.cpu.Event, "synchronize", count_gradients)
    model(generate_tokens()).sum().backward()
    assert gradient_counts == [len(list(model.parameters()))] * len(model.blocks)


@pytest.mark.usefixtures("asynchronous_cpu")
@pytest.mark.parametrize("policy", ["all", "heavy_ops"])
def test_later_passes_do_not_read_the_device(monkeypatch, policy):
    model = copy_with_checkpointing(build_decoder(layers=2), POLICIES[policy])
    run_passes(model, generate_tokens(), INITIAL_PASSES)
    for owner, name in [(torch.cpu.Event, "synchronize"), (torch.Tensor, "item"), (torch, "equal")]:
        monkeypatch.setattr(owner, name, None)
    monkeypatch.setattr(verification, "CHECKSUM_INTERVAL", INITIAL_PASSES + 1)
    run_passes(model, generate_tokens(), passes=2)


@pytest.mark.usefixtures("asynchronous_cpu")
def test_device_assertion_stops_a_later_step_before_the_update():
    weights = check_step_raises_before_the_update("cpu", RuntimeError, INITIAL_PASSES)
    assert_bitwise_equal(*weights)


@pytest.mark.gpu
def test_device_assertion_stops_the_gpu():
    """It invalidates the CUDA context, so it runs in another process."""
    program = (
        f"import runpy, torch; test = runpy.run_path({__file__!r});"
        "x = torch.randn(256, 256, device='cuda'); run_pass = test['create_verified_pass'](x);"
        "run_pass(x, x); torch.cuda.synchronize(); print('equal passed', flush=True);"
        "run_pass(x, -x); torch.cuda.synchronize()"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False, timeout=120
    )
    assert "equal passed" in result.stdout, result.stderr
    assert result.returncode
    assert f"'SavingBlock' {DIFFERS}" in result.stdout + result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["all", "heavy_ops"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(
    "backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"]
)
def test_attention_kernels_cause_no_false_error(monkeypatch, backend, dropout, policy):
    """The length is no multiple of a tile, so the kernels pad their statistics."""
    # A false error must be an exception, because a device assertion would fail all later tests.
    monkeypatch.setattr(verification.VerificationSchedule, "is_initial", True)
    layers = [nn.TransformerEncoderLayer(128, 2, 256, dropout, batch_first=True) for _ in range(2)]
    model = apply_selective_checkpointing(nn.Sequential(*layers).cuda(), POLICIES[policy])
    for needs_checksums in (True, False):
        monkeypatch.setattr(verification.VerificationSchedule, "needs_checksums", needs_checksums)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            results = run_passes(model, torch.randn(3, 77, 128).cuda(), dtype=torch.bfloat16)
        assert all(gradient.isfinite().all() for gradient in results["gradients"].values())


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_samples_stop_a_low_precision_step_before_the_update(precision):
    options = {"precision": PrecisionConfig(precision), "checkpointing": POLICIES["heavy_ops"]}
    assert_bitwise_equal(
        *check_step_raises_before_the_update(good_step_count=INITIAL_PASSES + 1, **options)
    )


def check_rank_raises(options):
    for good_step_count in (1, INITIAL_PASSES + 1):
        check_step_raises_before_the_update(good_step_count=good_step_count, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"parallelism": FSDP2Config()},
        {"tensor_parallel": TensorParallelConfig(2)},
        {"context_parallel": ContextParallelConfig(2)},
    ],
    ids=["fsdp2", "tp", "cp"],
)
@pytest.mark.slow
def test_step_raises_on_each_rank(ranks, options):
    ranks.run(2, check_rank_raises, options)


@pytest.mark.gpu
def test_step_raises_with_offloading():
    offload = ActivationOffloader(offload_threshold_mb=0)
    assert_bitwise_equal(*check_step_raises_before_the_update("cuda", offload=offload))


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["all", "segments", "heavy_ops"])
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "moe"])
def test_verification_does_not_synchronize_the_stream(monkeypatch, policy, is_sparse):
    blocks = (MixtureOfExperts(64) for _ in range(3))
    model = copy_with_checkpointing(
        nn.Sequential(*blocks) if is_sparse else build_decoder(), POLICIES[policy]
    )
    model, x = model.cuda(), (torch.randn(512, 64) if is_sparse else generate_tokens()).cuda()
    run_passes(model, x, dtype=torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_passes(model, x, dtype=torch.bfloat16)
        monkeypatch.setattr(torch.cuda.Event, "synchronize", None)
        run_passes(model, x, passes=verification.CHECKSUM_INTERVAL, dtype=torch.bfloat16)
    finally:
        torch.cuda.set_sync_debug_mode("default")
