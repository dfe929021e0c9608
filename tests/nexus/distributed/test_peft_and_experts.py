"""Models with PEFT-wrapped outer layers or stacked experts match single-process training."""

from functools import partial

import pytest

from nexus.training.optimizers import Muon
from tests.support.parallel_training import (
    DDP,
    FSDP2,
    assert_matches_single_process,
    build_hf_model,
    make_parallel_options,
)

peft = pytest.importorskip("peft")

ADAPTERS = {
    "lora": {"target_modules": ["up_proj", "embed_tokens", "lm_head"]},
    "copies": {"target_modules": ["up_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    "tokens": {"target_modules": ["up_proj"], "trainable_token_indices": [1, 2]},
}
PARALLELISMS = {
    "pipeline": make_parallel_options(pp=2),
    "fsdp2": FSDP2,
    "context": make_parallel_options(cp=2),
}


def build_adapted_model(adapter):
    return peft.get_peft_model(build_hf_model(), peft.LoraConfig(r=2, **ADAPTERS[adapter]))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.slow
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("parallelism", PARALLELISMS)
def test_wrapped_outer_layers_equal_one_process(ranks, adapter, parallelism):
    assert_matches_single_process(
        ranks, 2, PARALLELISMS[parallelism], partial(build_adapted_model, adapter)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "parallelism", [DDP, FSDP2, make_parallel_options(pp=2)], ids=["ddp", "fsdp2", "pipeline"]
)
def test_muon_on_mixtral_equals_one_process(ranks, parallelism):
    build = partial(build_hf_model, "Mixtral", intermediate_size=32, num_local_experts=3)
    optimizer = partial(Muon, product_dtype="float32")
    assert_matches_single_process(ranks, 2, parallelism, build, tolerance=1e-3, optimizer=optimizer)
