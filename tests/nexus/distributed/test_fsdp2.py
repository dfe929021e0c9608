"""FSDP2 matches single-process training on common model structures."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.testing import assert_close

from nexus.training._utils.module_tree import find_blocks
from nexus.training.distributed import FSDP2Config, wrap_model_fsdp2
from nexus.training.gradient_methods import SelectiveCheckpointConfig
from nexus.training.loop import cross_entropy
from nexus.training.mixed_precision import PrecisionConfig
from nexus_bench.harness.probes.collectives import CollectiveCounter
from tests.nexus.distributed import sharded_training as models
from tests.nexus.distributed.sharded_training import (
    VOCAB_SIZE,
    WIDTH,
    Block,
    Model,
    build_seeded,
    build_sgd,
    compute_max_relative_error,
    train_model,
)
from tests.support.jobs import create_small_job, measure_on_ranks

slow = partial(pytest.param, marks=pytest.mark.slow)


def _train_sharded_and_reference(build, config, **options):
    reference, model = build_seeded(build), wrap_model_fsdp2(build_seeded(build), config)
    actual = train_model(model, build_sgd(model), **options)
    return (
        actual,
        train_model(reference, build_sgd(reference), single_process=True),
        model,
        reference,
    )


def _check_matches_single_process(build, config, no_sync=None):
    actual, expected, model, reference = _train_sharded_and_reference(
        build, config, no_sync=no_sync
    )
    assert_close(actual, expected)
    assert_close(models.gather_weights(model), models.gather_weights(reference))
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


@pytest.mark.parametrize(
    ("world_size", "config", "no_sync"),
    [
        (3, FSDP2Config(), False),
        (3, FSDP2Config("shard_grad_op"), True),
        slow(4, FSDP2Config("hybrid", shard_size=2), False),
        (4, FSDP2Config("hybrid", shard_size=2, activation_checkpointing=True), True),
        slow(2, FSDP2Config("hybrid", shard_size=1), False),
        (3, FSDP2Config(cpu_offload=True, prefetch=2), False),
    ],
)
def test_loss_and_gradients_match_single_process(ranks, world_size, config, no_sync):
    units = ranks.run(world_size, _check_matches_single_process, Model, config, no_sync)
    assert units[0] == ["", "blocks.0", "blocks.1"]


def _measure_mixed_precision_error(precision, dtype):
    config = FSDP2Config(mixed_precision=True, param_dtype=dtype)
    actual, expected, model, _ = _train_sharded_and_reference(
        ModelWithoutLists, config, precision=precision
    )
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    return compute_max_relative_error(actual[0]["gradients"], expected[0]["gradients"])


@pytest.mark.parametrize(
    ("name", "dtype", "limit"), [("bf16", torch.bfloat16, 0.03), ("fp16", torch.float16, 0.003)]
)
def test_mixed_precision_error_matches_the_dtype(ranks, name, dtype, limit):
    assert (
        limit / 30
        < ranks.run(2, _measure_mixed_precision_error, PrecisionConfig(name), dtype)[0]
        < limit
    )


def build_nested_encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 21, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH))
    return nn.Sequential(nn.Embedding(VOCAB_SIZE, WIDTH), encoder, nn.Linear(WIDTH, VOCAB_SIZE))


def build_inplace_model():
    hidden = [nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)]
    return nn.Sequential(nn.Embedding(VOCAB_SIZE, WIDTH), *hidden, nn.Linear(WIDTH, VOCAB_SIZE))


class ModelWithoutLists(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB_SIZE, WIDTH), nn.Linear(WIDTH, VOCAB_SIZE)
        self.first, self.second = Block(), Block()
        self.head.weight.data = self.head.weight.data.T.contiguous().T

    def forward(self, tokens):
        return self.head(self.second(self.first(self.embedding(tokens))))


def build_model_with_tied_blocks():
    model = Model()
    model.blocks.append(Block())
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


@pytest.mark.parametrize(
    ("build", "units"),
    [
        slow(build_nested_encoder, ["", "0", "1.layers.0", "1.layers.1", "2"]),
        (build_inplace_model, ["", "0", "1", "3"]),
        (ModelWithoutLists, ["", "first", "second"]),
        (build_model_with_tied_blocks, ["", "blocks.2"]),
    ],
)
def test_units_are_detected_automatically(ranks, build, units):
    assert ranks.run(2, _check_matches_single_process, build, FSDP2Config())[0] == units


def test_container_without_forward_is_not_a_block():
    container = nn.Module()
    container.layers = nn.ModuleList([Block(), Block()])
    assert list(find_blocks(nn.ModuleList([container]))) == list(container.layers)


def _measure_bf16_batch_norm_error():
    layers = [
        nn.Conv2d(3, 5, 3, bias=False),
        nn.BatchNorm2d(5),
        nn.ReLU(inplace=True),
        nn.Conv2d(5, 2, 1),
    ]
    reference = build_seeded(lambda: nn.Sequential(*layers)).to(memory_format=torch.channels_last)
    for parameter in reference.parameters():
        dist.broadcast(parameter.data, 0)
    model = wrap_model_fsdp2(copy.deepcopy(reference), FSDP2Config(mixed_precision=True))
    images = torch.randn(4, 3, 8, 8)
    for candidate in (model, reference):
        candidate(images).float().square().mean().backward()
    assert model[1].running_var.dtype == torch.float32
    return compute_max_relative_error(
        models.gather_gradients(model), models.gather_gradients(reference)
    )


def test_batch_norm_keeps_fp32_statistics_under_mixed_precision(ranks):
    assert ranks.run(2, _measure_bf16_batch_norm_error)[0] < 0.05


def _measure_mixed_dtype_error(policy):
    def build():
        model = ModelWithoutLists().bfloat16()
        model.first.norm.float(), model.second.norm.float()
        return model

    reference, checkpointing = build_seeded(build), SelectiveCheckpointConfig(policy)
    model = wrap_model_fsdp2(
        build_seeded(build), FSDP2Config(activation_checkpointing=checkpointing)
    )
    for candidate in (model, reference) * 2:
        cross_entropy(candidate, models.make_batch(0)).backward()
    assert [p.dtype for p in model.parameters()] == [p.dtype for p in reference.parameters()]
    return compute_max_relative_error(
        models.gather_gradients(model), models.gather_gradients(reference)
    )


@pytest.mark.parametrize("policy", [slow("none"), "all", slow("heavy_ops")])
def test_fp32_layers_in_a_bf16_model_keep_their_dtype(ranks, policy):
    assert ranks.run(2, _measure_mixed_dtype_error, policy)[0] < 0.02


def _evaluate_between_backward_and_step(strategy):
    reference, model = build_seeded(), wrap_model_fsdp2(build_seeded(), FSDP2Config(strategy))
    tokens, logits = models.make_batch(0)[0], []
    for candidate in (model, reference):
        optimizer = build_sgd(candidate)
        candidate(tokens).square().mean().backward()
        with torch.no_grad():
            candidate(tokens)
            optimizer.step()
            logits.append(candidate(tokens))
    assert_close(*logits)


@pytest.mark.parametrize("strategy", ["full", "shard_grad_op"])
def test_an_evaluation_leaves_no_stale_weights(ranks, strategy):
    ranks.run(2, _evaluate_between_backward_and_step, strategy)


def _check_hybrid_with_different_seeds():
    model = wrap_model_fsdp2(
        build_seeded(seed=dist.get_rank()), FSDP2Config("hybrid", shard_size=2)
    )
    return models.is_equal_on_all_ranks(models.gather_weights(model))


def test_hybrid_replicas_start_equal(ranks):
    assert all(ranks.run(4, _check_hybrid_with_different_seeds))


def _count_all_gathers(prefetch):
    model, gathers = wrap_model_fsdp2(build_seeded(), FSDP2Config(prefetch=prefetch)), []
    model.blocks[0].norm.register_forward_pre_hook(
        lambda *_: gathers.append(counter.calls["all_gather"])
    )
    with CollectiveCounter() as counter:
        model(models.make_batch(0)[0]).sum().backward()
    return gathers[0], counter.calls["all_gather"]


def test_prefetch_starts_all_gathers_earlier_without_adding_any(ranks):
    assert [ranks.run(2, _count_all_gathers, n)[0] for n in (0, 1)] == [(2, 5), (3, 5)]


def test_persistent_bytes_are_a_quarter_on_four_ranks(ranks):
    def measure_persistent_bytes(parallelism):
        memory = measure_on_ranks(ranks, create_small_job("memory", parallelism=parallelism)).memory
        return memory.param_bytes + memory.grad_bytes + memory.optimizer_bytes

    assert measure_persistent_bytes("{name: fsdp2, ranks: 4}") == pytest.approx(
        measure_persistent_bytes("single") / 4, rel=0.02
    )


def _build_on_meta(build):
    with torch.device("meta"):
        return build()


def _initialize_from_meta():
    model = _build_on_meta(build_model_with_tied_blocks)
    with pytest.raises(ValueError, match=r"gain is on the meta device.*initialize="):
        wrap_model_fsdp2(model)
    model = _build_on_meta(build_model_with_tied_blocks)
    model.gain = nn.Parameter(torch.tensor(0.25))
    torch.manual_seed(0)
    wrap_model_fsdp2(model)
    assert model.head.weight is model.embedding.weight
    assert train_model(model, build_sgd(model), 1)[0]["loss"] < 10
    torch.manual_seed(0)
    return models.gather_weights(wrap_model_fsdp2(_build_on_meta(build_nested_encoder)))


def test_a_meta_model_gets_the_same_weights_on_any_number_of_ranks(ranks):
    two, three = (ranks.run(world_size, _initialize_from_meta)[0] for world_size in (2, 3))
    assert_close(two, three, rtol=0, atol=0)
    assert len(two["0.weight"].unique(dim=0)) == VOCAB_SIZE
    assert two["1.norm.weight"].eq(1).all()


def _load_into_meta_model():
    source = wrap_model_fsdp2(build_seeded())
    model = wrap_model_fsdp2(_build_on_meta(Model), initialize=lambda module: None)
    model.load_state_dict(source.state_dict())
    assert_close(
        train_model(model, build_sgd(model)), train_model(source, build_sgd(source)), rtol=0, atol=0
    )
    Model().load_state_dict(models.gather_weights(model))


def test_meta_model_can_be_initialized_from_a_state_dict(ranks):
    ranks.run(3, _load_into_meta_model)
