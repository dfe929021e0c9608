"""A whole training step with fp32 master weights, gradient clipping and AdamW.

The peers' loop has torchtitan's optimizations: a bf16 residual stream, compiled blocks, a compiled
loss and fused AdamW.
"""

from functools import partial

import torch
import torch.nn.functional as F

from nexus.training.compilation import CompileConfig
from nexus.training.mixed_precision import FP8Config, PrecisionConfig
from nexus.training.optimizers import AdamW
from nexus.training.optimizers.config import OptimizerConfig
from nexus.training.recipe import Recipe, apply_recipe
from peers.gpu.cases import Case, Row
from peers.gpu.models import TRAINING_TOLERANCES, build_decoder, start_training
from peers.gpu.processes import Contender

ADAMW = {"lr": 1e-4, "weight_decay": 0.0}
BF16, PER_BLOCK = PrecisionConfig("bf16"), CompileConfig(per_block=True)


def create_nexus_step(model, device, **options):
    recipe = Recipe(OptimizerConfig(partial(AdamW, **ADAMW)), max_grad_norm=1.0, **options)
    step = apply_recipe(model, recipe)
    return lambda batch: step(batch).loss


def create_torch_step(model, device, per_block=True, mode=None, float8=False):
    if float8:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig(emulate=device.type == "cpu")
        convert_to_float8_training(model.blocks, config=config)
    model.embedding.register_forward_hook(lambda module, args, output: output.bfloat16())
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
    norm, head = model.norm, model.head
    model.norm = model.head = torch.nn.Identity()  # they are compiled with the loss

    def compute_head_loss(hidden, targets):
        return F.cross_entropy(head(norm(hidden)).flatten(0, 1).float(), targets.flatten())

    def compute_loss(tokens, targets):
        return compute_head_loss(model(tokens), targets)

    if per_block:
        compute_head_loss = torch.compile(compute_head_loss, mode=mode)
        for block in model.blocks:
            block.compile(mode=mode)
    else:
        compute_loss = torch.compile(compute_loss, mode=mode)

    def run_step(batch):
        with torch.autocast(device.type, torch.bfloat16):
            loss = compute_loss(*batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return run_step


def build_workload(model_name, batch_shape, create_step, options, device, **overrides):
    model = build_decoder(model_name, device, **overrides)
    batch = tuple(torch.randint(model.head.out_features, (2, *batch_shape), device=device))
    return start_training(partial(create_step(model, device, **options), batch))


def create_contender(model, batch_shape, create_step, package=None, needs_cuda=False, **options):
    build = partial(build_workload, model, batch_shape, create_step, options)
    is_per_block = options.get("per_block") or options.get("compile") == PER_BLOCK
    return Contender(build, package, needs_cuda, partial(build, layers=1) if is_per_block else None)


def run_case(run_part, model, batch_shape, contenders, rows, gigabytes):
    size = f"{model}, {batch_shape[0]} x {batch_shape[1]:,} tokens"
    run_part(Case(size, contenders, "compiled bf16 loop", TRAINING_TOLERANCES, rows, gigabytes))


def test_compiled_blocks(run_part, is_tiny):
    workload = ("tiny", (2, 16)) if is_tiny else ("llama-1b", (8, 2048))
    nexus = partial(create_contender, *workload, create_nexus_step, compile=PER_BLOCK)
    loop = partial(create_contender, *workload, create_torch_step, per_block=True)
    triton = PrecisionConfig("fp8", layers=FP8Config(triton=True))
    contenders = {
        "compiled bf16 loop": loop("torch"),
        "Nexus in bf16": nexus(precision=BF16),
        "Nexus in FP8": nexus(precision=PrecisionConfig("fp8")),
        "float8": loop("torchao", float8=True),
        "triton=True": nexus(needs_cuda=True, precision=triton),
    }
    rows = [
        Row("Step in bf16", "Nexus in bf16", ("compiled bf16 loop",), at_least=1.1),
        Row("Memory in bf16", "Nexus in bf16", ("compiled bf16 loop",), metric="peak_bytes"),
        Row("Step in FP8", "Nexus in FP8", ("compiled bf16 loop",), at_least=1.5),
        Row("Step in FP8", "Nexus in FP8", ("float8",), at_least=1),
        Row("Memory in FP8", "Nexus in FP8", ("float8",), metric="peak_bytes"),
        Row("Step in FP8, triton=True", "triton=True", ("Nexus in FP8",)),
    ]
    run_case(run_part, *workload, contenders, rows, gigabytes=45)


def test_one_graph(run_part, is_tiny):
    workload = ("tiny", (2, 16)) if is_tiny else ("llama-1b", (4, 2048))
    create = partial(create_contender, *workload)
    contenders = {
        "compiled bf16 loop": create(create_torch_step, "torch", per_block=False),
        "Nexus": create(create_nexus_step, precision=BF16, compile=CompileConfig()),
    }
    rows = [Row("Step in bf16, as one graph", "Nexus", ("compiled bf16 loop",), at_least=1.1)]
    run_case(run_part, *workload, contenders, rows, gigabytes=36)


def test_launch_bound(run_part, is_tiny):
    workload = ("tiny", (2, 16)) if is_tiny else ("gpt-small", (16, 128))
    nexus = partial(create_contender, *workload, create_nexus_step, precision=BF16)
    loop = partial(create_contender, *workload, create_torch_step, "torch", per_block=False)
    contenders = {
        "compiled bf16 loop": loop(),
        "loop with `reduce-overhead`": loop(mode="reduce-overhead"),
        "Nexus": nexus(needs_cuda=True, compile=CompileConfig(), cuda_graph=True),
        "eager Nexus with a graph": nexus(needs_cuda=True, cuda_graph=True),
        "no CUDA graph": nexus(),
    }
    rows = [
        Row("Compiled step in a CUDA graph", "Nexus", tuple(contenders)[:2], at_least=1),
        Row("Eager step in a CUDA graph", "eager Nexus with a graph", ("no CUDA graph",)),
    ]
    run_case(run_part, *workload, contenders, rows, gigabytes=2)
