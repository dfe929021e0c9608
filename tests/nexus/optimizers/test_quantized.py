"""Quantized weights behave in torch's APIs like plain weights with the same values."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nexus._torch import iter_inner_tensors
from nexus.training.mixed_precision.packed import (
    quantize_parameter,
    quantize_tensor,
    unpacked,
    unpacked_state_dict,
    unpacked_weights,
)
from nexus.training.optimizers import Lion
from nexus.training.quantization.quantizer import Quantizer
from tests.support.optimizers import (
    FP8,
    MXFP4,
    MXFP8,
    assert_bitwise_equal,
    build_plain_model,
    build_quantized_model,
    has_quantized_weights,
    snapshot_tensors,
)

QUANTIZERS = [MXFP8, MXFP4, FP8, Quantizer("int8"), Quantizer("e5m2", 64)]


def build_model_pair():
    quantized, plain = build_quantized_model(), build_plain_model(1)
    plain.load_state_dict(quantized.state_dict())
    return quantized, plain


@pytest.mark.parametrize(
    ("quantizer", "size"),
    [(MXFP8, 1 + 1 / 32), (MXFP4, 0.5 + 1 / 32), (FP8, 1 + 1 / 256)],
)
def test_codes_and_scales_are_all_that_is_stored(quantizer, size):
    weight = quantize_parameter(torch.randn(8, 256), quantizer)
    assert (
        sum(t.untyped_storage().nbytes() for t in iter_inner_tensors(weight))
        == size * weight.numel()
    )


@given(
    st.sampled_from(QUANTIZERS),
    st.lists(st.integers(1, 40), min_size=2, max_size=3),
    st.integers(-140, 120),
)
def test_requantizing_dequantized_values_is_lossless(quantizer, shape, exponent):
    torch.manual_seed(0)
    original = torch.randn(shape).pow(3).mul(2.0**exponent / 100)
    values = unpacked(quantize_tensor(original, quantizer))
    assert_bitwise_equal(values, quantizer.round(original.flatten(1)).view(shape))
    assert_bitwise_equal(unpacked(quantize_tensor(values, quantizer)), values)


VIEWS = [
    lambda t: t.T,
    lambda t: t[2:5],
    lambda t: t[3:3],
    lambda t: t[:, 5:36:2],
    lambda t: t.view(-1)[37:74],
    lambda t: t.chunk(3)[1][1, 4],
    lambda t: t.diagonal(),
]


@pytest.mark.parametrize("view", VIEWS)
def test_view_reads_and_writes_its_base(view):
    weight = quantize_tensor(torch.randn(7, 37), MXFP4)
    expected = unpacked(weight)
    assert view(weight).tolist() == view(expected).tolist()
    assert_bitwise_equal(view(weight).clone() + 0, view(expected))
    with torch.inference_mode():
        assert_bitwise_equal(view(weight).reshape(-1) + 0, view(expected).reshape(-1))
    view(weight).zero_()
    view(expected).zero_()
    assert_bitwise_equal(unpacked(weight), expected)


@pytest.mark.parametrize(
    "mode",
    [
        "plain",
        "autocast",
        "checkpoint",
        "aot_eager",
        pytest.param("inductor", marks=pytest.mark.slow),
    ],
)
def test_outputs_and_gradients_match_dequantized_weights(mode):
    def run(model):
        inputs = torch.ones(3, 37, requires_grad=True)
        with torch.autocast("cpu", enabled=mode == "autocast"):
            if mode == "checkpoint":
                output = checkpoint(model, inputs, use_reentrant=False)
            elif mode in ("aot_eager", "inductor"):
                output = torch.compile(model, fullgraph=True, backend=mode)(inputs)
            else:
                output = model(inputs)
        output.float().square().sum().backward()
        grads = [param.grad for param in model.parameters()]
        assert {type(grad) for grad in grads} == {torch.Tensor}
        return output, inputs.grad, grads

    (assert_close if mode == "inductor" else assert_bitwise_equal)(*map(run, build_model_pair()))


@pytest.mark.parametrize(
    "transform",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.to("cpu"),
        lambda model: model.bfloat16().double(),
    ],
    ids=["deepcopy", "pickle", "to", "casts"],
)
def test_copied_or_converted_model_stays_quantized(transform):
    model = build_quantized_model()
    expected = snapshot_tensors(layer.weight for layer in model[::2])
    transformed = transform(model)
    if transformed is not model:
        nn.init.zeros_(model[0].weight)
    assert has_quantized_weights(transformed)
    assert transformed[0].weight.requires_grad
    assert_bitwise_equal(
        snapshot_tensors(layer.weight for layer in transformed[::2]), expected, check_dtype=False
    )


def test_meta_device_model_can_be_materialized_and_loaded():
    model, source = (
        build_quantized_model().to("meta").to_empty(device="cpu"),
        build_quantized_model(1),
    )
    model.load_state_dict(source.state_dict())
    assert has_quantized_weights(model)
    assert_bitwise_equal(
        snapshot_tensors(model.parameters()), snapshot_tensors(source.parameters())
    )


@pytest.mark.parametrize("quantizer", QUANTIZERS[:3])
def test_state_dict_is_saved_as_plain_tensors_and_loads_exactly(quantizer):
    model, file = build_quantized_model(0, quantizer), io.BytesIO()
    torch.save(model.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert {type(value) for value in saved.values()} == {torch.Tensor}
    assert_bitwise_equal(saved, unpacked_state_dict(model))
    for other in (build_plain_model(1), build_quantized_model(1, quantizer)):
        other.load_state_dict(saved)
        assert_bitwise_equal(
            snapshot_tensors(other.parameters()), snapshot_tensors(model.parameters())
        )
    assert has_quantized_weights(other, quantizer)


def test_loading_fp32_weights_equals_quantizing_them():
    model = build_quantized_model(1)
    model.load_state_dict(build_plain_model().state_dict())
    assert_bitwise_equal(unpacked_state_dict(model), unpacked_state_dict(build_quantized_model()))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()])
def test_distributed_checkpoint_loads_in_place(save, tmp_path):
    model, other = build_quantized_model(), build_quantized_model(1)
    save(model.state_dict(), checkpoint_id=tmp_path)
    dcp.load(other.state_dict(), checkpoint_id=tmp_path)
    assert_bitwise_equal(unpacked_state_dict(other), unpacked_state_dict(model))


class CopyingSGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.copy_(param - 1e-3 * param.grad)


@pytest.mark.parametrize("build", [torch.optim.AdamW, torch.optim.LBFGS, CopyingSGD])
def test_third_party_optimizer_is_rejected_before_any_update(build):
    model = build_quantized_model()
    model(torch.ones(37)).sum().backward()
    with pytest.raises(RuntimeError, match=f"{build.__name__} cannot train quantized weights"):
        build(list(model.parameters())[::-1]).step()
    assert_bitwise_equal(unpacked_state_dict(model), unpacked_state_dict(build_quantized_model()))


@pytest.mark.parametrize("build", [torch.optim.AdamW, Lion])
def test_optimizer_created_before_quantization_is_rejected(build):
    model = build_plain_model()
    optimizer = build(model.parameters())
    model[0].weight = quantize_parameter(model[0].weight, MXFP8)
    model(torch.ones(37)).sum().backward()
    with pytest.raises(RuntimeError, match="Build the optimizer after"):
        optimizer.step()


def test_third_party_optimizer_accepts_frozen_quantized_weights():
    model = build_quantized_model()
    for layer in model[::2]:
        layer.weight.requires_grad_(False)
    expected = model[2].bias.detach() - 1
    model(torch.ones(37)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert_bitwise_equal(model[2].bias.detach(), expected)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda w: w.sub_(1e-3),
        lambda w: w.data[0].mul_(0.999),
        lambda w: torch._foreach_add_([w], 1e-3),
        lambda w: torch.add(w, 1e-3, out=w),
        lambda w: setattr(w, "data", w.data - 1e-3),
    ],
)
def test_manual_in_place_update_is_rejected(mutate):
    with torch.no_grad(), pytest.raises(RuntimeError, match="keep master weights"):
        mutate(build_quantized_model()[0].weight)


def test_unpacked_weights_allows_mutation_and_keeps_tied_weights():
    model = build_quantized_model()
    model.append(nn.Tanh()).append(nn.Linear(7, 2))
    model[4].weight = model[2].weight
    expected = 2 * model[2].weight.detach()
    with unpacked_weights(model), torch.no_grad():
        model[2].weight.mul_(2)
    assert has_quantized_weights(model)
    assert model[4].weight is model[2].weight
    assert_bitwise_equal(unpacked(model[4].weight), expected)


@pytest.mark.parametrize(
    ("tensor", "quantizer", "cause"),
    [
        (torch.ones(4), MXFP8, r"shape \(4,\)"),
        (torch.ones(4, 4).long(), MXFP8, "int64"),
        (torch.ones(4, 4), Quantizer("e4m3", "tensor"), "exact only with"),
        (torch.ones(4, 4), Quantizer("e4m3", 32, "fp32"), "exact only with"),
    ],
)
def test_unsupported_tensor_or_quantizer_is_rejected(tensor, quantizer, cause):
    with pytest.raises(ValueError, match=cause):
        quantize_tensor(tensor, quantizer)
