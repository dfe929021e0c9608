"""Layers that share an input quantize it once, with the results of quantizing it for each."""

import copy
import gc
import weakref

import pytest
import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from nexus.kernels.backends import get_kernel
from nexus.training.gradient_methods import SelectiveCheckpointConfig, apply_selective_checkpointing
from nexus.training.mixed_precision import (
    FP8Config,
    convert_to_fp4,
    convert_to_fp8,
    convert_to_mxfp8,
    linear,
    scaled_matmul,
)
from nexus_bench.workloads.decoder import Decoder, SwiGLU

TOKENS = torch.arange(32).view(2, 16)


class Projections(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.first, self.second, self.run = nn.Linear(32, 16), nn.Linear(32, 16), run

    def forward(self, x):
        return self.run(self.first, self.second, x)


@pytest.fixture
def quantized_inputs(monkeypatch):
    """Weak references to the rowwise operand of each quantization of an input."""
    references, quantize = [], linear._quantize_inputs

    def record_call(*args):
        operand, saved = quantize(*args)
        references.append(weakref.ref(getattr(operand, "codes", operand)))
        return operand, saved

    monkeypatch.setattr(linear, "_quantize_inputs", record_call)
    return references


def compute_results(model, inputs):
    output = model(inputs)
    trainable = [p for p in model.parameters() if p.requires_grad]
    return output, *torch.autograd.grad(output.square().sum(), trainable)


def assert_equal_to_unshared(model, inputs):
    unshared = copy.deepcopy(model)
    for module in unshared.modules():
        vars(module).pop("may_share_input", None)
    actual, expected = compute_results(model, inputs), compute_results(unshared, inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("policy", ["none", "all", "heavy_ops"])
@pytest.mark.parametrize("convert", [convert_to_fp8, convert_to_mxfp8, convert_to_fp4])
def test_block_quantizes_four_inputs_for_seven_layers(quantized_inputs, convert, policy):
    model = convert(Decoder(1, 32, 2, 32, tied=False))
    apply_selective_checkpointing(model, SelectiveCheckpointConfig(policy))
    model(TOKENS)
    assert len(quantized_inputs) == 4
    assert_equal_to_unshared(model, TOKENS)


def test_hardware_path_shares_inputs(quantized_inputs, monkeypatch):
    monkeypatch.setattr(linear, "supports_scaled_matmul", lambda *_: True)
    assert_equal_to_unshared(convert_to_fp8(Decoder(1, 32, 2, 32, tied=False)), TOKENS)
    assert len(quantized_inputs) == 4 + 7


def test_base_layers_of_lora_share_inputs(quantized_inputs):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(SwiGLU(32), peft.LoraConfig(target_modules=["gate", "up"]))
    convert_to_fp8(model, keep_wide="lora_*", convert_head=True)(torch.randn(4, 32))
    assert len(quantized_inputs) == 2


def edit_in_place(first, second, x):
    x = x.clone()
    return first(x) + second(x.mul_(3))


def edit_through_view(first, second, x):
    output = first(x := x.clone())
    x[0] = 7
    return output + second(x)


def use_temporaries(first, second, x):  # the second tensor may get the address of the first
    return first(x * 2) + second(x * 3)


def run_first_without_gradients(first, second, x):
    with torch.no_grad():
        offset = first(x)
    return second(x) * offset + first(x)


def change_autocast(first, second, x):
    with torch.autocast("cpu"):
        output = first(x)
    return output + second(x)


def checkpoint_second(first, second, x):
    return first(x) + checkpoint(second, x, use_reentrant=False)


@pytest.mark.parametrize(
    "run",
    [
        edit_in_place,
        edit_through_view,
        use_temporaries,
        run_first_without_gradients,
        change_autocast,
        checkpoint_second,
    ],
)
def test_no_stale_quantization_is_used(run):
    model, x = convert_to_fp8(Projections(run), convert_head=True), torch.randn(4, 32)
    assert_equal_to_unshared(model, x)
    with torch.inference_mode():
        assert torch.equal(model(x), run(model.first, model.second, x))


def test_cache_is_freed_after_the_forward_pass(quantized_inputs):
    model, x = convert_to_fp8(SwiGLU(32), convert_head=True), torch.randn(4, 32)
    gc.disable()
    try:
        output = model(x)
        assert [reference() for reference in quantized_inputs] == [None, None]
    finally:
        gc.enable()
    assert output.requires_grad


@pytest.mark.parametrize(("triton", "operator"), [(False, "amax"), (True, "triton_quantize")])
def test_compiled_code_quantizes_a_shared_input_once(monkeypatch, triton, operator):
    monkeypatch.setattr(linear, "supports_scaled_matmul", lambda *_: True)
    kernel = get_kernel("quantize_rowwise_and_colwise", "cuda", "triton" if triton else "torch")
    monkeypatch.setattr(scaled_matmul, "get_kernel", lambda *_: kernel)
    model = Projections(lambda first, second, x: first(x) + second(x))
    convert_to_fp8(model, config=FP8Config(triton=triton), convert_head=True)
    targets = []

    def record_graph(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return lambda *inputs: pytest.fail("traced")  # the Triton kernel cannot run here

    backend = aot_autograd(
        fw_compiler=record_graph, partition_fn=min_cut_rematerialization_partition
    )
    torch.compiler.reset()
    with pytest.raises(pytest.fail.Exception, match="traced"):
        torch.compile(model, backend=backend, fullgraph=True)(torch.randn(16, 32))
    weight_count = 0 if triton else 2  # weights never use the Triton kernel
    assert sum(operator in target for target in targets) == 1 + weight_count
