"""One optimizer step on fp32 weights, with equal hyperparameters and an equal state format."""

from functools import partial
from pkgutil import resolve_name

import pytest
import torch

from peers.gpu.cases import Case, Row
from peers.gpu.models import build_decoder
from peers.gpu.processes import Contender, Workload

NEXUS = "nexus.training.optimizers"
ADAMW = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
LION = {"lr": 1e-3, "betas": (0.9, 0.99), "weight_decay": 0.1}
MUON = {"lr": 0.02, "momentum": 0.95, "nesterov": True, "weight_decay": 0.1}
COPY = "a copy of as many bytes"


def list_shapes(model):
    if model != "lora":
        return [tuple(param.shape) for param in build_decoder(model, "meta").parameters()]
    width, hidden, rank = 4096, 11008, 16  # every linear layer of Llama 2 7B
    layers = [*4 * [(width, width)], (width, hidden), (width, hidden), (hidden, width)]
    return 32 * [shape for m, n in layers for shape in ((rank, m), (n, rank))]


def count_weights(shapes):
    return sum(torch.Size(shape).numel() for shape in shapes)


def describe_shapes(shapes):
    return f"{count_weights(shapes) / 1e6:,.0f}M weights in {len(shapes)} tensors"


def build_workload(target, shapes, options, device):
    generator = torch.Generator(device).manual_seed(0)  # an optimizer may draw from the global one
    params = [torch.nn.Parameter(torch.empty(shape, device=device)) for shape in shapes]
    for param in params:
        param.data.normal_(std=0.1, generator=generator)
    optimizer = resolve_name(target)(params, **options)

    def sample_weights():
        return torch.cat([param.detach().flatten()[-64:] for param in params])

    initial = sample_weights()
    for _ in range(3):
        for param in params:
            param.grad = torch.empty_like(param).normal_(std=0.01, generator=generator)
        optimizer.step()
    return Workload(optimizer.step, {"update": (sample_weights() - initial).tolist()})


def build_copy(element_count, device):
    source = torch.randn(element_count, device=device)
    return Workload(partial(torch.empty_like(source).copy_, source), {})


def create_contender(shapes, settings, target, package=None, needs_cuda=False, **options):
    build = partial(build_workload, target, shapes, settings | options)
    return Contender(build, package, needs_cuda)


def create_case(what, shapes, ours, peers, tolerance, speedup=1, pass_count=None):
    """The first peer is the reference. The rule reads or writes `pass_count` values per weight."""
    (default, *variants), contenders = ours, ours | peers
    rows = [Row(what, default, tuple(peers), at_least=speedup)]
    if pass_count:
        contenders[COPY] = Contender(partial(build_copy, pass_count * count_weights(shapes) // 2))
        rows.append(Row(what, default, (COPY,), at_least=0.85))
    rows += [Row(f"{what}, `{name}`", name, (default,)) for name in variants]
    gigabytes = 2 + 20e-9 * count_weights(shapes) * (1.4 if pass_count == 7 else 1)
    size, reference = describe_shapes(shapes), next(iter(peers))
    return Case(size, contenders, reference, {"update": tolerance}, rows, gigabytes)


@pytest.mark.parametrize("model", ["gpt2-124m", "lora", "llama-1b"])
def test_elementwise(run_part, is_tiny, model):
    if is_tiny and model != "lora":
        pytest.skip("the sizes have one tiny form")
    shapes = list_shapes(model)[: 4 if is_tiny else None]
    adamw, lion = (partial(create_contender, shapes, settings) for settings in (ADAMW, LION))
    flash = {"package": "flashoptim", "needs_cuda": True, "master_weight_bits": None}
    optimi = {"package": "torch-optimi", "needs_cuda": True, "triton": True}

    def create_ours(create, name, **options):
        create = partial(create, f"{NEXUS}:{name}", **options)
        inductor = create(needs_cuda=True, compile="inductor")
        return {"Nexus": create(), 'compile="inductor"': inductor}

    adamw_peers = {
        "fused AdamW": adamw("torch.optim:AdamW", "torch", fused=True),
        "optimi": adamw("optimi:AdamW", **optimi),
        "FlashOptim": adamw("flashoptim:FlashAdamW", **flash, quantize=False),
        "heavyball": adamw("heavyball:AdamW", "heavyball", needs_cuda=True, consume_grad=False),
    }
    lion_peers = {
        "optimi": lion("optimi:Lion", **optimi),
        "FlashOptim": lion("flashoptim:FlashLion", **flash, quantize=False),
    }
    quantized_peers = {"FlashOptim": adamw("flashoptim:FlashAdamW", **flash, quantize=True)}
    quantized = create_ours(adamw, "AdamW", state_bits=8)
    run_part(
        create_case("AdamW", shapes, create_ours(adamw, "AdamW"), adamw_peers, 0.005, pass_count=7),
        create_case("Lion", shapes, create_ours(lion, "Lion"), lion_peers, 0.03, pass_count=5),
        create_case("AdamW, 8-bit state", shapes, quantized, quantized_peers, 0.15),
    )


def test_muon(run_part, is_tiny):
    cases = []
    for model in ["tiny"] if is_tiny else ["gpt2-124m", "llama-1b"]:
        blocks = build_decoder(model, "meta").blocks
        shapes = [tuple(param.shape) for param in blocks.parameters() if param.ndim == 2]
        muon = partial(create_contender, shapes, MUON)
        emerging = partial(
            muon,
            "emerging_optimizers.orthogonalized_optimizers:Muon",
            "emerging-optimizers",
            needs_cuda=True,
            coefficient_type="simple",
            scale_mode="shape_scaling",
        )
        ours = {
            "Nexus": muon(f"{NEXUS}:Muon"),
            'compile="inductor"': muon(f"{NEXUS}:Muon", needs_cuda=True, compile="inductor"),
            "triton=True": muon(f"{NEXUS}:Muon", needs_cuda=True, triton=True),
        }
        peers = {
            "`torch.optim.Muon`": muon("torch.optim:Muon", "torch"),
            "Emerging-Optimizers": emerging(),
            "Emerging-Optimizers with `use_syrk`": emerging(use_syrk=True),
        }
        cases.append(create_case(f"Muon, {model}", shapes, ours, peers, 0.1, speedup=2))
    run_part(*cases)
