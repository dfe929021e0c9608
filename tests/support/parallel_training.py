"""Trains a model in one process and under parallelism on the same batches, and compares them."""

from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor

from nexus.training import Recipe, apply_recipe
from nexus.training.distributed import (
    ContextParallelConfig,
    DDPConfig,
    FSDP2Config,
    PipelineConfig,
    TensorParallelConfig,
    ZeroPlusPlusConfig,
    mesh_of,
)
from nexus.training.loop import IGNORE
from nexus.training.mixed_precision.packed import unpacked
from nexus_bench.workloads.decoder import Decoder

VOCAB_SIZE = 37


def build_decoder(layers=3, heads=4, tied=False):
    return Decoder(layers, 6 * heads, heads, VOCAB_SIZE, tied)


def build_hf_model(family="Llama", **options):
    import transformers

    sizes = {"hidden_size": 24, "intermediate_size": 35, "num_hidden_layers": 3, "head_dim": 6}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    options = sizes | heads | {"pad_token_id": None, "vocab_size": VOCAB_SIZE} | options
    config = getattr(transformers, f"{family}Config")(**options)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def build_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def make_parallel_options(pp=1, cp=1, tp=1, schedule="1f1b", **recipe):
    return {
        "pipeline": PipelineConfig(pp, schedule, micro_batches=4) if pp > 1 else None,
        "context_parallel": ContextParallelConfig(cp) if cp > 1 else None,
        "tensor_parallel": TensorParallelConfig(tp) if tp > 1 else None,
        **recipe,
    }


def make_zero_options(quantized=False, **options):
    config = ZeroPlusPlusConfig(quantize_weights=quantized, quantize_gradients=quantized, **options)
    return {"parallelism": FSDP2Config(zero_plusplus=config)}


FSDP2, DDP = {"parallelism": FSDP2Config()}, {"parallelism": DDPConfig()}
MESHES = {
    "cp": (2, make_parallel_options(cp=2)),
    "cp 3": (3, make_parallel_options(cp=3)),
    "tp": (2, make_parallel_options(tp=2)),
    "tp 4": (4, make_parallel_options(tp=4)),
    "1f1b": (3, make_parallel_options(pp=3)),
    "gpipe": (2, make_parallel_options(pp=2, schedule="gpipe")),
    "ddp cp": (4, make_parallel_options(cp=2, **DDP)),
    "ddp tp": (4, make_parallel_options(tp=2, **DDP)),
    "ddp pp": (4, make_parallel_options(pp=2, **DDP)),
    "cp tp": (4, make_parallel_options(cp=2, tp=2)),
    "pp cp": (4, make_parallel_options(pp=2, cp=2)),
    "pp tp": (4, make_parallel_options(pp=2, tp=2)),
    "fsdp2 cp": (4, make_parallel_options(cp=2, **FSDP2)),
    "fsdp2 tp": (4, make_parallel_options(tp=2, **FSDP2)),
    "fsdp2 cp tp": (4, make_parallel_options(cp=2, tp=2, **FSDP2)),
    "hybrid cp": (4, make_parallel_options(cp=2, parallelism=FSDP2Config("hybrid", shard_size=2))),
    "zero++ cp": (4, make_parallel_options(cp=2, **make_zero_options(ranks_per_node=2))),
    "zero++ tp": (4, make_parallel_options(tp=2, **make_zero_options(ranks_per_node=2))),
    "zero++ cp tp": (4, make_parallel_options(cp=2, tp=2, **make_zero_options(ranks_per_node=4))),
    "fsdp2 dp cp tp": (8, make_parallel_options(cp=2, tp=2, **FSDP2)),
    "hybrid tp": (8, make_parallel_options(tp=2, parallelism=FSDP2Config("hybrid", shard_size=2))),
    "zero++ dp cp tp": (
        8,
        make_parallel_options(cp=2, tp=2, **make_zero_options(ranks_per_node=4)),
    ),
    "pp cp tp": (8, make_parallel_options(pp=2, cp=2, tp=2)),
}


def parametrize_meshes(*quick, slow=MESHES):
    """Parametrize a test over the `quick` meshes, and over the others with the `slow` mark."""
    others = [pytest.param(name, marks=pytest.mark.slow) for name in slow if name not in quick]
    return pytest.mark.parametrize("mesh", [*quick, *others])


def make_batch(rows, length, seed):
    """Return rows with very different target counts. The last row has no targets."""
    generator = torch.Generator().manual_seed(seed)
    inputs, targets = torch.randint(VOCAB_SIZE, (2, rows, length), generator=generator)
    targets[0, 2:] = targets[-1] = IGNORE
    return inputs, targets


def gather_full_tensor(tensor):
    tensor = unpacked(tensor.detach())
    return (
        (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().float().clone()
    )


@dataclass
class TrainingTrace:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    validation: float = 0.0


def build_model_and_step(build, recipe):
    torch.manual_seed(0)
    model = build()
    with torch.no_grad():  # sharp attention exposes an incorrect position or mask
        for parameter in model.parameters():
            parameter.normal_(1 if parameter.ndim == 1 else 0, 0.2)
    return model, apply_recipe(model, recipe)


def train_model(build, recipe, steps=2):
    """Train with clipping and gradient accumulation over 7 and 5 rows of uneven lengths."""
    model, step = build_model_and_step(build, recipe)
    run, mesh = TrainingTrace(), mesh_of(model)
    rank, rank_count = (mesh.data_rank, mesh.dp) if mesh else (0, 1)

    def get_local_batch(*arguments):
        return tuple(part[rank::rank_count].to(step.device) for part in make_batch(*arguments))

    def record(*_):
        named = model.named_parameters()
        run.gradients.append(
            {name: gather_full_tensor(p.grad) for name, p in named if p.grad is not None}
        )

    step.optimizer.register_step_pre_hook(record)
    for index in range(steps):
        result = step(get_local_batch(7, 13, index), get_local_batch(5, 7 + index, 10 + index))
        run.losses.append(result.loss.item())
        run.norms.append(result.grad_norm.item())
    run.validation = step.evaluate([get_local_batch(4, 11, 20), get_local_batch(5, 3, 21)])
    run.weights = {name: gather_full_tensor(p) for name, p in model.named_parameters()}
    return run


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-6)).item()


def _train_reference_and_parallel(build, shared_options, parallel_options, steps):
    recipe = Recipe(**{"optimizer": build_sgd, "max_grad_norm": 0.5, **shared_options})
    is_rank_zero = torch.distributed.get_rank() == 0
    expected = train_model(build, recipe, steps) if is_rank_zero else None
    # Return NumPy arrays, because tensors would be sent as shared-memory files.
    return _convert_to_numpy(expected), _convert_to_numpy(
        train_model(build, replace(recipe, **parallel_options), steps)
    )


def _convert_to_numpy(run):
    if run is not None:
        for tensors in (*run.gradients, run.weights):
            tensors.update({name: tensor.cpu().numpy() for name, tensor in tensors.items()})
    return run


def assert_matches_single_process(
    ranks,
    world_size,
    parallel_options,
    build=build_decoder,
    tolerance=1e-4,
    steps=2,
    **shared_options,
):
    results = ranks.run(
        world_size, _train_reference_and_parallel, build, shared_options, parallel_options, steps
    )
    expected, runs = results[0][0], [run for _, run in results]
    close = partial(torch.testing.assert_close, rtol=tolerance, atol=0)
    assert min(expected.norms) > 0.5, "nothing was clipped"
    close(torch.tensor([run.losses for run in runs]).mean(0), torch.tensor(expected.losses))
    assert set().union(*(run.weights for run in runs)) == set(expected.weights)
    for run in runs:
        close(run.norms, expected.norms)
        close(run.validation, expected.validation)
        pairs = zip(
            [*run.gradients, run.weights], [*expected.gradients, expected.weights], strict=True
        )
        for index, (actual, reference) in enumerate(pairs):
            assert set(actual) == set(reference) & set(run.weights)
            for name, values in actual.items():
                error = compute_relative_error(torch.tensor(values), torch.tensor(reference[name]))
                assert error <= tolerance, f"{name} is off by {error:.2g} in record {index}"
